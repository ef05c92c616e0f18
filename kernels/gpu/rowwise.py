"""Kernels that treat each row alone: the embedding, norms and digests."""

import torch
import triton.language as tl

from lockstep.kernels import interface
from lockstep.kernels.gpu.formats.decoding import multiplied_out
from lockstep.kernels.gpu.formats.loading import Weights
from lockstep.kernels.gpu.functions import (
    activated,
    bits_of,
    ceil_div,
    inline,
    inverse_rms,
    is_finite,
    kernel,
    launch,
    own_rows,
    power_of_two,
    to_bf16,
)
from lockstep.kernels.gpu.grids import GROUP, on_grid
from lockstep.kernels.grid import FRACTION_BITS
from lockstep.kernels.interface import Gating, Joining, Stream, WideNorms

_TAIL = tl.constexpr(interface.TAIL)
_FRACTION = tl.constexpr(2.0**-FRACTION_BITS)
_ELEMENTS = 4096  # that a program takes, unless one row has more


def _blocks(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    padded = power_of_two(width)
    together = max(1, _ELEMENTS // padded)
    sizes = {"WIDTH": width, "PADDED": padded, "ROWS": together}
    return (ceil_div(rows, together),), sizes | {"num_warps": 8 if padded <= _ELEMENTS else 16}


@kernel("stride ids rows table_rows")
def _embed(
    table: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    residual: tl.tensor,
    flags: tl.tensor,
    checksums: tl.tensor,
    rows: tl.tensor,
    table_rows: tl.tensor,
    scale: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    token = tl.load(ids + row, row < rows, -1).to(tl.int64)
    held = (token >= 0) & (token < table_rows) & (column < WIDTH)
    if FORM is None:
        values = tl.load(table + token * WIDTH + column, held, 0.0).to(tl.float32)
    else:
        values = multiplied_out(table, words, stride, token, column, held, WIDTH, FORM)
    values = tl.where(held, values * scale, 0.0)
    tl.store(residual + row * WIDTH + column, values, (row < rows) & (column < WIDTH))
    tl.store(flags + row, 0, row < rows)
    tl.store(checksums + row, 0, row < rows)


def embed(table: Weights, ids: torch.Tensor, scale: float) -> Stream:
    rows, width = len(ids), table.inputs
    residual = ids.new_empty((rows, width), dtype=torch.float32)
    flags, checksums = ids.new_empty(rows), ids.new_empty(rows)
    grid, sizes = _blocks(rows, width)
    state = residual, flags, checksums
    launch(
        _embed, grid, *table.arguments, ids, *state, rows, len(table), scale, table.form, **sizes
    )
    return Stream(residual, flags, checksums)


@kernel("flags checksums rows")
def _add_norm(
    residual: tl.tensor,
    flags: tl.tensor,
    checksums: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    post_norm: tl.tensor,
    side: tl.tensor,
    outer_norm: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(residual + row * WIDTH + column, inside, 0.0)
    if sums is not None:
        own = sums + row * (WIDTH + _TAIL)
        tl.store(flags + row, 1, tl.load(own + WIDTH, row < rows, 0) != 0)
        delta = tl.load(own + column, inside, 0).to(tl.float32) * _FRACTION
        if bias is not None:
            delta += tl.load(bias + column, column < WIDTH, 0.0)
        if post_norm is not None:
            delta *= inverse_rms(delta, WIDTH, eps)
            delta *= tl.load(post_norm + column, column < WIDTH, 0.0)
        if outer_norm is not None:
            delta += tl.load(side + row * WIDTH + column, inside, 0.0)
            delta *= inverse_rms(delta, WIDTH, eps)
            delta *= tl.load(outer_norm + column, column < WIDTH, 0.0)
        if side is not None and outer_norm is None:
            tl.store(side + row * WIDTH + column, delta, inside)
        else:
            before = bits_of(x)
            x += delta
            bits = tl.sum(tl.where(is_finite(x), before + 2 * bits_of(x), 0), 1, keep_dims=True)
            tl.store(
                checksums + row, tl.load(checksums + row, row < rows, 0) * 31 + bits, row < rows
            )
        if scale is not None:
            x *= tl.load(scale)
        tl.store(residual + row * WIDTH + column, x, inside)
    if weight is not None:
        x = x * inverse_rms(x, WIDTH, eps) * tl.load(weight + column, column < WIDTH, 0.0)
    if PADDED > GROUP:
        x = tl.reshape(x, (ROWS * PADDED // GROUP, GROUP))
    tl.store(out + row * WIDTH + column, tl.reshape(on_grid(x), (ROWS, PADDED)), inside)


def add_norm(
    stream: Stream,
    weight: torch.Tensor | None,
    eps: float,
    sums: torch.Tensor | None,
    bias: torch.Tensor | None,
    post_norm: torch.Tensor | None,
    joining: Joining,
) -> torch.Tensor:
    rows, width = stream.residual.shape
    out: torch.Tensor = stream.residual.new_empty((rows, width), dtype=torch.bfloat16)
    grid, sizes = _blocks(rows, width)
    state = stream.residual, stream.flags, stream.checksums
    added = sums, bias, post_norm, joining.side, joining.outer_norm, joining.scale
    launch(_add_norm, grid, *state, *added, weight, out, rows, eps, **sizes)
    return out


@kernel("count")
def _gated(
    gates: tl.tensor,
    values: tl.tensor,
    added: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    KIND: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    value = tl.load(values + at // width * stride + first + at % width, at < count, 0.0)
    value = value.to(tl.float32)
    if added is not None:
        value += tl.load(added + at, at < count, 0.0) * scale
    gate = activated(tl.load(gates + at, at < count, 0.0), KIND)
    tl.store(out + at, to_bf16(gate * value), at < count)


def gated(
    gates: torch.Tensor,
    values: torch.Tensor,
    first: int,
    activation: Gating,
    added: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    out, count = values.new_empty(gates.shape), gates.numel()
    launch(
        _gated,
        (ceil_div(count, _ELEMENTS),),
        *(gates, values, added, out, count, gates.shape[1], values.shape[1], first, scale),
        KIND=activation,
        ELEMENTS=_ELEMENTS,
        num_warps=8,
    )
    return out


@inline
def _keep_normed(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    real: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)[None, :]
    x = tl.load(source + column, real & (column < WIDTH), 0.0)
    x = x * inverse_rms(x, WIDTH, eps) * tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out + column - begin, x, real & (column >= begin) & (column < begin + count))


@kernel("rows")
def _norm_across_heads(
    qkv: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    first_query: tl.tensor,
    queries: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    eps: tl.tensor,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`WIDTH` is that of all queries, and neither keys nor values are wider."""
    row, column = own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    source, own = qkv + row * (WIDTH + KEYS + values), out + row * (queries + keys + values)
    real = row < rows
    _keep_normed(source, query_weight, own, real, first_query, queries, eps, WIDTH, PADDED)
    source, own = source + WIDTH, own + queries
    _keep_normed(source, key_weight, own, real, first_key, keys, eps, KEYS, PADDED)
    inside = real & (column < values)
    tl.store(own + keys + column, tl.load(source + KEYS + column, inside), inside)


def norm_across_heads(qkv: torch.Tensor, norms: WideNorms, eps: float) -> torch.Tensor:
    rows, all_queries, all_keys = len(qkv), len(norms.query_weight), len(norms.key_weight)
    queries, keys, values = norms.queries, norms.keys, qkv.shape[1] - all_queries - all_keys
    out = qkv.new_empty((rows, len(queries) + len(keys) + values))
    grid, sizes = _blocks(rows, all_queries)
    launch(
        _norm_across_heads,
        grid,
        *(qkv, norms.query_weight, norms.key_weight, out, rows),
        *(queries.start, len(queries), keys.start, len(keys), values, eps),
        KEYS=all_keys,
        **sizes,
    )
    return out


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
    row = own_rows(ROWS)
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
