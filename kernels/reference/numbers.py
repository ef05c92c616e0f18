"""The operations that the definition is written in. Each works along the last axis."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lockstep.kernels import bf16
from lockstep.kernels.grid import LARGEST_HEAD, TOO_LARGE
from lockstep.kernels.interface import Gating

F = np.float32

_POWER_TERMS = [
    F(float.fromhex(c)) for c in ("0x1.c2a222p-5", "0x1.f00c54p-3", "0x1.62f5fap-1", "1")
]


def fma(a: Any, b: Any, c: Any) -> Any:
    """In float64 rounded to odd, which a second rounding then cannot spoil."""
    product, c = np.float64(a) * np.float64(b), np.float64(c)
    total = np.asarray(product + c)
    # Only a total halfway between two float32, or a subnormal one, can round wrongly.
    halfway = total.view(np.int64) & ((1 << 29) - 1) == 1 << 28
    if not np.any(halfway | (np.abs(total) < 2.0**-126) & (total != 0)):
        return F(total)
    part = total - product
    error = (product - (total - part)) + (c - part)
    to_move = (error != 0) & np.isfinite(total) & (total.view(np.int64) % 2 == 0)
    return F(np.where(to_move, np.nextafter(total, np.copysign(np.inf, error)), total))


def exp(x: Any) -> Any:
    x = F(x)
    n = fma(x, F(float.fromhex("0x1.715476p+0")), F(1.5 * 2**23)) - F(1.5 * 2**23)
    r = fma(n, F(-float.fromhex("0x1.62e4p-1")), x)
    r = fma(n, F(-float.fromhex("0x1.7f7d1cp-20")), r)
    p = F(1) / F(720)
    for k in (5, 4, 3, 2, 1, 0):
        p = fma(p, r, F(1) / F(math.factorial(k)))
    return F(np.where(x < -86, 0, np.where(x > 88, np.inf, p * np.exp2(np.float64(n)))))


def exp2(x: Any) -> Any:
    """For `x <= 0`, to 1 part in 10,000. An integer's result is exact."""
    inside = np.where(x < -40, F(0), x)
    n, p = np.rint(inside), _POWER_TERMS[0]
    for term in _POWER_TERMS[1:]:
        p = fma(p, inside - n, term)
    return np.where(x < -40, F(0), np.ldexp(p, n.astype(np.int32)))


def soft_cap(x: Any, cap: float) -> Any:
    y = x / F(cap)
    return F(cap) * (F(1) - F(2) / (exp(y + y) + F(1)))


def sigmoid(x: Any) -> Any:
    return F(1) / (F(1) + exp(-x))


def activate(x: Any, kind: Gating) -> Any:
    if kind == "sigmoid":
        return sigmoid(x)
    z = x if kind == "silu" else x * fma(x * x, F(0.0713548163), F(1.5957691216))
    return x / (F(1) + exp(-z))


def tree(x: Any) -> Any:
    """Pad with zeros to a power of two, and add the upper half to the lower until one is left."""
    size = 1 << (x.shape[-1] - 1).bit_length()
    x = np.concatenate([x, np.zeros((*x.shape[:-1], size - x.shape[-1]), x.dtype)], -1)
    while size := size // 2:
        x = x[..., :size] + x[..., size:]
    return x


def norm(x: Any, weight: Any, eps: float) -> Any:
    return x * (F(1) / np.sqrt(tree(x * x) / F(x.shape[-1]) + F(eps))) * weight


def exponent(x: Any) -> Any:
    """`floor(log2(x))`, for `x > 0`."""
    return np.frexp(x)[1] - 1


def top_exponent(x: Any) -> Any:
    return exponent(np.maximum(np.abs(x).max(-1, keepdims=True), F(2.0**-50)))


def too_large(x: Any) -> Any:
    return ~(np.abs(x) < TOO_LARGE).all(-1, keepdims=True)


def multiples(x: Any, unit_exponent: Any) -> Any:
    """Round to whole units, ties to even. A zero is +0."""
    return np.ldexp(np.rint(np.ldexp(x, -unit_exponent)), unit_exponent) + F(0)


def unit_exponent(x: Any) -> Any:
    """Of the least unit in which a group's ceilings are shorter than 2^12."""
    top = top_exponent(x)
    ceilings = np.ceil(np.ldexp(np.abs(x).astype(np.float64), 7 - top))
    squares = np.maximum((ceilings * ceilings).sum(-1, keepdims=True), 2**14)
    return top + exponent(squares) // 2 - 18


def grid(x: Any) -> Any:
    """Put one group of bf16 values on its grid."""
    return np.where(too_large(x), F(np.nan), multiples(x, unit_exponent(x)))


def head_borders(size: int) -> list[int]:
    return [*range(0, size, LARGEST_HEAD), size]


def grids(x: Any, borders: Sequence[int]) -> Any:
    """Round to bf16, and put each group on its grid."""
    x = bf16.rounded(x)
    return np.concatenate([grid(x[..., begin:end]) for begin, end in pairwise(borders)], -1)


def exact(x: Any, w: Any) -> Any:
    """`x @ w.T` for one group. float32 holds every partial sum, so BLAS may take any order."""
    return x @ w.T


def dot(x: Any, w: Any, borders: Sequence[int]) -> Any:
    """From +0, add each group's exact result in order."""
    total = np.zeros((len(x), len(w)), F)
    for begin, end in pairwise(borders):
        total += exact(x[:, begin:end], w[:, begin:end])
    return total


def scaled_dot(x: Any, w: Any, borders: Sequence[int], scales: Any) -> Any:
    """From +0, add each block's exact result times its scale in order, with one rounding each."""
    total = np.zeros((len(x), len(w)), F)
    for scale, (begin, end) in zip(scales.T, pairwise(borders), strict=False):
        total = fma(exact(x[:, begin:end], w[:, begin:end]), scale, total)
    return total
