"""Rounding to grids, and the dot product that the grids make exact."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import triton.language as tl

from lockstep.kernels import grid, interface
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.functions import (
    bits_of,
    ceil_div,
    float_of,
    inline,
    kernel,
    launch,
    own_rows,
    power_of_two,
    to_bf16,
)
from lockstep.kernels.gpu.transfers import Staging

GROUP = tl.constexpr(grid.GROUP)
TOO_LARGE = tl.constexpr(int(math.log2(grid.TOO_LARGE)))
"""As an exponent."""

_TAIL = tl.constexpr(interface.TAIL)
_NAN_BITS = tl.constexpr(0x7FC00000)
ELEMENTS = tl.constexpr(4096)  # that a program takes
_LOAD_ELEMENTS = 16 << 20  # weights on their way to the device at a time


@inline
def exponent(x: tl.tensor) -> tl.tensor:
    """`floor(log2(|x|))`. It is -127 for zero, and 128 for infinity and NaN."""
    return (bits_of(x) >> 23 & 0xFF) - 127


@inline
def top_exponent(x: tl.tensor) -> tl.tensor:
    """Of each row. The maximum is of integers, since that of floats would drop a NaN."""
    return tl.maximum(exponent(tl.max(bits_of(x) & 0x7FFFFFFF, 1, keep_dims=True)), -50)


@inline
def two_to(n: tl.tensor) -> tl.tensor:
    return float_of((n + 127) << 23)


@inline
def multiples(x: tl.tensor, unit_exponent: tl.tensor) -> tl.tensor:
    """Round to whole units, ties to even, by adding a number whose last bit is one unit."""
    large = float_of((unit_exponent << 23) + ((127 + 23 << 23) + (1 << 22)))  # 1.5 * 2^23 units
    return (x + large) - large


@inline
def unit_exponent(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Of each row's grid. `x` has bf16 values, and `top` is their `top_exponent`."""
    ceilings = tl.ceil(tl.abs(x) * two_to(7 - top)).to(tl.int32)
    squares = tl.maximum(tl.sum(ceilings * ceilings, 1, keep_dims=True), 1 << 14)
    return top + (exponent(squares.to(tl.float32)) >> 1) - 18


@inline
def on_grid(x: tl.tensor) -> tl.tensor:
    """Each row is one group. The result is bf16."""
    x = to_bf16(x).to(tl.float32)
    top = top_exponent(x)
    rounded = bits_of(multiples(x, unit_exponent(x, top)))
    return float_of(tl.where(top < TOO_LARGE, rounded, _NAN_BITS)).to(tl.bfloat16)


@inline
def exact_dot(a: tl.tensor, b: tl.tensor, TENSOR_CORES: tl.constexpr) -> tl.tensor:
    """The products of one group, added from zero.

    Add the result to anything by `tl.fma`. Triton turns `total + dot` into one chain of MMAs that
    starts from `total`, and tensor cores would then truncate that sum.
    """
    if not TENSOR_CORES:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision="ieee")


class Groups:
    """Where the groups of a matrix's inputs lie, given its slices' borders."""

    def __init__(self, gpu: Gpu, slices: Sequence[int]) -> None:
        self.slices = list(slices)
        self.borders = [at - slices[0] for at in grid.group_borders(slices)]
        self.on_device = Staging(gpu, [np.array(self.borders, np.int32)]).send()[0]
        self.count, self.inputs = len(self.borders) - 1, self.borders[-1]
        self.depth = depth_for(max(end - begin for begin, end in pairwise(self.borders)))
        self.alignment = math.gcd(self.depth, *self.borders)


def depth_for(inputs: int) -> int:
    """The width of a tile that holds any group among `inputs`."""
    return min(max(power_of_two(inputs), 16), grid.GROUP)


@inline
def open_sums(
    sums: tl.tensor, flags: tl.tensor, rows: tl.tensor, outputs: tl.tensor, opened: tl.tensor
) -> None:
    """The last `opened` columns become zero, but for the flag that each row already has."""
    if tl.program_id(0) < tl.cdiv(rows * opened, ELEMENTS):
        at, width = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS), outputs + _TAIL
        own, place = at // opened, width - opened + at % opened
        flag = tl.load(flags + own, (own < rows) & (place == outputs), 0) != 0
        tl.store(sums + own.to(tl.int64) * width + place, flag.to(tl.int64), own < rows)


@kernel("flags rows groups")
def _to_grids(
    source: tl.tensor,
    out: tl.tensor,
    borders: tl.tensor,
    sums: tl.tensor,
    flags: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    opened: tl.tensor,
    ALIGNMENT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    nth = own_rows(ELEMENTS // DEPTH)
    row, group = nth // groups, nth % groups
    begin = tl.multiple_of(tl.load(borders + group), (ALIGNMENT, ALIGNMENT))
    end = tl.multiple_of(tl.load(borders + group + 1), (ALIGNMENT, ALIGNMENT))
    column = begin + tl.arange(0, DEPTH)[None, :]
    inside = (row < rows) & (column < end)
    x = tl.load(source + row * inputs + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * inputs + column, on_grid(x), inside)
    if sums is not None:
        open_sums(sums, flags, rows, outputs, opened)


def to_grids(
    source: torch.Tensor,
    out: torch.Tensor,
    groups: Groups,
    sums: torch.Tensor | None = None,
    flags: torch.Tensor | None = None,
    opened: int = 0,
) -> None:
    """To spare an exact matmul a launch, this can also do `open_sums`."""
    rows, outputs = len(source), 0 if sums is None else sums.shape[1] - interface.TAIL
    launch(
        _to_grids,
        (ceil_div(rows * max(groups.count * groups.depth, opened), ELEMENTS.value),),
        *(source, out, groups.on_device, sums, flags),
        *(rows, groups.count, groups.inputs, outputs, opened),
        ALIGNMENT=min(groups.alignment, 16),
        DEPTH=groups.depth,
        num_warps=8,
    )


def to_device(gpu: Gpu, piece: interface.Stored) -> torch.Tensor:
    """A transposed view is copied as it lies, and the device turns it. bf16 goes as int16."""
    copy = np.array(piece, order="K")
    values = torch.from_numpy(copy.view(np.int16) if copy.dtype == np.uint16 else copy)
    return values.to(gpu.where).contiguous()


def fill_weights(gpu: Gpu, weights: torch.Tensor, part: interface.Stored, groups: Groups) -> None:
    """Put `part` on its grids, into the first rows of `weights`, a piece at a time."""
    step = max(1, _LOAD_ELEMENTS // groups.inputs)
    for at in range(0, len(part), step):
        values = to_device(gpu, part[at : at + step])
        if part.dtype == np.uint16:
            values = values.view(torch.bfloat16)
        to_grids(values, weights[at : at + len(values)], groups)
