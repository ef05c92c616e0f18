"""Gated DeltaNet, token by token in prefill as in decode, in three launches.

The first convolves all rows at once. In the second, a program keeps some columns of one state in
its registers, and takes its sequence's tokens in turn. The third normalises and gates the results.
"""

import numpy as np
import torch
import triton.language as tl

from lockstep.kernels.delta import DeltaWeights, States
from lockstep.kernels.gpu.functions import (
    activated,
    ceil_div,
    exp,
    inline,
    inverse_rms,
    kernel,
    launch,
    own_rows,
    power_of_two,
    sigmoid,
    to_bf16,
    tree,
)
from lockstep.kernels.interface import Layout

_ELEMENTS = 1024  # of the rows that a program takes
_STATE_ELEMENTS = 2048  # that a warp has registers for


@inline
def _softplus(x: tl.tensor) -> tl.tensor:
    y = exp(-tl.abs(x))
    s = tl.div_rn(y, 2.0 + y)
    series = tl.fma(s * s, 1 / 13, 1 / 11)
    for term in tl.static_range(5):
        series = tl.fma(series, s * s, 1 / (9 - 2 * term))
    return tl.where(x > 0, x, 0.0) + (s + s) * series


@inline
def _tree_down(x: tl.tensor) -> tl.tensor:
    """`tree`, from `[2^n, columns]` to `[1, columns]`."""
    for _ in tl.static_range(8):
        if x.shape[0] > 1:
            x = tl.sum(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), 0)
    return x


@inline
def _cell(
    table: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    cell: tl.tensor,
    pages: tl.tensor,
    per_page: tl.tensor,
    page_words: tl.tensor,
    CELL: tl.constexpr,
) -> tl.tensor:
    """Where a row's table puts the cell in the pool, and whether it does."""
    page = tl.load(table + row * pages + cell // per_page, real, -1).to(tl.int64)
    return page * page_words + cell % per_page * CELL, page >= 0


@inline
def _own_channels(
    rows: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """A program takes a part of a key head in some rows: its query, its key or a value head."""
    row, column = own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    head, part = tl.program_id(1), tl.program_id(2)
    inside = (row < rows) & (column < tl.where(part < 2, KEY, VALUE))
    channel = tl.minimum(part, 2) * KEY + tl.maximum(part - 2, 0) * VALUE + column
    return row, column, head, part, channel, inside


@inline
def _tap(
    own: tl.tensor,
    window: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
    remembers: tl.tensor,
    stride: tl.tensor,
    BACK: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The channels `BACK` rows before `own`: from this step's rows, or else from the `window`."""
    recent = tl.load(own - BACK * stride, inside & (position >= BACK), 0.0)
    at = window + (position - BACK + TAPS - 1) * CHANNELS
    return tl.where(
        position >= BACK, recent, tl.load(at, inside & remembers & (position < BACK), 0.0)
    )


@kernel("positions reads writes rows heads first_cell pages per_page")
def _convolve(
    mixed: tl.tensor,
    gates: tl.tensor,
    filters: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    prepared: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    first_cell: tl.tensor,
    pages: tl.tensor,
    per_page: tl.tensor,
    page_words: tl.tensor,
    query_scale: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    VALUES: tl.constexpr,
    TAPS: tl.constexpr,
    CELL: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """It also writes the rows' windows, but for those that go where other programs still read."""
    CHANNELS: tl.constexpr = 2 * KEY + VALUES * VALUE
    INPUTS: tl.constexpr = CHANNELS + VALUES * VALUE
    row, _, head, part, channel, inside = _own_channels(rows, KEY, VALUE, PADDED, ROWS)
    position, cell = tl.load(positions + row, row < rows, 0), first_cell + head
    source, remembers = _cell(reads, row, row < rows, cell, pages, per_page, page_words, CELL)
    target, keeps = _cell(writes, row, row < rows, cell, pages, per_page, page_words, CELL)
    own, window = (
        mixed + (row * heads + head) * INPUTS + channel,
        pool + VALUES * KEY * VALUE + channel,
    )
    for tap in tl.static_range(TAPS):
        x = _tap(
            *(own, window + source, position, inside, remembers, heads * INPUTS),
            *(TAPS - 1 - tap, CHANNELS, TAPS),
        )
        weight = tl.load(
            filters + (head * TAPS + tap) * CHANNELS + channel, channel < CHANNELS, 0.0
        )
        if tap == 0:
            total = x * weight
        else:
            total = tl.fma(x, weight, total)
            tl.store(window + target + (tap - 1) * CHANNELS, x, inside & keeps & (target != source))
    total = tl.where(inside, activated(total, "silu"), 0.0)
    if part < 2:
        total *= tl.div_rn(1.0, tl.sqrt_rn(tree(total * total) + 1e-6))
        total *= tl.where(part == 0, query_scale, 1.0)
    else:
        at, nth = (row * heads + head) * 2 * VALUES + part - 2, head * VALUES + part - 2
        step = _softplus(tl.load(gates + at + VALUES, row < rows, 0.0) + tl.load(biases + nth))
        tl.store(factors + at, sigmoid(tl.load(gates + at, row < rows, 0.0)), row < rows)
        tl.store(factors + at + VALUES, exp(-tl.load(rates + nth) * step), row < rows)
    tl.store(prepared + (row * heads + head) * CHANNELS + channel, total, inside)


@kernel("starts reads writes heads first_cell pages per_page")
def _recur(
    prepared: tl.tensor,
    factors: tl.tensor,
    pool: tl.tensor,
    starts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    heads: tl.tensor,
    first_cell: tl.tensor,
    pages: tl.tensor,
    per_page: tl.tensor,
    page_words: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    VALUES: tl.constexpr,
    CELL: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The results take the values' places in `prepared`."""
    head, nth = tl.program_id(1) // VALUES, tl.program_id(1) % VALUES
    begin, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    depth = tl.arange(0, DEPTH)[:, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, cell = (depth < KEY) & (column < VALUE), first_cell + head
    place = pool + (nth * KEY + depth) * VALUE + column
    source, remembers = _cell(reads, begin, begin < end, cell, pages, per_page, page_words, CELL)
    state = tl.load(place + source, inside & remembers, 0.0)
    for row in range(begin, end):
        at = row * heads.to(tl.int64) + head
        own = prepared + at * (2 * KEY + VALUES * VALUE)
        query, key = (
            tl.load(own + depth, depth < KEY, 0.0),
            tl.load(own + KEY + depth, depth < KEY, 0.0),
        )
        own += 2 * KEY + nth * VALUE
        beta = tl.load(factors + at * 2 * VALUES + nth)
        decay = tl.load(factors + at * 2 * VALUES + VALUES + nth)
        change = (
            tl.load(own + column, column < VALUE, 0.0) - _tree_down(state * key) * decay
        ) * beta
        state = tl.fma(key, change, state * decay)
        tl.store(own + column, _tree_down(state * query), column < VALUE)
        target, keeps = _cell(writes, row, row < end, cell, pages, per_page, page_words, CELL)
        if keeps:
            tl.store(place + target, state, inside)


@kernel("positions reads writes rows heads first_cell pages per_page")
def _gate_results(
    mixed: tl.tensor,
    prepared: tl.tensor,
    norm: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    first_cell: tl.tensor,
    pages: tl.tensor,
    per_page: tl.tensor,
    page_words: tl.tensor,
    eps: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    VALUES: tl.constexpr,
    TAPS: tl.constexpr,
    CELL: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """It also writes the windows that `_convolve` left."""
    CHANNELS: tl.constexpr = 2 * KEY + VALUES * VALUE
    INPUTS: tl.constexpr = CHANNELS + VALUES * VALUE
    row, column, head, part, channel, inside = _own_channels(rows, KEY, VALUE, PADDED, ROWS)
    position, cell = tl.load(positions + row, row < rows, 0), first_cell + head
    source, _ = _cell(reads, row, row < rows, cell, pages, per_page, page_words, CELL)
    target, keeps = _cell(writes, row, row < rows, cell, pages, per_page, page_words, CELL)
    own, moves = (
        mixed + (row * heads + head) * INPUTS + channel,
        inside & keeps & (target == source),
    )
    window = pool + VALUES * KEY * VALUE + channel + target
    for tap in tl.static_range(1, TAPS):  # Each reads only later taps than it writes.
        x = _tap(
            own, window, position, moves, keeps, heads * INPUTS, TAPS - 1 - tap, CHANNELS, TAPS
        )
        tl.debug_barrier()
        tl.store(window + (tap - 1) * CHANNELS, x, moves)
    if part >= 2:
        result = tl.load(prepared + (row * heads + head) * CHANNELS + channel, inside, 0.0)
        result = (
            result * inverse_rms(result, VALUE, eps) * tl.load(norm + column, column < VALUE, 0.0)
        )
        result *= activated(tl.load(own + VALUES * VALUE, inside, 0.0), "silu")
        at = ((row * heads + head) * VALUES + part - 2) * VALUE + column
        tl.store(out + at, to_bf16(result), inside)


def delta_rule(
    mixed: torch.Tensor, gates: torch.Tensor, weights: DeltaWeights, states: States, layout: Layout
) -> torch.Tensor:
    head, rows, heads, pool = weights.head, len(mixed), len(weights.filters), states.pool
    prepared, factors = mixed.new_empty((rows, heads, head.channels)), torch.empty_like(gates)
    out = mixed.new_empty((rows, heads * head.values * head.value_size), dtype=torch.bfloat16)
    tables = layout.tables, layout.slots
    cells = heads, states.first, layout.tables.shape[1], states.per_page, pool.stride(0)
    sizes = {"KEY": head.key_size, "VALUE": head.value_size, "VALUES": head.values}
    sizes["CELL"] = head.state_words
    padded = power_of_two(max(head.key_size, head.value_size))
    by_rows = sizes | {"TAPS": head.taps, "PADDED": padded, "ROWS": _ELEMENTS // padded}
    grid = ceil_div(rows, _ELEMENTS // padded), heads, 2 + head.values
    launch(
        _convolve,
        grid,
        *(mixed, gates, weights.filters, weights.rates, weights.biases, pool, layout.positions),
        *(*tables, prepared, factors, rows, *cells, float(1 / np.sqrt(np.float32(head.key_size)))),
        **by_rows,
    )
    depth = power_of_two(head.key_size)
    columns = min(power_of_two(head.value_size), _STATE_ELEMENTS // depth)
    launch(
        _recur,
        (len(layout.starts) - 1, heads * head.values, ceil_div(head.value_size, columns)),
        *(prepared, factors, pool, layout.starts, *tables, *cells),
        **sizes,
        DEPTH=depth,
        COLUMNS=columns,
        num_warps=1,
        maxnreg=255,
    )
    launch(
        _gate_results,
        grid,
        *(mixed, prepared, weights.norm, pool, layout.positions, *tables, out, rows, *cells),
        float(weights.eps),
        **by_rows,
    )
    return out
