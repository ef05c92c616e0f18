"""How NVIDIA's tensor cores add bf16 products: they truncate, where IEEE 754 would round.

The model is that of Khattak and Mikaitis, who measured `wmma` on seven GPUs:
https://github.com/north-numerical-computing/MATLAB-tensor-core
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NO_EXPONENT = -400  # of a zero: below every other, even in a product
_FLOAT32_BITS = np.int64(-1 << 29)  # of a float64


@dataclass(frozen=True)
class Adder:
    products: int  # added to the running sum at a time
    bits: int  # kept below the largest exponent

    def dot(self, a: NDArray[Any], b: NDArray[Any], start: NDArray[Any]) -> NDArray[np.float32]:
        """`start + a @ b`, for bf16 values in `a` and `b`."""
        result = start.astype(np.float32)
        # Most of a small step's tile is padding, and adding zeros changes nothing.
        finite = np.isfinite(a).all() and np.isfinite(b).all()
        rows, columns = (np.flatnonzero(used | (not finite)) for used in (a.any(1), b.any(0)))
        a, b = a[rows].astype(np.float64), b[:, columns].astype(np.float64)
        total = result[np.ix_(rows, columns)].astype(np.float64)
        for k in range(0, len(b), self.products):
            total = self._add(a[:, k : k + self.products], b[k : k + self.products], total)
        result[np.ix_(rows, columns)] = total
        return result

    def _add(self, a: NDArray[Any], b: NDArray[Any], total: NDArray[Any]) -> NDArray[Any]:
        # A product's exponent is the sum of its operands', even if its significand reaches 2.
        largest = (_exponents(a).T[:, :, None] + _exponents(b)[:, None, :]).max(0)
        scale = np.ldexp(1.0, self.bits - np.maximum(largest, _exponents(total)))
        terms = a.T[:, :, None] * b[:, None, :]
        terms *= scale
        exact = (np.trunc(terms, out=terms).sum(0) + np.trunc(total * scale)) / scale
        truncated: NDArray[Any] = (exact.view(np.int64) & _FLOAT32_BITS).view(np.float64)
        return truncated


def _exponents(values: NDArray[Any]) -> NDArray[np.int16]:
    return np.where(values == 0, _NO_EXPONENT, np.frexp(values)[1] - 1).astype(np.int16)


def adder_of(architecture: int) -> Adder:
    return Adder(16, 25) if architecture >= 90 else Adder(8, 24)
