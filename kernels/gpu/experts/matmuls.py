"""The grouped matmuls, and the rounding between them. A tile's pairs all have one expert."""

import triton.language as tl

from lockstep.kernels import interface
from lockstep.kernels.gpu.experts.sorting import read_tile
from lockstep.kernels.gpu.formats.decoding import add_blocks, field
from lockstep.kernels.gpu.functions import kernel, own_rows
from lockstep.kernels.gpu.grids import ELEMENTS, exact_dot, on_grid, open_sums
from lockstep.kernels.gpu.matmul import gated, gated_lines
from lockstep.kernels.gpu.projection import as_integers, without_overflows
from lockstep.kernels.gpu.tiles import ROW_BAND, in_bands, operand

_TAIL = tl.constexpr(interface.TAIL)
_OUTPUT_BAND = tl.constexpr(8)  # tiles of outputs whose sums stay in L2 while every expert adds


@kernel("tile_count choices")
def expert_columns(
    x: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    inner: tl.tensor,
    tile_count: tl.tensor,
    choices: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    ACTIVATION: tl.constexpr,
    RAGGED: tl.constexpr,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> None:
    """The gated matmul. `inner` gets a row for each entry of `order`."""
    tile, across = in_bands(tile_count, tl.cdiv(outputs, OUTPUTS // 2), ROW_BAND)
    expert, begin, end = read_tile(tiles, tile)
    if begin >= end:
        return
    at, first = begin + tl.arange(0, ROWS)[None, :], across * (OUTPUTS // 2)
    row = tl.load(order + at, at < end, 0) // choices
    line, held = gated_lines(first, outputs, OUTPUTS)
    line, depth = expert * 2 * outputs + line, tl.arange(0, DEPTH)
    x += row.to(tl.int64) * inputs
    x_at = x + depth[:, None]
    w_at = weights + line * inputs + depth[None, :]

    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for k in tl.range(0, inputs, DEPTH, num_stages=field(FORM, "stages")):
        if FORM is None:
            early = depth < inputs - k
            tokens = operand(x_at + k, at < end, early[:, None], RAGGED)
            w = operand(w_at + k, held, early[None, :], RAGGED)
            total = tl.fma(exact_dot(w, tokens, TENSOR_CORES), 1.0, total)
        else:
            total = add_blocks(
                *(total, x, at < end, weights, words, stride, line, held, inputs),
                *(k // DEPTH, k, inputs - k, FORM, RAGGED, DEPTH, TENSOR_CORES),
            )

    if bias is not None:
        total += tl.load(bias + line, held, 0.0)
    output = first + tl.arange(0, OUTPUTS // 2)[:, None]
    result = gated(total, limit, alpha, ACTIVATION)
    tl.store(inner + at.to(tl.int64) * outputs + output, result, (at < end) & (output < outputs))


@kernel("flags rows opened")
def expert_grids(
    inner: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    flags: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    outputs: tl.tensor,
    opened: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    """Puts the first `count` rows of `inner` on their grids, and opens `opened` columns of sums."""
    open_sums(sums, flags, rows, outputs, opened)
    if inner is not None:
        groups, pairs = tl.cdiv(columns, DEPTH), tl.load(count)
        if tl.program_id(0) < tl.cdiv(pairs * groups, ELEMENTS // DEPTH):
            nth = own_rows(ELEMENTS // DEPTH)
            row, column = nth // groups, nth % groups * DEPTH + tl.arange(0, DEPTH)[None, :]
            at, inside = inner + row * columns + column, (row < pairs) & (column < columns)
            tl.store(at, on_grid(tl.load(at, inside, 0.0).to(tl.float32)), inside)


@kernel("tile_count choices slices")
def expert_slices(
    inner: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    first_groups: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    shares: tl.tensor,
    sums: tl.tensor,
    tile_count: tl.tensor,
    choices: tl.tensor,
    slices: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    PARTS: tl.constexpr,
    RAGGED: tl.constexpr,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> None:
    """The down projection. `shares` are the pairs' routing weights.

    A program's slices add up in registers, so each of its outputs costs one atomic. Those integers
    need room, so `PARTS` programs share the pairs of one of the gated matmul's tiles.
    """
    across, tile = in_bands(tl.cdiv(outputs, OUTPUTS), tile_count, _OUTPUT_BAND)
    expert, begin, end = read_tile(tiles, tile // PARTS)
    begin += tile % PARTS * ROWS
    if begin >= end:
        return
    at, depth = begin + tl.arange(0, ROWS)[None, :], tl.arange(0, DEPTH)
    output = across * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    share = tl.load(shares + tl.load(order + at, at < end, 0), at < end, 0.0)
    # Offsets within the tile have 32 bits, which spares registers that the integers need.
    inner += begin.to(tl.int64) * inputs
    own_weights = weights + (expert * outputs + across * OUTPUTS) * inputs
    x_at = tl.arange(0, ROWS)[None, :] * inputs + depth[:, None]
    w_at = tl.arange(0, OUTPUTS)[:, None] * inputs + depth[None, :]
    nth = tl.program_id(1) * slices // tl.num_programs(1)
    stop = (tl.program_id(1) + 1) * slices // tl.num_programs(1)
    next_first = tl.load(first_groups + nth + 1)
    if bias is not None:
        added = tl.load(bias + expert * outputs + output, output < outputs, 0.0)

    total, part = tl.zeros((OUTPUTS, ROWS), tl.int64), tl.zeros((OUTPUTS, ROWS), tl.float32)
    first_group, end_group = tl.load(first_groups + nth), tl.load(first_groups + stop)
    for group in tl.range(first_group, end_group, num_stages=field(FORM, "stages")):
        k = group * DEPTH
        if FORM is None:
            early = depth < inputs - k
            tokens = operand(inner + k + x_at, at < end, early[:, None], RAGGED)
            w = operand(own_weights + k + w_at, output < outputs, early[None, :], RAGGED)
            part = tl.fma(exact_dot(w, tokens, TENSOR_CORES), 1.0, part)
        else:
            part = add_blocks(
                *(part, inner + tl.arange(0, ROWS)[None, :] * inputs, at < end, weights, words),
                *(stride, expert * outputs + output, output < outputs, inputs),
                *(group, k, inputs - k, FORM, RAGGED, DEPTH, TENSOR_CORES),
            )
        if group + 1 == next_first:
            if bias is not None:
                part += tl.where(nth == 0, added, 0.0)
            total += as_integers(part * share)
            part, nth = tl.zeros_like(part), nth + 1
            next_first = tl.load(first_groups + tl.minimum(nth + 1, slices))

    total, flagged = without_overflows(total)
    own = sums + (tl.load(order + at, at < end, 0) // choices).to(tl.int64) * (outputs + _TAIL)
    tl.store(own + outputs, 1, flagged & (at < end))
    tl.atomic_add(own + output, total, (at < end) & (output < outputs), sem="relaxed")
