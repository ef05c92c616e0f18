"""Paged attention: one tile for prefill, decode and any mix of them.

A tile is some queries of one sequence that read one head of the cache: query q is token
`q // group` and head `q % group` of those that share it. A block or a segment that a query cannot
see leaves its state as it was, so the other queries in the tile do not matter.
"""

import torch
import triton.language as tl

from lockstep.kernels import grid
from lockstep.kernels.gpu.attention_plan import (
    SEARCH,
    SEGMENT,
    assignment,
    first_visible,
    segments_seen,
)
from lockstep.kernels.gpu.cache import BLOCK, LARGEST_HEAD, block_stride, page_of
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.functions import (
    INFINITY,
    ceil_div,
    exp2,
    inline,
    kernel,
    launch,
    own_rows,
    power_of_two,
    soft_cap,
    to_bf16,
    tree,
)
from lockstep.kernels.gpu.grids import exact_dot, exponent, multiples
from lockstep.kernels.gpu.tiles import has_mma_sync_only
from lockstep.kernels.interface import AttentionShape, Layout

_NO_TOP = tl.constexpr(-(2.0**100))  # below every score
_STATS = tl.constexpr(16)  # floats after a segment's sums: its maximum, its denominator, padding
_MOST_VALUES = 128  # columns of the result that a program has registers for
_MOST_PARTS_BYTES = 192 << 20


@inline
def _empty(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The sums, maxima and denominators of queries that have seen nothing."""
    top = tl.full((ROWS, 1), _NO_TOP, tl.float32)
    return tl.zeros((ROWS, COLUMNS), tl.float32), top, tl.zeros((ROWS, 1), tl.float32)


@inline
def _start(
    sinks: tl.tensor, head: tl.tensor, real: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """What the merging of each query's segments starts from."""
    sums, top, total = _empty(ROWS, COLUMNS)
    if sinks is not None:
        top, total = tl.load(sinks + 2 * head, real, 0.0), tl.load(sinks + 2 * head + 1, real, 0.0)
    return sums, top, total


@inline
def probabilities(weights: tl.tensor) -> tl.tensor:
    """Round each row to bf16 multiples of one unit, fewer than 2^15 of it in all."""
    return multiples(weights, exponent(tree(weights) * (1 + 2.0**-7)) - 14).to(tl.bfloat16)


@inline
def _with_block(
    sums: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    integers: tl.tensor,
    units: tl.tensor,
    TENSOR_CORES: tl.constexpr,
) -> tl.tensor:
    """A score that is not visible is minus infinity."""
    new_top = tl.maximum(top, tl.ceil(tl.max(scores, 1, keep_dims=True)))
    fade, shares = exp2(top - new_top), exp2(scores - new_top)
    block_sums = exact_dot(probabilities(shares * units), integers, TENSOR_CORES)
    return tl.fma(sums, fade, block_sums), new_top, tl.fma(total, fade, tree(shares))


@inline
def _fold(
    sums: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    next_sums: tl.tensor,
    next_top: tl.tensor,
    next_total: tl.tensor,
) -> tl.tensor:
    both = tl.maximum(top, next_top)
    old, new = exp2(top - both), exp2(next_top - both)
    return tl.fma(sums, old, next_sums * new), both, tl.fma(total, old, next_total * new)


@inline
def _result(sums: tl.tensor, total: tl.tensor) -> tl.tensor:
    return to_bf16(sums * tl.div_rn(1.0, total))


@inline
def _heads_of(kv_head: tl.tensor, head_map: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where the query heads that read `kv_head` begin and end."""
    begin, end = 0, 0
    for base in range(0, heads, SEARCH):
        nth = base + tl.arange(0, SEARCH)
        read = tl.load(head_map + nth, nth < heads, kv_head + 1)
        begin += tl.sum((read < kv_head).to(tl.int32))
        end += tl.sum((read <= kv_head).to(tl.int32))
    return begin, end


@kernel("starts positions tables sequences table_width heads kv_heads group spare slots window")
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    cache_integers: tl.tensor,
    cache_floats: tl.tensor,
    head_map: tl.tensor,
    sinks: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    first_slots: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    spare: tl.tensor,
    slots: tl.tensor,
    window: tl.tensor,
    stride: tl.tensor,
    cap: tl.tensor,
    SHARES_PAGES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    QUERIES: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> None:
    """A row's entry in `first_slots` becomes that of its first segment, or -1 if it needs none."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # A prompt's last tiles take longest.
    sequence, place, lanes, first_slot = assignment(
        program, starts, positions, sequences, window, group, spare, slots, QUERIES
    )
    if sequence < 0:
        return
    start = tl.load(starts + sequence)
    tokens = tl.load(starts + sequence + 1) - start
    count, first_query = tokens * group, place // lanes * QUERIES
    kv_head = tl.program_id(1) % kv_heads
    first_head, end_head = _heads_of(kv_head, head_map, heads)
    query = first_query + tl.arange(0, QUERIES)[:, None]
    head = first_head + query % group
    real = (query < count) & (head < end_head)
    head_row = (start + query // group).to(tl.int64) * heads + head

    base = tl.load(positions + start)
    position = base + query // group
    earliest = first_visible(position, window)
    first, last = (
        base + first_query // group,
        base + (tl.minimum(first_query + QUERIES, count) - 1) // group,
    )
    # Some query sees each position from `begin` to `last`, and all see `common` to `first`.
    begin, common = first_visible(first, window), first_visible(last, window)
    # Each token has a slot for every segment that its sequence sees.
    slot_0 = first_slot - first_visible(base, window) // SEGMENT
    slot_0 += query // group * segments_seen(base, tokens, window)
    own_slot = tl.where(lanes > 1, slot_0 + earliest // SEGMENT, -1)
    tl.store(first_slots + start + query // group, own_slot, query < count)

    DEPTH: tl.constexpr = min(PADDED, LARGEST_HEAD)
    depth, within = tl.arange(0, DEPTH), tl.arange(0, BLOCK)
    column = tl.arange(0, VALUES)[None, :]
    if VALUES < PADDED:
        column += tl.program_id(1) // kv_heads * VALUES
    q = tl.load(queries + head_row * SIZE + depth[None, :], real & (depth[None, :] < SIZE), 0.0)
    if PADDED > DEPTH:
        upper_q = tl.load(queries + head_row * SIZE + DEPTH + depth[None, :], real, 0.0)
    table = tables + sequence.to(tl.int64) * table_width
    all_sums, all_top, all_total = _start(sinks, head, real, QUERIES, VALUES)
    lines = within.to(tl.int64) * SIZE  # As int32, addresses would take more instructions.
    for segment in range(begin // SEGMENT + place % lanes, last // SEGMENT + 1, lanes):
        sums, top, total = _empty(QUERIES, VALUES)
        first_block = tl.maximum(segment * SEGMENT, begin) // BLOCK
        end_block = tl.minimum((segment + 1) * SEGMENT - 1, last) // BLOCK + 1
        # The table is read a block ahead. Or Triton gives it stages that the cache's loads need.
        entry = tl.load(table + first_block)
        for block in range(first_block, end_block):
            page, units_at = page_of(entry, kv_head, stride, SIZE)
            entry = tl.load(table + block + 1, block + 1 < end_block, 0)
            keys_at = cache + page + depth[:, None] + lines[None, :]
            scores = exact_dot(q, tl.load(keys_at, depth[:, None] < SIZE, 0.0), TENSOR_CORES)
            if PADDED > DEPTH:
                scores = tl.fma(
                    exact_dot(upper_q, tl.load(keys_at + DEPTH), TENSOR_CORES), 1.0, scores
                )
            if cap is not None:
                scores = soft_cap(scores, cap)
            at = block * BLOCK
            if (at < common) | (at + BLOCK - 1 > first):
                past_earliest = (within[None, :] + (at - earliest)).to(tl.uint32)
                visible = past_earliest <= (position - earliest).to(tl.uint32)
                scores = tl.where(visible, scores, -INFINITY)
            # What no query sees is finite, so a probability of zero hides it.
            integers_at = cache_integers + page + column + lines[:, None]
            inside = (column < SIZE) | (SIZE == PADDED)
            if SHARES_PAGES:  # Or it is made so.
                integers = tl.load(integers_at, inside & (at + within[:, None] <= last), 0.0)
                units = tl.load(cache_floats + units_at + within, at + within <= last, 0.0)[None, :]
            else:
                integers = tl.load(integers_at, inside, 0.0)
                units = tl.load(cache_floats + units_at + within)[None, :]
            sums, top, total = _with_block(sums, top, total, scores, integers, units, TENSOR_CORES)
        if lanes == 1:
            all_sums, all_top, all_total = _fold(all_sums, all_top, all_total, sums, top, total)
        else:
            part = parts + ((slot_0 + segment) * heads + head) * (PADDED + _STATS)
            tl.store(part + column, sums, real)
            tl.store(part + PADDED, top, real)
            tl.store(part + PADDED + 1, total, real)
    if lanes == 1:
        tl.store(
            out + head_row * SIZE + column, _result(all_sums, all_total), real & (column < SIZE)
        )


@kernel("starts positions sequences heads window")
def _merge(
    parts: tl.tensor,
    first_slots: tl.tensor,
    sinks: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    window: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head_row = own_rows(ROWS)
    row, column = head_row // heads, tl.arange(0, PADDED)[None, :]
    slot = tl.load(first_slots + row, row < tl.load(starts + sequences), -1)
    position = tl.load(positions + row, slot >= 0, 0)
    count = tl.where(slot >= 0, segments_seen(position, 1, window), 0)
    sums, top, total = _start(sinks, head_row % heads, slot >= 0, ROWS, PADDED)
    for nth in tl.range(tl.max(count), num_stages=4):
        seen = nth < count
        part = parts + ((slot + nth) * heads + head_row % heads) * (PADDED + _STATS)
        next_sums = tl.load(part + column, seen, 0.0)
        next_top = tl.where(seen, tl.load(part + PADDED, seen, 0.0), _NO_TOP)
        next_total = tl.load(part + PADDED + 1, seen, 0.0)
        sums, top, total = _fold(sums, top, total, next_sums, next_top, next_total)
    tl.store(out + head_row * SIZE + column, _result(sums, total), (slot >= 0) & (column < SIZE))


def _tile_queries(gpu: Gpu, tensor_cores: bool, padded: int, each: int) -> int:
    """`each` is the mean number of queries that a sequence has for one head of the cache."""
    if not tensor_cores or padded > grid.LARGEST_HEAD:
        return 16
    if not has_mma_sync_only(gpu):
        return 64
    # With fewer queries than columns, Triton would spread each query's sums over all warps.
    return 16 if each <= 16 else 128 if padded == 128 else 64


def attention(
    gpu: Gpu,
    queries: torch.Tensor,
    cache: torch.Tensor,
    layout: Layout,
    shape: AttentionShape,
    group: int,
    tensor_cores: bool,
) -> torch.Tensor:
    """`group` is the most query heads that share one of the cache's."""
    rows, heads, kv_heads, size = len(queries), len(shape.head_map), cache.shape[1], shape.head_dim
    sequences, table_width = layout.tables.shape
    padded = max(16, power_of_two(size))
    values = min(padded, _MOST_VALUES)
    height = _tile_queries(gpu, tensor_cores, padded, rows * group // sequences)
    tiles, across = rows * group // height + sequences, kv_heads * padded // values

    segments, floats = ceil_div(table_width * grid.BLOCK, grid.SEGMENT), padded + _STATS.value
    spare = min(4 * gpu.processors // across, tiles * segments) if segments > 1 else 0
    slots = min(rows * segments, _MOST_PARTS_BYTES // (4 * heads * floats)) if spare > 1 else 0
    parts = queries.new_empty((max(slots, 1), heads, floats), dtype=torch.float32)
    first_slots = queries.new_empty(rows, dtype=torch.int32)

    out = torch.empty_like(queries)
    stage_bytes = 2 * grid.BLOCK * (padded + values)
    launch(
        _attend,
        (tiles + spare, across),
        *(
            queries,
            cache,
            cache[..., grid.BLOCK * size :],
            cache.view(torch.float32),
            shape.head_map,
            shape.sinks,
        ),
        *(layout.starts, layout.positions, layout.tables, out, parts, first_slots, sequences),
        *(table_width, heads, kv_heads, group, spare, slots),
        *(shape.window, block_stride(cache), float(shape.softcap) or None),
        SHARES_PAGES=shape.shares_pages,
        SIZE=size,
        PADDED=padded,
        VALUES=values,
        QUERIES=height,
        TENSOR_CORES=tensor_cores,
        num_warps=max(4, height // 16),
        maxnreg=255,
        num_stages=3 if tensor_cores and 3 * stage_bytes < gpu.shared_memory else 1,
    )
    if slots:
        together = max(1, 1024 // padded)
        launch(
            _merge,
            (ceil_div(rows * heads, together),),
            *(parts, first_slots, shape.sinks, layout.starts, layout.positions),
            *(out, sequences, heads, shape.window),
            SIZE=size,
            PADDED=padded,
            ROWS=together,
        )
    return out
