"""Packs a quantised matrix for the C++ kernels. csrc/weights/coding.h has the layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep import _cpu
from lockstep.kernels import bf16
from lockstep.kernels.quantised import Quantised

_VALUES = "int4", "fp4", "int8", "fp8"
_SCALES = "float32", "float16", "bfloat16", "e4m3", "e8m0"


@dataclass(frozen=True, slots=True)
class Placed:
    """A part of a matrix, and where its rows go."""

    part: Any
    first_output: int
    first_panel: int = 0  # 1 for an up projection, whose panels alternate with its gate's


def stay_quantised(parts: Sequence[Placed]) -> bool:
    """A panel has one act-order, so such parts that share a panel are multiplied out instead."""
    if not isinstance(first := parts[0].part, Quantised):
        return False
    return not (first.format.ordered and any(placed.first_output % _cpu.PANEL for placed in parts))


def coding_of(parts: Sequence[Placed]) -> _cpu.Coding:
    form, orders, blocks = parts[0].part.format, None, 0
    if any(placed.part.format != form for placed in parts):
        raise ValueError("the parts of a matrix must have one format")
    if form.ordered:
        firsts = [placed.part[:1].read() for placed in parts]
        orders, blocks = (
            np.array([read.order for read in firsts], np.int32),
            firsts[0].scales.shape[1],
        )
    kinds = _VALUES.index(form.values), _SCALES.index(form.scales)
    return _cpu.Coding(*kinds, form.zeros, blocks, orders)


def pack_codes(
    device: _cpu.Device, matrix: _cpu.Matrix, parts: Sequence[Placed], blocks: NDArray[np.int32]
) -> None:
    """`blocks` are the borders of the matrix's."""
    for nth, placed in enumerate(parts):
        ordered = placed.part.format.ordered
        own = slice(None) if ordered else placed.part.blocks_at(blocks[:-1].tolist())
        for at, read in placed.part.pieces():
            scales = np.ascontiguousarray(read.scales[:, own])
            zeros = None if read.zeros is None else np.ascontiguousarray(read.zeros[:, own])
            device.pack_codes(
                *(matrix, placed.first_output + at, placed.first_panel),
                *(np.ascontiguousarray(read.codes), scales.view(np.uint8), zeros, read.factor),
                *(bf16.as_float32(scales) if ordered else None, nth * ordered),
            )
