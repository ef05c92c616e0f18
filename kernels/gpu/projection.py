"""The matmul whose inputs are sliced among ranks, and whose result is integers."""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice

from lockstep.kernels import interface
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.formats.decoding import add_blocks, field
from lockstep.kernels.gpu.formats.loading import load_weights
from lockstep.kernels.gpu.functions import ceil_div, inline, kernel, launch
from lockstep.kernels.gpu.grids import Groups, exact_dot, to_grids
from lockstep.kernels.gpu.tiles import operand, place, tile_for
from lockstep.kernels.gpu.transfers import Staging
from lockstep.kernels.grid import FRACTION_BITS

_TAIL = tl.constexpr(interface.TAIL)
_ONE = tl.constexpr(2.0**FRACTION_BITS)
_MOST_SLICES = 32


def slice_starts(gpu: Gpu, groups: Groups, borders: Sequence[int]) -> torch.Tensor:
    """The first group of each slice, and then the count of groups."""
    firsts = sorted({groups.borders.index(at - borders[0]) for at in borders})
    if (slices := len(firsts) - 1) > _MOST_SLICES:
        raise ValueError(f"a projection takes up to {_MOST_SLICES} slices, not {slices}")
    return Staging(gpu, [np.array(firsts, np.int32)]).send()[0]


def splits_for(gpu: Gpu, programs: int, slices: int) -> int:
    """Too few tiles to fill the chip share their slices out, and meet through atomics."""
    room = max(1, 2 * gpu.processors // programs)
    return ceil_div(slices, ceil_div(slices, room))


@inline
def as_integers(part: tl.tensor) -> tl.tensor:
    """Slices in range add up to less than 2^56, so the bits above can count the others."""
    return libdevice.float2ll_rn(tl.where(tl.abs(part) < 2.0**27, part * _ONE, 2.0**57))


@inline
def without_overflows(total: tl.tensor) -> tl.tensor:
    """Of a sum of `as_integers`, and whether each of the step's rows had one."""
    overflows = (total + (1 << 56)) >> 57
    return total - (overflows << 57), tl.max(overflows.to(tl.int32), 0, keep_dims=True) > 0


class GpuProjection:
    def __init__(self, gpu: Gpu, weights: interface.Linear, borders: Sequence[int]) -> None:
        self.borders, self.outputs, self.groups = list(borders), len(weights), Groups(gpu, borders)
        self.first_groups = slice_starts(gpu, self.groups, borders)
        self.slices = len(self.first_groups) - 1
        self.weights = load_weights(gpu, [weights], self.outputs, self.groups)


@kernel("rows slices")
def _slices(
    x: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    borders: tl.tensor,
    first_groups: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    slices: tl.tensor,
    ALIGNMENT: tl.constexpr,
    SPLIT: tl.constexpr,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> None:
    """One loop takes all of a program's groups, so that loads run ahead across slices."""
    row, first = place(rows, outputs, ROWS, OUTPUTS)
    output, depth = first + tl.arange(0, OUTPUTS)[:, None], tl.arange(0, DEPTH)
    x += row.to(tl.int64) * inputs
    x_at = x + depth[:, None]
    w_at = weights + output.to(tl.int64) * inputs + depth[None, :]
    nth = tl.program_id(1) * slices // tl.num_programs(1)
    stop = (tl.program_id(1) + 1) * slices // tl.num_programs(1)
    next_first = tl.load(first_groups + nth + 1)

    total, part = tl.zeros((OUTPUTS, ROWS), tl.int64), tl.zeros((OUTPUTS, ROWS), tl.float32)
    first_group, end_group = tl.load(first_groups + nth), tl.load(first_groups + stop)
    # Borders are read a group ahead. Or Triton gives them stages that the operands' loads need.
    left, right = tl.load(borders + first_group), tl.load(borders + first_group + 1)
    for group in tl.range(first_group, end_group, num_stages=field(FORM, "stages")):
        if ALIGNMENT < DEPTH:
            # These are multiples already, but the compiler must see that to load 16 bytes at once.
            begin, width = left // ALIGNMENT * ALIGNMENT, (right - left) // ALIGNMENT * ALIGNMENT
            left, right = begin + width, tl.load(borders + tl.minimum(group + 2, end_group))
        else:  # Every group is whole, and no load need wait for the table.
            begin, width = group * DEPTH, DEPTH
        if FORM is None:
            early = depth < width
            tokens = operand(x_at + begin, row < rows, early[:, None], ALIGNMENT < DEPTH)
            w = operand(w_at + begin, output < outputs, early[None, :], ALIGNMENT < DEPTH)
            part = tl.fma(exact_dot(w, tokens, TENSOR_CORES), 1.0, part)
        else:
            part = add_blocks(
                *(part, x, row < rows, weights, words, stride, output, output < outputs, inputs),
                *(group, begin, width, FORM, ALIGNMENT < DEPTH, DEPTH, TENSOR_CORES),
            )
        if group + 1 == next_first:
            total += as_integers(part)
            part, nth = tl.zeros_like(part), nth + 1
            next_first = tl.load(first_groups + tl.minimum(nth + 1, slices))

    total, flagged = without_overflows(total)
    own = sums + row.to(tl.int64) * (outputs + _TAIL)
    tl.store(own + outputs, 1, flagged & (row < rows))
    if SPLIT:
        tl.atomic_add(own + output, total, (row < rows) & (output < outputs), sem="relaxed")
    else:
        tl.store(own + output, total, (row < rows) & (output < outputs))


def exact_matmul(
    gpu: Gpu, tensor_cores: bool, x: torch.Tensor, matrix: GpuProjection, flags: torch.Tensor
) -> torch.Tensor:
    (rows, inputs), outputs, groups = x.shape, matrix.outputs, matrix.groups
    tile = tile_for(gpu, tensor_cores, rows, integer_totals=True, blocks=matrix.weights.blocks)
    programs = tile.programs(rows, outputs)
    splits = splits_for(gpu, programs, matrix.slices)
    sums = x.new_empty((rows, outputs + interface.TAIL), dtype=torch.int64)
    rounded = torch.empty_like(x)
    to_grids(x, rounded, groups, sums, flags, sums.shape[1] if splits > 1 else interface.TAIL)
    launch(
        _slices,
        (programs, splits),
        *(rounded, *matrix.weights.arguments, groups.on_device, matrix.first_groups, sums),
        *(rows, outputs, inputs, matrix.slices),
        ALIGNMENT=groups.alignment,
        SPLIT=splits > 1,
        **tile.options(gpu, groups.depth, matrix.weights.form),
    )
    return sums
