"""Quantises a matrix block by block. In here, a block lies along the first axis."""

from typing import Any

import numpy as np

from lockstep.kernels import bf16
from lockstep.kernels.grid import TOO_LARGE
from lockstep.kernels.interface import Stored
from lockstep.kernels.quantised import Codes, Format
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.numbers import F

_PEAK_CODES = (-7, -7.5, -8, -8.5)  # where int4's search tries a block's peak


def _inverse(x: Any) -> Any:
    return np.where(x == 0, F(0), F(1) / x)


def _integers(x: Any, bits: int) -> Any:
    return np.clip(np.rint(x), -(1 << bits - 1), (1 << bits - 1) - 1)


def _int4(x: Any, peak: Any) -> tuple[Any, Any]:
    """Fit a scale to each trial's codes by least squares, and keep the best.

    An error counts by its weight's size: large weights matter more to a model than plain least
    squares would have it.
    """
    sizes, inverse = np.abs(x), _inverse(peak)
    best = scale = np.zeros_like(peak)
    for peak_code in _PEAK_CODES:
        codes = _integers(x * (F(peak_code) * inverse), 4)
        weighted = sizes * codes
        products, squares = sum(weighted * x), sum(weighted * codes)  # Python's, which is in order
        fitted = products / squares
        gain = products * np.abs(inverse) * fitted
        best, scale = np.where(gain > best, (gain, fitted), (best, scale))
    scale = bf16.rounded(scale)
    return _integers(x * _inverse(scale), 4).astype(np.int8), scale


def _int8(x: Any, peak: Any) -> tuple[Any, Any]:
    scale = bf16.rounded(peak / F(-128))
    return _integers(x * _inverse(scale), 8).astype(np.int8), scale


def _fp8(x: Any, peak: Any) -> tuple[Any, Any]:
    scale = np.abs(peak) / F(448)
    sizes = np.abs(x) * _inverse(scale)
    exponents = numbers.exponent(np.maximum(sizes, F(2.0**-6)))
    codes = np.rint(np.ldexp(sizes, 3 - exponents)).astype(np.int32) + 8 * (exponents + 6)
    return codes.astype(np.uint8) | np.uint8(128) * (x < 0), scale


@np.errstate(all="ignore")
def quantise(matrix: Stored, form: Format) -> Codes:
    """Its first column starts a block."""
    rows, columns = matrix.shape
    blocks = -(-columns // form.block)
    x = np.pad(bf16.rounded(matrix), ((0, 0), (0, -columns % form.block)))
    x = x.reshape(rows * blocks, form.block).T.copy()
    too_large = ~(np.abs(x).max(0) < TOO_LARGE)
    x[:, too_large] = 0
    most, least = x.max(0), x.min(0)
    peak = np.where(most >= -least, most, least)
    codes, scales = {"int4": _int4, "int8": _int8, "fp8": _fp8}[form.values](x, peak)
    scales = np.where(too_large, F(np.nan), scales).reshape(rows, blocks)
    return Codes(
        codes.T.reshape(rows, blocks * form.block)[:, :columns],
        scales if form.scales == "float32" else bf16.narrow(scales),
    )
