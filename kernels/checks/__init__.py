"""Checks of a backend's kernels, for a rank's start and for `lockstep doctor`."""
