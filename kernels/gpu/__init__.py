"""The Triton backend. docs/gpu.md says how each kernel keeps a row's bits."""
