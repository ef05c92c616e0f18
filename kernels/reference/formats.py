"""What arithmetic 2 makes of a quantised matrix."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lockstep.kernels.quantised import Quantised, dequantised, values_and_scales
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.numbers import F


def _fp8_grid(x: Any) -> Any:
    """A group's grid, but with its integers under 2^11."""
    unit = np.maximum(numbers.unit_exponent(x), numbers.top_exponent(x) - 10)
    return np.where(numbers.too_large(x), F(np.nan), numbers.multiples(x, unit))


def operands_and_scales(matrix: Quantised, blocks: Sequence[int]) -> tuple[Any, Any]:
    """What is multiplied exactly, and each block's scale. Act-order leaves no scales."""
    if matrix.format.ordered:
        return numbers.grids(dequantised(matrix), blocks), np.ones(
            (len(matrix), len(blocks) - 1), F
        )
    values, scales = values_and_scales(matrix)
    if matrix.format.values == "fp8":
        values = np.hstack([_fp8_grid(values[:, begin:end]) for begin, end in pairwise(blocks)])
        scales = np.where(np.abs(scales) < 2.0**-100, F(0), scales)
    return values, scales[:, blocks[:-1]]
