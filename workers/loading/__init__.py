"""From a model's name to its tensors and their digest."""
