"""Paged attention: one tile for prefill, decode and any mix of them.

A tile is some queries of one sequence that read one head of the cache: query q is token
`q // group` and head `q % group` of those that share it. A block or a segment that a query cannot
see leaves its state as it was, so the other queries in the tile do not matter.
"""

import torch
import triton.language as tl

from lockstep.kernels import grid
from lockstep.kernels.gpu.cache import BLOCK, page_of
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

_SEGMENT = tl.constexpr(grid.SEGMENT)
_NO_TOP = tl.constexpr(-(2.0**100))  # below every score
_SEARCH = tl.constexpr(128)  # sequences or heads looked at in one go
_STATS = tl.constexpr(16)  # floats after a segment's sums: its maximum, its denominator, padding
_MOST_VALUES = 128  # columns of the result that a program has registers for
_MOST_PARTS_BYTES = 192 << 20


@inline
def _first_visible(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    return tl.where(window > 0, tl.maximum(position - window + 1, 0), 0)


@inline
def _empty(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The sums, maxima and denominators of queries that have seen nothing."""
    top = tl.full((ROWS, 1), _NO_TOP, tl.float32)
    return tl.zeros((ROWS, COLUMNS), tl.float32), top, tl.zeros((ROWS, 1), tl.float32)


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
def _sequence_of(
    tile: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    group: tl.tensor,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """Sequence i has the tiles from `starts[i] * group // QUERIES + i` on, which is enough."""
    found = -1
    for base in range(0, sequences, _SEARCH):
        nth = base + tl.arange(0, _SEARCH)
        first = tl.load(starts + nth, nth < sequences, 0) * group // QUERIES + nth
        found += tl.sum(((nth < sequences) & (first <= tile)).to(tl.int32))
    return found


@inline
def _heads_of(kv_head: tl.tensor, head_map: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where the query heads that read `kv_head` begin and end."""
    begin, end = 0, 0
    for base in range(0, heads, _SEARCH):
        nth = base + tl.arange(0, _SEARCH)
        read = tl.load(head_map + nth, nth < heads, kv_head + 1)
        begin += tl.sum((read < kv_head).to(tl.int32))
        end += tl.sum((read <= kv_head).to(tl.int32))
    return begin, end


@kernel("starts positions tables sequences table_width heads kv_heads group segments window")
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    cache_floats: tl.tensor,
    head_map: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    segments: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    QUERIES: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> None:
    """Given `parts`, programs share a tile's segments out and leave the folding to `_merge`."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # A prompt's last tiles take longest.
    sequence = _sequence_of(tile, starts, sequences, group, QUERIES)
    start = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - start) * group
    first_query = (tile - start * group // QUERIES - sequence) * QUERIES
    if first_query >= count:
        return
    kv_head = tl.program_id(1) % kv_heads
    first_head, end_head = _heads_of(kv_head, head_map, heads)
    query = first_query + tl.arange(0, QUERIES)[:, None]
    head = first_head + query % group
    real = (query < count) & (head < end_head)
    head_row = (start + query // group).to(tl.int64) * heads + head

    base = tl.load(positions + start)
    position = base + query // group
    earliest = _first_visible(position, window)
    first, last = (
        base + first_query // group,
        base + (tl.minimum(first_query + QUERIES, count) - 1) // group,
    )
    # Some query sees each position from `begin` to `last`, and all see `common` to `first`.
    begin, common = _first_visible(first, window), _first_visible(last, window)

    depth, within = tl.arange(0, PADDED), tl.arange(0, BLOCK)
    column = tl.program_id(1) // kv_heads * VALUES + tl.arange(0, VALUES)[None, :]
    q = tl.load(queries + head_row * SIZE + depth[None, :], real & (depth[None, :] < SIZE), 0.0)
    table = tables + sequence.to(tl.int64) * table_width
    all_sums, all_top, all_total = _empty(QUERIES, VALUES)
    first_segment = begin // _SEGMENT + tl.program_id(2)
    for segment in range(first_segment, last // _SEGMENT + 1, tl.num_programs(2)):
        sums, top, total = _empty(QUERIES, VALUES)
        first_block = tl.maximum(segment * _SEGMENT, begin) // BLOCK
        end_block = tl.minimum((segment + 1) * _SEGMENT - 1, last) // BLOCK + 1
        # The table is read a block ahead. Or Triton gives it stages that the cache's loads need.
        entry = tl.load(table + first_block)
        for block in range(first_block, end_block):
            page, units_at = page_of(entry, kv_head, kv_heads, SIZE)
            entry = tl.load(table + block + 1, block + 1 < end_block, 0)
            keys_at = cache + page + depth[:, None] + within[None, :].to(tl.int64) * SIZE
            scores = exact_dot(q, tl.load(keys_at, depth[:, None] < SIZE, 0.0), TENSOR_CORES)
            if cap is not None:
                scores = soft_cap(scores, cap)
            at = block * BLOCK
            if (at < common) | (at + BLOCK - 1 > first):
                past_earliest = (within[None, :] + (at - earliest)).to(tl.uint32)
                visible = past_earliest <= (position - earliest).to(tl.uint32)
                scores = tl.where(visible, scores, -INFINITY)
            # Slots that no query sees may hold NaN, which a probability of zero would not hide.
            # The nearest one that is seen is read in their place. A page has values from line
            # `BLOCK` on. Addresses that are added up in this order take the fewest instructions.
            line = tl.minimum(tl.maximum(within + BLOCK, begin + BLOCK - at), last + BLOCK - at)
            integers_at = cache + page + column + line[:, None].to(tl.int64) * SIZE
            integers = tl.load(integers_at, (column < SIZE) | (SIZE == PADDED), 0.0)
            units = tl.load(cache_floats + (units_at - BLOCK) + line)[None, :]
            sums, top, total = _with_block(sums, top, total, scores, integers, units, TENSOR_CORES)
        if parts is None:
            all_sums, all_top, all_total = _fold(all_sums, all_top, all_total, sums, top, total)
        else:
            part = parts + (head_row * segments + segment) * (PADDED + _STATS)
            tl.store(part + column, sums, real)
            tl.store(part + PADDED, top, real)
            tl.store(part + PADDED + 1, total, real)
    if parts is None:
        tl.store(
            out + head_row * SIZE + column, _result(all_sums, all_total), real & (column < SIZE)
        )


@kernel("positions count heads segments window")
def _merge(
    parts: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    segments: tl.tensor,
    window: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`count` is rows times heads."""
    head_row = own_rows(ROWS)
    column = tl.arange(0, PADDED)[None, :]
    position = tl.load(positions + tl.minimum(head_row, count - 1) // heads)
    first, last = _first_visible(position, window) // _SEGMENT, position // _SEGMENT
    sums, top, total = _empty(ROWS, PADDED)
    for segment in tl.range(tl.min(first), tl.max(last) + 1, num_stages=4):
        seen = (head_row < count) & (segment >= first) & (segment <= last)
        part = parts + (head_row * segments + segment) * (PADDED + _STATS)
        next_sums = tl.load(part + column, seen, 0.0)
        next_top = tl.where(seen, tl.load(part + PADDED, seen, 0.0), _NO_TOP)
        next_total = tl.load(part + PADDED + 1, seen, 0.0)
        sums, top, total = _fold(sums, top, total, next_sums, next_top, next_total)
    inside = (head_row < count) & (column < SIZE)
    tl.store(out + head_row * SIZE + column, _result(sums, total), inside)


def _tile_queries(gpu: Gpu, tensor_cores: bool, padded: int, each: int) -> int:
    """`each` is the mean number of queries that a sequence has for one head of the cache."""
    if not tensor_cores:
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

    # Only shapes decide, so that a graph captured now serves contexts of any length.
    segments = ceil_div(table_width * grid.BLOCK, grid.SEGMENT)
    lanes = min(segments, 4 * gpu.processors // (tiles * across))
    floats = rows * heads * segments * (padded + _STATS.value)
    split = lanes > 1 and 4 * floats <= _MOST_PARTS_BYTES
    parts = queries.new_empty(floats, dtype=torch.float32) if split else None

    out = torch.empty_like(queries)
    stage_bytes = 2 * grid.BLOCK * (padded + values)
    launch(
        _attend,
        (tiles, across, lanes if split else 1),
        *(queries, cache, cache.view(torch.float32), shape.head_map),
        *(layout.starts, layout.positions, layout.tables, out, parts, sequences, table_width),
        *(heads, kv_heads, group, segments, shape.window, float(shape.softcap) or None),
        SIZE=size,
        PADDED=padded,
        VALUES=values,
        QUERIES=height,
        TENSOR_CORES=tensor_cores,
        num_warps=max(4, height // 16),
        maxnreg=255,
        num_stages=3 if tensor_cores and 3 * stage_bytes < gpu.shared_memory else 1,
    )
    if split:
        together = max(1, 1024 // padded)
        launch(
            _merge,
            (ceil_div(rows * heads, together),),
            *(parts, layout.positions, out, rows * heads, heads, segments, shape.window),
            SIZE=size,
            PADDED=padded,
            ROWS=together,
        )
    return out
