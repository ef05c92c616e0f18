"""Quantises a matrix block by block. Each function takes blocks of bf16 along the last axis."""

from typing import Any

import numpy as np

from lockstep.kernels import bf16
from lockstep.kernels.interface import Stored
from lockstep.kernels.quantised import Codes, Format
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.numbers import F


def _inverse(x: Any) -> Any:
    return np.where(x == 0, F(0), F(1) / x)


def _peak(x: Any) -> Any:
    """The value of the largest size, and of two the positive one."""
    most, least = x.max(-1, keepdims=True), x.min(-1, keepdims=True)
    return np.where(most >= -least, most, least)


def _integers(x: Any, bits: int) -> Any:
    return np.clip(np.rint(x), -(1 << bits - 1), (1 << bits - 1) - 1)


def _int4(x: Any) -> tuple[Any, Any]:
    scale = bf16.rounded(_peak(x) / F(-8))
    return _integers(x * _inverse(scale), 4).astype(np.int8), scale


def _int8(x: Any) -> tuple[Any, Any]:
    scale = bf16.rounded(_peak(x) / F(-128))
    return _integers(x * _inverse(scale), 8).astype(np.int8), scale


def _fp8(x: Any) -> tuple[Any, Any]:
    scale = np.abs(_peak(x)) / F(448)
    size = np.abs(x * _inverse(scale))
    exponent = numbers.exponent(np.maximum(size, F(2.0**-6)))
    codes = np.rint(np.ldexp(size, 3 - exponent)) + 8 * (exponent + 6)
    return (codes + 128 * (x < 0)).astype(np.uint8), scale


@np.errstate(all="ignore")
def quantise(matrix: Stored, form: Format) -> Codes:
    """Its first column starts a block."""
    rows, columns = matrix.shape
    blocks = -(-columns // form.block)
    x = np.pad(bf16.rounded(matrix), ((0, 0), (0, -columns % form.block)))
    x = x.reshape(rows, blocks, form.block)
    lost = numbers.too_large(x)
    codes, scales = {"int4": _int4, "int8": _int8, "fp8": _fp8}[form.values](np.where(lost, 0, x))
    scales = np.where(lost, F(np.nan), scales)[..., 0]
    return Codes(
        codes.reshape(rows, blocks * form.block)[:, :columns],
        scales if form.scales == "float32" else bf16.narrow(scales),
    )
