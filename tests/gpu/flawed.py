"""Kernels as one would write them unawares, on which the check of compiled code must fail."""

import triton
import triton.language as tl


@triton.jit
def folded(x, out, inputs):
    row, depth = tl.arange(0, 64), tl.arange(0, 128)
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, inputs, 128):
        a = tl.load(x + row[:, None] * inputs + k + depth[None, :])
        b = tl.load(x + row[None, :] * inputs + k + depth[:, None])
        acc += tl.dot(a, b)
    tl.store(out + row[:, None] * 64 + row[None, :], acc)


@triton.jit
def careless(x, out, inputs):
    values = tl.load(x + tl.arange(0, 128))
    tl.atomic_add(out, tl.sum(tl.ceil(values * values + 1.0) / inputs))
