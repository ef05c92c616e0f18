"""Kernels that treat each row alone: the embedding, norms, rotary with the cache write, digests."""

import torch
import triton.language as tl

from lockstep.kernels import interface
from lockstep.kernels.gpu.attention import BLOCK
from lockstep.kernels.gpu.functions import (
    ceil_div,
    inline,
    inverse_rms,
    is_finite,
    kernel,
    launch,
    power_of_two,
    to_bf16,
)
from lockstep.kernels.interface import AttentionShape, Layout, Stream

_TAIL = tl.constexpr(interface.TAIL)
_ELEMENTS = 4096  # that a program takes, unless one row has more


def _blocks(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    padded = power_of_two(width)
    together = max(1, _ELEMENTS // padded)
    sizes = {"WIDTH": width, "PADDED": padded, "ROWS": together}
    return (ceil_div(rows, together),), sizes | {"num_warps": 8 if padded <= _ELEMENTS else 16}


@inline
def _own_rows(ROWS: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@kernel("ids rows table_rows")
def _embed(
    table: tl.tensor,
    ids: tl.tensor,
    residual: tl.tensor,
    flags: tl.tensor,
    checksums: tl.tensor,
    rows: tl.tensor,
    table_rows: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = _own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    token = tl.load(ids + row, row < rows, -1).to(tl.int64)
    held = (token >= 0) & (token < table_rows) & (column < WIDTH)
    values = tl.load(table + token * WIDTH + column, held, 0.0).to(tl.float32)
    values = tl.where(held, values * scale, 0.0)
    tl.store(residual + row * WIDTH + column, values, (row < rows) & (column < WIDTH))
    tl.store(flags + row, 0, row < rows)
    tl.store(checksums + row, 0, row < rows)


def embed(table: torch.Tensor, ids: torch.Tensor, scale: float) -> Stream:
    rows, width = len(ids), table.shape[1]
    residual = ids.new_empty((rows, width), dtype=torch.float32)
    flags, checksums = ids.new_empty(rows), ids.new_empty(rows)
    grid, sizes = _blocks(rows, width)
    launch(_embed, grid, table, ids, residual, flags, checksums, rows, len(table), scale, **sizes)
    return Stream(residual, flags, checksums)


@kernel("flags checksums rows")
def _add_norm(
    residual: tl.tensor,
    flags: tl.tensor,
    checksums: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    post_norm: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = _own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(residual + row * WIDTH + column, inside, 0.0)
    if sums is not None:
        own = sums + row * (WIDTH + _TAIL)
        tl.store(flags + row, 1, tl.load(own + WIDTH, row < rows, 0) != 0)
        delta = tl.load(own + column, inside, 0).to(tl.float32) * 2.0**-24
        if bias is not None:
            delta += tl.load(bias + column, column < WIDTH, 0.0)
        if post_norm is not None:
            delta *= inverse_rms(delta * delta, WIDTH, eps)
            delta *= tl.load(post_norm + column, column < WIDTH, 0.0)
        before = x.to(tl.int32, bitcast=True)
        x += delta
        tl.store(residual + row * WIDTH + column, x, inside)
        bits = tl.where(is_finite(x), before + 2 * x.to(tl.int32, bitcast=True), 0)
        checksum = tl.load(checksums + row, row < rows, 0) * 31 + tl.sum(bits, 1, keep_dims=True)
        tl.store(checksums + row, checksum, row < rows)
    x = x * inverse_rms(x * x, WIDTH, eps) * tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, to_bf16(x), inside)


def add_norm(
    stream: Stream,
    weight: torch.Tensor,
    eps: float,
    sums: torch.Tensor | None,
    bias: torch.Tensor | None,
    post_norm: torch.Tensor | None,
) -> torch.Tensor:
    rows, width = stream.residual.shape
    out = weight.new_empty((rows, width), dtype=torch.bfloat16)
    grid, sizes = _blocks(rows, width)
    state = stream.residual, stream.flags, stream.checksums
    launch(_add_norm, grid, *state, sums, bias, post_norm, weight, out, rows, eps, **sizes)
    return out


@inline
def _head_norm(
    a: tl.tensor,
    b: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tensor:
    pair = tl.arange(0, a.shape[1])[None, :]
    scale = inverse_rms(a * a + b * b, 2 * HALF, eps)
    a = tl.where(chosen, a * scale * tl.load(weight + pair, pair < HALF, 0.0), a)
    b = tl.where(chosen, b * scale * tl.load(weight + HALF + pair, pair < HALF, 0.0), b)
    return a, b


@inline
def _cache_half(to: tl.tensor, x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """What is not finite is stored as zero, which a zero probability can mask, and is counted."""
    rounded = to_bf16(x)
    finite = is_finite(rounded.to(tl.float32))
    tl.store(to, to_bf16(tl.where(finite, x, 0.0)), inside)
    return tl.sum((inside & ~finite).to(tl.int32), 1, keep_dims=True)


@kernel("slots flags rows heads kv_heads")
def _rotate_and_cache(
    qkv: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cache: tl.tensor,
    flags: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes `ROWS` heads, of whatever kind and row. Element i turns with i + `WIDTH`."""
    unit, pair = _own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    row, head = unit // (heads + 2 * kv_heads), unit % (heads + 2 * kv_heads)
    is_query, is_value = head < heads, head >= heads + kv_heads
    inside = (row < rows) & (pair < WIDTH)
    a = tl.load(qkv + unit * 2 * WIDTH + pair, inside, 0.0)
    b = tl.load(qkv + unit * 2 * WIDTH + WIDTH + pair, inside, 0.0)
    if query_norm is not None:
        a, b = _head_norm(a, b, is_query, query_norm, eps, WIDTH)
    if key_norm is not None:
        a, b = _head_norm(a, b, ~is_query & ~is_value, key_norm, eps, WIDTH)
    cos = tl.load(angles + row * 2 * WIDTH + pair, inside, 0.0)
    sin = tl.load(angles + row * 2 * WIDTH + WIDTH + pair, inside, 0.0)
    a, b = tl.where(is_value, a, a * cos - b * sin), tl.where(is_value, b, b * cos + a * sin)

    to = queries + (row * heads + head) * 2 * WIDTH + pair
    tl.store(to, to_bf16(a), inside & is_query)
    tl.store(to + WIDTH, to_bf16(b), inside & is_query)

    slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
    page = (slot // BLOCK * kv_heads + (head - heads) % kv_heads) * 2 + is_value.to(tl.int64)
    to = cache + (page * BLOCK + slot % BLOCK) * 2 * WIDTH + pair
    cached = inside & ~is_query & (slot >= 0)
    tl.store(flags + row, 1, _cache_half(to, a, cached) + _cache_half(to + WIDTH, b, cached) > 0)


def rotate_and_cache(
    qkv: torch.Tensor,
    angles: torch.Tensor,
    cache: torch.Tensor,
    layout: Layout,
    flags: torch.Tensor,
    shape: AttentionShape,
    norms: tuple[torch.Tensor | None, torch.Tensor | None],
    eps: float,
) -> torch.Tensor:
    rows, heads, kv_heads = len(qkv), len(shape.head_map), cache.shape[1]
    queries = cache.new_empty((rows, heads * shape.head_dim))
    padded = power_of_two(shape.head_dim // 2)
    together = max(1, _ELEMENTS // 2 // padded)
    launch(
        _rotate_and_cache,
        (ceil_div(rows * (heads + 2 * kv_heads), together),),
        *(qkv, angles, layout.slots, *norms, cache, flags, queries, rows, heads, kv_heads, eps),
        WIDTH=shape.head_dim // 2,
        PADDED=padded,
        ROWS=together,
        num_warps=8,
    )
    return queries


@kernel("rows")
def _digests(
    words: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Sums a one-to-one mix of each word and its place, so no single change can go unseen."""
    row = _own_rows(ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    word = tl.load(words + row * width + column, inside, 0).to(tl.uint32, bitcast=True)
    z = word.to(tl.uint64) | (column + 1).to(tl.uint64) << 32
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9  # SplitMix64's constants
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    z = tl.where(inside, (z ^ z >> 31).to(tl.int64, bitcast=True), 0)
    tl.atomic_add(out + row, tl.sum(z, 1, keep_dims=True), row < rows, sem="relaxed")


def digests(values: torch.Tensor) -> torch.Tensor:
    words = values.view(torch.int32)
    rows, width = words.shape
    out = words.new_zeros(rows, dtype=torch.int64)
    columns = min(power_of_two(width), _ELEMENTS)
    together = _ELEMENTS // columns
    grid = ceil_div(rows, together), ceil_div(width, columns)
    launch(_digests, grid, words, out, rows, width, COLUMNS=columns, ROWS=together, num_warps=8)
    return out
