"""What a quantised matrix's codes stand for."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lockstep.kernels import bf16
from lockstep.kernels.quantised import E2M1, E4M3, E8M0, Quantised
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.numbers import F


@np.errstate(all="ignore")
def values_and_scales(matrix: Quantised) -> tuple[Any, Any]:
    """Of each weight, as float32. Zeros are taken from the values."""
    form, read = matrix.format, matrix.read()
    blocks = matrix.blocks_at(range(matrix.shape[1])) if read.order is None else read.order
    floats = {"fp4": E2M1, "fp8": E4M3}.get(form.values)
    values = read.codes.astype(F) if floats is None else floats[read.codes]
    values = values if read.zeros is None else values - read.zeros[:, blocks]
    bytes_mean = {"e4m3": E4M3, "e8m0": E8M0}.get(form.scales)
    scales = bf16.as_float32(read.scales) if bytes_mean is None else bytes_mean[read.scales]
    return values, (scales * F(read.factor))[:, blocks]


@np.errstate(all="ignore")
def dequantised(matrix: Quantised) -> Any:
    return np.multiply(*values_and_scales(matrix))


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
