"""The Triton backend without a GPU, for `lockstep doctor --full` and the tests.

These modules patch Triton and torch for good, so they belong in a process of their own. Serving
never imports them.
"""
