"""The CPU backend: numpy arrays around the C++ in csrc/."""
