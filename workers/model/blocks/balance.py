"""Powers of two that even out each rotary pair's queries and keys, in arithmetic 2.

A head shares one grid, so a pair with huge keys and tiny queries would cost the other pairs their
precision. Scaling its keys down and its queries up leaves every score as it was.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.interface import Linear, Stored
from lockstep.kernels.quantised import Quantised, dequantised
from lockstep.kernels.reference.numbers import exponent, tree

_SAMPLED = 512  # inputs; an estimate of each size is enough, and the rest would slow the start
_MOST = 12


def _sample(weights: Linear) -> Stored:
    sample = weights[:, :_SAMPLED]
    return dequantised(sample) if isinstance(sample, Quantised) else sample


@np.errstate(all="ignore")
def pair_sizes(
    weights: Linear, bias: Any, input_norm: Any, head_norm: Any, order: list[int]
) -> NDArray[np.float64]:
    """`[heads, pairs]`: each pair's expected square, were the layer's input noise.

    `head_norm` is one head's, or each one's in turn. `order` pairs up a stored head's elements.
    """
    head_dim = len(order)
    sample = bf16.rounded(_sample(weights)).astype(np.float64) * input_norm[:_SAMPLED]
    squares = tree(sample * sample)[:, 0] * (weights.shape[1] / sample.shape[1])
    if bias is not None:
        squares += np.square(bias, dtype=np.float64)
    squares = squares.reshape(-1, head_dim)
    if head_norm is not None:
        squares *= np.square(head_norm, dtype=np.float64).reshape(-1, head_dim)
    squares = squares[:, order]
    sizes: NDArray[np.float64] = squares[:, : head_dim // 2] + squares[:, head_dim // 2 :]
    return sizes


@np.errstate(all="ignore")
def balance(queries: NDArray[np.float64], keys: NDArray[np.float64]) -> NDArray[np.int32]:
    """`[KV heads, pairs]`: the doublings that go from the keys to all queries that read them."""
    sharing = queries.reshape(len(keys), -1, keys.shape[1]).swapaxes(1, 2)
    mean = tree(sharing)[..., 0] / sharing.shape[2]
    ratio = (keys + 2.0**-100) / (mean + 2.0**-100)
    usable = np.isfinite(ratio) & (ratio > 0)
    doublings: NDArray[np.int32] = (exponent(np.where(usable, ratio, 1)) + 2) // 4
    return doublings.clip(-_MOST, _MOST)
