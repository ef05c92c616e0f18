"""Cases for the kernels that only Qwen 3.5 and Gemma 4 use. Each gives the bits of some rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.checks.inputs import bf16_values, blank_stream, made_up, one_sequence
from lockstep.kernels.delta import DeltaHead, DeltaWeights, States
from lockstep.kernels.experts import Router
from lockstep.kernels.grid import DOUBLE_HEAD
from lockstep.kernels.interface import TAIL, AttentionShape, Backend, Joining, Layout

Values = NDArray[Any]
Case: TypeAlias = Callable[[Backend], Values]

_ROWS = 7
_HEAD = DeltaHead(24, 20, 2, 4)


def _words(backend: Backend, *results: Any) -> Values:
    return np.hstack([backend.download(each).copy().view(np.uint16) for each in results])


def delta_rule(
    backend: Backend, head: DeltaHead = _HEAD, heads: int = 2, first_rows: int = 5
) -> Values:
    """One sequence in steps: from nothing, from a snapshot, in place, and keeping nothing."""
    up, values = backend.upload, heads * head.values
    rates, biases = made_up("rates", values) * 2 + 1, made_up("biases", values) * 8
    filters, norm = (
        made_up("filters", heads, head.taps, head.channels),
        made_up("norm", head.value_size),
    )
    weights = DeltaWeights(head, up(filters), up(rates), up(biases), up(norm + 1), 1e-6)
    states, results = States(backend.pool(3, heads * head.state_words), 0, heads), list[Values]()
    first = first_rows, -1, {2: 0, first_rows - 1: 1}
    for rows, source, writes in (first, (2, 0, {1: 2}), (1, 2, {0: 2}), (1, 2, {})):
        slots = np.array([[writes.get(row, -1)] for row in range(rows)], np.int32)
        arrays = [0, rows], range(rows), slots, np.full((rows, 1), source)
        layout = Layout(*(up(np.array(each, np.int32)) for each in arrays))
        mixed = made_up(f"mixed {len(results)}", rows, heads * head.inputs) * 4
        gates = made_up(f"gates {len(results)}", rows, 2 * values) * 8
        out = backend.delta_rule(up(mixed), up(gates), weights, states, layout)
        results.append(_words(backend, out))
    return np.vstack(results)


def gates(backend: Backend) -> Values:
    up = backend.upload
    own, added = up(made_up("gates", _ROWS, 40) * 12), up(made_up("added", _ROWS, 40))
    values = up(bf16_values("values", _ROWS, 72))
    plain = _words(backend, backend.gated(own, values, 0, "sigmoid"))
    return np.hstack(
        [plain, _words(backend, backend.gated(own, values, 32, "gelu_tanh", added, 3))]
    )


def joinings(backend: Backend) -> Values:
    """Two blocks side by side, a scaled residual, rows without a norm, and a router's factors."""
    up, width = backend.upload, 144
    table = backend.matrix([made_up("table", _ROWS, width)])
    stream = backend.embed(table, up(np.arange(_ROWS, dtype=np.int32)), 1.0)
    side, norm = up(np.zeros((_ROWS, width), np.float32)), up(made_up("norm", width) + 1)
    scale, results = up(np.array([0.3], np.float32)), []
    for nth, joining in enumerate(
        [Joining(side), Joining(side, norm, scale), Joining(scale=scale)]
    ):
        sums = np.pad(made_up(f"sums {nth}", _ROWS, width) * 2**21, ((0, 0), (0, TAIL)))
        added = up(sums.astype(np.int64)), None, norm, joining
        out = backend.add_norm(stream, None if nth else norm, 1e-6, *added)
        results.append(_words(backend, out, stream.residual))
    layout = one_sequence(backend, range(_ROWS), np.zeros(1, np.int32))
    logits, factors = up(made_up("logits", _ROWS, 12) * 5), up(made_up("factors", 12) + 1)
    routes = backend.route(logits, Router(12, 3), None, stream, layout, factors)
    return np.hstack([*results, _words(backend, routes.weights)])


def double_heads(backend: Backend) -> Values:
    """With normalised values, and then by a layer that only reads the cache."""
    up, size = backend.upload, DOUBLE_HEAD
    cache, stream = backend.cache(1, 1, size), blank_stream(backend, _ROWS)
    layout = one_sequence(backend, range(_ROWS), np.zeros(1, np.int32))
    angles, norm = up(made_up("angles", _ROWS, size) * 2), up(made_up("norm", size) + 0.6)
    shape = AttentionShape(up(np.zeros(2, np.int32)), size, 1.0, 0.0, 0, shares_pages=True)
    results = []
    for cached in (True, False):
        gains = up(np.ones((2 + cached, size // 2), np.float32) / 2)
        own = replace(shape, gains=gains, value_norm=cached, reads_only=not cached)
        qkv = up(made_up(f"qkv {cached}", _ROWS, (2 + 2 * cached) * size))
        norms = norm, norm if cached else None
        queries = backend.rotate_and_cache(qkv, angles, cache, layout, stream, own, *norms, 1e-6)
        results.append(_words(backend, backend.attention(queries, cache, layout, own)))
    return np.hstack(results)


CASES: dict[str, Case] = {
    "delta rule": delta_rule,
    "gates": gates,
    "joinings": joinings,
    "double heads": double_heads,
}
