"""Attention of one head's queries over one sequence."""

from typing import Any, NamedTuple

import numpy as np

from lockstep.kernels import bf16
from lockstep.kernels.grid import BLOCK, SEGMENT
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.numbers import F, exp2, fma, tree


class Softmax(NamedTuple):
    """What each query has gathered, in units of `2^top`."""

    top: Any  # an integer
    total: Any
    sums: Any

    @staticmethod
    def empty(queries: int, size: int) -> "Softmax":
        top = np.full((queries, 1), -(2.0**100), F)
        return Softmax(top, np.zeros((queries, 1), F), np.zeros((queries, size), F))


def split_values(values: Any) -> tuple[Any, Any]:
    """Each head of bf16 values as integers under 2^9, and their unit."""
    unit = numbers.top_exponent(values) - 8
    return np.ldexp(numbers.multiples(values, unit), -unit), np.ldexp(F(1), unit)


def sink_states(scores: Any) -> Any:
    """`AttentionShape.sinks`, from each head's sink in doublings."""
    top = np.ceil(scores)
    return np.stack([top, exp2(scores - top)], 1)


def probabilities(weights: Any) -> Any:
    """Round a block's weights to multiples of one unit, fewer than 2^15 of it in all."""
    unit = numbers.exponent(tree(weights) * F(1 + 2**-7)) - 14
    kept = numbers.multiples(weights, unit)
    # To 8 significant bits, with no cut at 2^-50.
    return numbers.multiples(kept, numbers.exponent(kept) - 7)


def _with_block(state: Softmax, scores: Any, integers: Any, units: Any) -> Softmax:
    top = np.maximum(state.top, np.ceil(scores.max(1, keepdims=True)))
    fade, shares = exp2(state.top - top), exp2(scores - top)
    sums = numbers.exact(probabilities(shares * units), integers.T)
    return Softmax(top, fma(state.total, fade, tree(shares)), fma(state.sums, fade, sums))


def _merged(a: Softmax, b: Softmax) -> Softmax:
    top = np.maximum(a.top, b.top)
    old, new = exp2(a.top - top), exp2(b.top - top)
    return Softmax(top, fma(a.total, old, b.total * new), fma(a.sums, old, b.sums * new))


def attend(
    queries: Any,
    positions: Any,
    keys: Any,
    integers: Any,
    units: Any,
    cap: float,
    window: int,
    sink: Any = None,
) -> Any:
    """`keys`, `integers` and `units` are of the positions from 0 to the last query's."""
    scores = numbers.dot(queries, keys, numbers.head_borders(keys.shape[1]))
    scores = numbers.soft_cap(scores, cap) if cap else scores
    behind = positions[:, None] - np.arange(len(keys))
    visible = (behind >= 0) & (behind < (window or len(keys)))
    scores = np.where(visible, scores, F(-np.inf))
    whole = Softmax.empty(*queries.shape)
    if sink is not None:
        whole.top[:], whole.total[:] = sink
    for segment in range(0, len(keys), SEGMENT):
        own = Softmax.empty(*queries.shape)
        for begin in range(segment, min(segment + SEGMENT, len(keys)), BLOCK):
            if visible[:, (block := slice(begin, begin + BLOCK))].any():
                own = _with_block(own, scores[:, block], integers[block], units[block])
        whole = _merged(whole, own)
    return bf16.rounded(whole.sums * (F(1) / whole.total))
