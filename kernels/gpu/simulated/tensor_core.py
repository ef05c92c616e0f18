"""Ways to add bf16 products. NVIDIA's tensor cores truncate, where IEEE 754 would round.

Their model is that of Khattak and Mikaitis, who measured `wmma` on seven GPUs:
https://github.com/north-numerical-computing/MATLAB-tensor-core
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NO_EXPONENT = -400  # of a zero: below every other, even in a product
_FLOAT32_BITS = np.int64(-1 << 29)  # of a float64


class AnyAdder(ABC):
    def dot(self, a: NDArray[Any], b: NDArray[Any], start: NDArray[Any]) -> NDArray[np.float32]:
        """`start + a @ b`, for bf16 values in `a` and `b`."""
        result = start.astype(np.float32)
        # Most of a small step's tile is padding, and adding zeros changes nothing.
        rows, columns = (np.flatnonzero(used) for used in (a.any(1), b.any(0)))
        if len(rows) and len(columns):
            used = np.ix_(rows, columns)
            result[used] = self._sums(a[rows].T, b[:, columns], result[used])
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            # No order of additions changes where infinity or NaN comes out.
            plain = np.einsum("ik,kj", a, b, dtype=np.float64) + start
            np.copyto(result, plain, where=~np.isfinite(plain))
        return result

    @abstractmethod
    def _sums(self, a: NDArray[Any], b: NDArray[Any], total: NDArray[Any]) -> NDArray[Any]:
        """`total + a.T @ b`."""


@dataclass(frozen=True)
class Adder(AnyAdder):
    products: int  # added to the running sum at a time
    bits: int  # kept below the largest exponent

    def _sums(self, a: NDArray[Any], b: NDArray[Any], total: NDArray[Any]) -> NDArray[Any]:
        a, b, total = (np.ascontiguousarray(v, np.float64) for v in (a, b, total))
        of_a, of_b = _exponents(a)[:, :, None], _exponents(b)[:, None, :]
        for k in range(0, len(b), self.products):
            own = slice(k, k + self.products)
            # A product's exponent is the sum of its operands', even if its significand reaches 2.
            largest = np.maximum((of_a[own] + of_b[own]).max(0), _exponents(total))
            scale = np.ldexp(1.0, self.bits - largest)
            terms = a[own, :, None] * b[own, None, :]
            terms *= scale
            exact = (np.trunc(terms, out=terms).sum(0) + np.trunc(total * scale)) / scale
            total = (exact.view(np.int64) & _FLOAT32_BITS).view(np.float64)
        return total


class Shuffled(AnyAdder):
    """float32 additions, one product at a time, in a new order for each dot."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)

    def _sums(self, a: NDArray[Any], b: NDArray[Any], total: NDArray[Any]) -> NDArray[Any]:
        order = self._rng.permutation(len(b))
        for product in np.multiply(a[order, :, None], b[order, None, :], dtype=np.float32):
            total += product
        return total


def _exponents(values: NDArray[Any]) -> NDArray[np.int16]:
    return np.where(values == 0, _NO_EXPONENT, np.frexp(values)[1] - 1).astype(np.int16)


def adder_of(architecture: int) -> Adder:
    return Adder(16, 25) if architecture >= 90 else Adder(8, 24)


ADDERS: dict[str, AnyAdder] = {"A100": adder_of(80), "H100": adder_of(90), "shuffled": Shuffled()}
