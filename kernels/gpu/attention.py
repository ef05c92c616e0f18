"""Paged attention: one tile for prefill, decode and any mix of them.

A tile is 64 queries of one sequence that read one head of the cache: query q is token `q // group`
and head `q % group` of those that share it. Each segment of absolute positions has an online
softmax of its own, block by block, and segments are folded in order. A block or a segment that a
query cannot see leaves its state as it was, so the other queries in the tile do not matter.
"""

import torch
import triton.language as tl

from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.functions import (
    INFINITY,
    ceil_div,
    exp,
    inline,
    kernel,
    launch,
    power_of_two,
    row_sums,
    soft_cap,
    to_bf16,
)
from lockstep.kernels.interface import AttentionShape, Layout

BLOCK = tl.constexpr(64)
SEGMENT = tl.constexpr(256)
_QUERIES = tl.constexpr(64)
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
    top = tl.full((ROWS, 1), -INFINITY, tl.float32)
    return tl.zeros((ROWS, COLUMNS), tl.float32), top, tl.zeros((ROWS, 1), tl.float32)


@inline
def _origin(top: tl.tensor) -> tl.tensor:
    """What to subtract from scores. With nothing visible, every share must still be zero."""
    return tl.where(top == -INFINITY, 0.0, top)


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
    old, new = exp(top - _origin(both)), exp(next_top - _origin(both))
    return sums * old + next_sums * new, both, total * old + next_total * new


@inline
def _sequence_of(
    tile: tl.tensor, starts: tl.tensor, sequences: tl.tensor, group: tl.tensor
) -> tl.tensor:
    """Sequence i has the tiles from `starts[i] * group // 64 + i` on, which is always enough."""
    found = -1
    for base in range(0, sequences, _SEARCH):
        nth = base + tl.arange(0, _SEARCH)
        first = tl.load(starts + nth, nth < sequences, 0) * group // _QUERIES + nth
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
    scale: tl.tensor,
    cap: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Given `parts`, programs share a tile's segments out and leave the folding to `_merge`."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # A prompt's last tiles take longest.
    sequence = _sequence_of(tile, starts, sequences, group)
    start = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - start) * group
    first_query = (tile - start * group // _QUERIES - sequence) * _QUERIES
    if first_query >= count:
        return
    kv_head = tl.program_id(1) % kv_heads
    first_head, end_head = _heads_of(kv_head, head_map, heads)
    query = first_query + tl.arange(0, _QUERIES)[:, None]
    head = first_head + query % group
    real = (query < count) & (head < end_head)
    unit = (start + query // group).to(tl.int64) * heads + head

    base = tl.load(positions + start)
    position = base + query // group
    earliest = _first_visible(position, window)
    begin = _first_visible(base + first_query // group, window)
    last = base + (tl.minimum(first_query + _QUERIES, count) - 1) // group

    depth, within = tl.arange(0, PADDED), tl.arange(0, BLOCK)
    column = tl.program_id(1) // kv_heads * VALUES + tl.arange(0, VALUES)[None, :]
    q = tl.load(queries + unit * SIZE + depth[None, :], real & (depth[None, :] < SIZE), 0.0)
    table = tables + sequence.to(tl.int64) * table_width
    all_sums, all_top, all_total = _empty(_QUERIES, VALUES)
    first_segment = begin // SEGMENT + tl.program_id(2)
    for segment in range(first_segment, last // SEGMENT + 1, tl.num_programs(2)):
        sums, top, total = _empty(_QUERIES, VALUES)
        end = tl.minimum((segment + 1) * SEGMENT, last + 1)
        for block in range(tl.maximum(segment * SEGMENT, begin) // BLOCK, tl.cdiv(end, BLOCK)):
            page = (tl.load(table + block).to(tl.int64) * kv_heads + kv_head) * (2 * BLOCK * SIZE)
            at = block * BLOCK + within
            # Slots past the sequence may hold anything.
            keys_at = cache + page + within[None, :] * SIZE + depth[:, None]
            keys = tl.load(keys_at, (at[None, :] <= last) & (depth[:, None] < SIZE), 0.0)
            scores = tl.dot(q, keys) * scale
            if cap is not None:
                scores = soft_cap(scores, cap)
            visible = (at[None, :] >= earliest) & (at[None, :] <= position)
            scores = tl.where(visible, scores, -INFINITY)
            new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            fade = exp(top - _origin(new_top))
            shares = to_bf16(exp(scores - _origin(new_top)))
            top, total = new_top, total * fade + row_sums(shares.to(tl.float32))
            values_at = cache + page + (BLOCK + within[:, None]) * SIZE + column
            values = tl.load(values_at, (at[:, None] <= last) & (column < SIZE), 0.0)
            sums = tl.dot(shares, values, sums * fade)
        if parts is None:
            all_sums, all_top, all_total = _fold(all_sums, all_top, all_total, sums, top, total)
        else:
            part = parts + (unit * segments + segment) * (PADDED + _STATS)
            tl.store(part + column, sums, real)
            tl.store(part + PADDED, top, real)
            tl.store(part + PADDED + 1, total, real)
    if parts is None:
        result = to_bf16(tl.div_rn(all_sums, all_total))
        tl.store(out + unit * SIZE + column, result, real & (column < SIZE))


@kernel("positions units heads segments window")
def _merge(
    parts: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    units: tl.tensor,
    heads: tl.tensor,
    segments: tl.tensor,
    window: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """A unit is one head of one row."""
    unit = (tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS))[:, None]
    column = tl.arange(0, PADDED)[None, :]
    position = tl.load(positions + tl.minimum(unit, units - 1) // heads)
    first, last = _first_visible(position, window) // SEGMENT, position // SEGMENT
    sums, top, total = _empty(UNITS, PADDED)
    for segment in tl.range(tl.min(first), tl.max(last) + 1, num_stages=4):
        seen = (unit < units) & (segment >= first) & (segment <= last)
        part = parts + (unit * segments + segment) * (PADDED + _STATS)
        next_sums = tl.load(part + column, seen, 0.0)
        next_top = tl.where(seen, tl.load(part + PADDED, seen, 0.0), -INFINITY)
        next_total = tl.load(part + PADDED + 1, seen, 0.0)
        sums, top, total = _fold(sums, top, total, next_sums, next_top, next_total)
    inside = (unit < units) & (column < SIZE)
    tl.store(out + unit * SIZE + column, to_bf16(tl.div_rn(sums, total)), inside)


def attention(
    gpu: Gpu,
    queries: torch.Tensor,
    cache: torch.Tensor,
    layout: Layout,
    shape: AttentionShape,
    group: int,
    may_split: bool,
) -> torch.Tensor:
    """`group` is the most query heads that share one of the cache's."""
    rows, heads, kv_heads, size = len(queries), len(shape.head_map), cache.shape[1], shape.head_dim
    sequences, table_width = layout.tables.shape
    padded = max(16, power_of_two(size))
    values = min(padded, _MOST_VALUES)
    tiles, across = rows * group // _QUERIES.value + sequences, kv_heads * padded // values

    # Only shapes decide, so that a graph captured now serves contexts of any length.
    segments = ceil_div(table_width * BLOCK.value, SEGMENT.value)
    lanes = min(segments, 4 * gpu.processors // (tiles * across))
    floats = rows * heads * segments * (padded + _STATS.value)
    split = may_split and lanes > 1 and 4 * floats <= _MOST_PARTS_BYTES
    parts = queries.new_empty(floats, dtype=torch.float32) if split else None

    out = torch.empty_like(queries)
    stage_bytes = 2 * BLOCK.value * (padded + values)
    launch(
        _attend,
        (tiles, across, lanes if split else 1),
        *(queries, cache, shape.head_map, layout.starts, layout.positions, layout.tables),
        *(out, parts, sequences, table_width, heads, kv_heads, group, segments, shape.window),
        *(shape.scale, shape.softcap or None),
        SIZE=size,
        PADDED=padded,
        VALUES=values,
        num_warps=4,
        num_stages=3 if 3 * stage_bytes < gpu.shared_memory else 1,
    )
    if split:
        together = max(1, 1024 // padded)
        launch(
            _merge,
            (ceil_div(rows * heads, together),),
            *(parts, layout.positions, out, rows * heads, heads, segments, shape.window),
            SIZE=size,
            PADDED=padded,
            UNITS=together,
        )
    return out
