"""Quantised weights on the device.

A matrix keeps its codes, row by row: integers without their sign's offset, and 4-bit codes two to
a byte, the first in the low half. Beside them are 32-bit **words**, `[words, rows]`. Each group of
inputs has the same number of words, which hold its blocks' scales as stored and then their zeros.
As words they can be loaded ahead, as the codes are. NVFP4's factor has a first word of its own.
"""
