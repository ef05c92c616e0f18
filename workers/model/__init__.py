"""What a model is: its spec, its families, its blocks and its forward pass."""
