"""Rotary angles, computed on the host for every backend without libm.

Frequencies come from `decimal`, whose results do not depend on the platform. Sines and cosines are
float64 polynomials made of single additions and multiplications.
"""

import math
from decimal import Context, Decimal, localcontext
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

_DIGITS = Context(prec=50)
_TURN = Decimal("6.2831853071795864769252867665590057683943387987502")
_GROWTH = 1024  # positions computed at a time


class Rope(msgspec.Struct, frozen=True):
    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_length: int = 0
    # A pair that turns fewer than `slow` times in the original length is slowed by `factor`. One
    # that turns more than `fast` times is left alone. The two kinds blend differently in between.
    slow: float = 0.0
    fast: float = 0.0
    truncate: bool = True
    amplitude: float = 1.0
    unturned: int = 0  # elements at the end of a stored head
    still: int = 0  # the last pairs, which do not turn either, but count in the others' speeds


def head_runs(rope: Rope, head_dim: int) -> list[range]:
    """A stored head's elements, in the order that makes pair `i` of `i` and `i + head_dim / 2`.

    The pairs that turn come first.
    """
    if not rope.unturned:
        return [range(head_dim)]
    turned, middle = head_dim - rope.unturned, head_dim - rope.unturned // 2
    lower = [range(turned // 2), range(turned, middle)]
    return [*lower, range(turned // 2, turned), range(middle, head_dim)]


def yarn_amplitude(factor: float, multiplier: float = 1.0) -> float:
    with localcontext(_DIGITS):
        return 1.0 if factor <= 1 else float(Decimal(multiplier) * Decimal(factor).ln() / 10 + 1)


def _share_left_alone(rope: Rope, head_dim: int, pair: int, turns: Decimal) -> Decimal:
    if rope.kind == "llama3":
        slow, fast = Decimal(rope.slow), Decimal(rope.fast)
        return (turns * rope.original_length - slow) / (fast - slow)
    if rope.kind == "yarn":
        low, high = (
            head_dim
            * (rope.original_length / (Decimal(count) * _TURN)).ln()
            / (2 * Decimal(rope.theta).ln())
            for count in (rope.fast, rope.slow)
        )
        if rope.truncate:
            low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
        low, high = max(low, Decimal(0)), min(high, Decimal(head_dim - 1))
        return 1 - (pair - low) / (high - low or Decimal("0.001"))
    return Decimal(0)


def frequencies(rope: Rope, head_dim: int) -> NDArray[np.float64]:
    """Turns per position, for each pair of a head."""
    result, turned = [], head_dim - rope.unturned
    with localcontext(_DIGITS):
        for pair in range(turned // 2 - rope.still):
            turns = (-2 * pair * Decimal(rope.theta).ln() / turned).exp() / _TURN
            alone = min(max(_share_left_alone(rope, turned, pair, turns), Decimal(0)), Decimal(1))
            result.append(float(turns * (alone + (1 - alone) / Decimal(rope.factor))))
    return np.pad(result, (0, rope.unturned // 2 + rope.still))


def _cos_and_sin(turns: NDArray[np.float64]) -> NDArray[np.float64]:
    quarters = np.rint(4 * turns)
    x = (turns - quarters / 4) * float(_TURN)
    square = x * x
    cos, sin = np.zeros_like(x), np.zeros_like(x)
    for k in range(6, -1, -1):
        cos = cos * square + (-1) ** k / math.factorial(2 * k)
        sin = sin * square + (-1) ** k / math.factorial(2 * k + 1)
    sin = sin * x
    quarter = quarters.astype(np.int64) % 4
    return np.hstack(
        [np.choose(quarter, [cos, -sin, -cos, sin]), np.choose(quarter, [sin, cos, -sin, -cos])]
    )


class Angles:
    """Each position's cosines and then sines, computed when the position is first reached."""

    def __init__(self, rope: Rope, head_dim: int, length: int) -> None:
        self._frequencies = frequencies(rope, head_dim)
        turning = np.arange(0, head_dim, 2) < head_dim - rope.unturned
        self._amplitude = np.tile(np.where(turning, rope.amplitude, 1.0), 2)
        self._table = np.empty((length, head_dim), np.float32)
        self._filled = 0

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        while self._filled <= min(int(positions.max()), len(self._table) - 1):
            end = min(self._filled + _GROWTH, len(self._table))
            turns = np.arange(self._filled, end)[:, None] * self._frequencies
            self._table[self._filled : end] = _cos_and_sin(turns) * self._amplitude
            self._filled = end
        return self._table[positions]
