"""A backend that gives each kernel's inputs to the reference backend too, and compares the bits.

Load a model and run it through this, and the binaries that are checked are the ones that serve.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.checks.findings import Finding, one_nan, same_bits
from lockstep.kernels.checks.inputs import blank_stream
from lockstep.kernels.delta import DeltaWeights, States
from lockstep.kernels.experts import ExpertWeights, Router, Routes
from lockstep.kernels.grid import BLOCK
from lockstep.kernels.interface import (
    TAIL,
    Activation,
    Array,
    AttentionShape,
    Backend,
    Experts,
    Gating,
    Joining,
    Layout,
    Linear,
    Matrix,
    Stream,
    WideNorms,
)
from lockstep.kernels.quantised import Quantised
from lockstep.kernels.reference.backend import ReferenceBackend
from lockstep.kernels.reference.matrices import ReferenceExpert, ReferenceMatrix

Values = NDArray[Any]

_REFERENCE = ReferenceBackend()
_PIECE = 2048  # outputs that the reference takes at a time
_SAMPLED = 97  # outputs of a matrix, in a brief audit


def _rows_of(parts: Sequence[Linear], rows: Values) -> list[Linear]:
    """Of the parts laid end to end, for rising `rows`. Those outside the parts are left out."""
    taken, first = list[Linear](), 0
    for part in parts:
        own = rows[(rows >= first) & (rows < first + len(part))] - first
        first += len(part)
        if not len(own):
            continue
        if isinstance(part, Quantised):
            runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
            taken += [part[run[0] : run[-1] + 1] for run in runs]
        else:
            taken.append(part[own])
    return taken or [np.zeros((1, parts[0].shape[1]), np.float32)]


def _format(part: Linear) -> object:
    return part.format if isinstance(part, Quantised) else None


@dataclass
class _Source:
    """What a matrix on the device was made from."""

    matrix: Matrix  # held, so that no other object gets its id
    outputs: Values  # those that are compared
    make: Callable[[Values], ReferenceMatrix]  # of some outputs
    pieces: list[ReferenceMatrix] = field(default_factory=list)

    def through(self, kernel: Callable[[ReferenceMatrix], Values]) -> list[Values]:
        cuts = range(_PIECE, len(self.outputs), _PIECE)
        with np.errstate(all="ignore"):
            self.pieces = self.pieces or list(map(self.make, np.split(self.outputs, cuts)))
        return list(map(kernel, self.pieces))


@dataclass
class _ExpertsSource:
    """What experts on the device were made from. The reference loads each when a row chooses it."""

    experts: Experts  # held, so that no other object gets its id
    weights: ExpertWeights
    loaded: dict[int, list[ReferenceExpert]] = field(default_factory=dict)

    def chosen(self, ids: Values) -> list[int]:
        first, count = self.weights.first, len(self.weights.gate)
        return [id for id in np.unique(ids).tolist() if first <= id < first + count]

    def expert(self, id: int) -> list[ReferenceExpert]:
        if id not in self.loaded:
            at, names = id - self.weights.first, ("gate", "up", "down", "gate_up_bias", "down_bias")
            given = {name: getattr(self.weights, name) for name in names}
            own = {name: part[at : at + 1] for name, part in given.items() if part is not None}
            self.loaded[id] = _REFERENCE.experts(replace(self.weights, first=id, **own))
        return self.loaded[id]


class Audited:
    """Each kernel is judged on the inputs that it really had, so a fault names its kernel."""

    def __init__(self, backend: Backend, brief: bool = False) -> None:
        """A brief audit takes only the first layer of each kind, and a sample of its outputs
        and of its experts."""
        self._backend, self._brief = backend, brief
        self._kinds: set[object] = set()
        self._sources: dict[int, _Source] = {}
        self._experts: dict[int, _ExpertsSource] = {}
        self._caches: dict[int, tuple[Array, Values]] = {}
        self._found: dict[str, list[Finding]] = defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def findings(self) -> list[Finding]:
        """One for each kernel that has run. The audit then starts afresh."""
        found, self._found = self._found, defaultdict(list)
        if self._brief:
            self._kinds, self._caches = set(), {}
        return [
            next((call for call in calls if not call.passed), None)
            or Finding(name, True, f"the reference's bits in {len(calls)} calls")
            for name, calls in found.items()
        ]

    def _wanted(self, *kind: object) -> bool:
        new = kind not in self._kinds
        self._kinds.add(kind)
        return new or not self._brief

    def _host(self, values: Array | None) -> Any:
        return None if values is None else self._backend.download(values).copy()

    def _stream(self, stream: Stream) -> Stream:
        residual, flags, sums = map(self._host, (stream.residual, stream.flags, stream.checksums))
        return Stream(residual, (flags != 0).astype(np.int32), sums.view(np.uint32))

    def _layout(self, layout: Layout) -> Layout:
        arrays = layout.starts, layout.positions, layout.slots, layout.tables
        return Layout(*map(self._host, arrays))

    def _shape(self, shape: AttentionShape) -> AttentionShape:
        head_map, gains, sinks = map(self._host, (shape.head_map, shape.gains, shape.sinks))
        return replace(shape, head_map=head_map, gains=gains, sinks=sinks)

    def _flags(self, stream: Stream) -> Stream:
        return Stream(None, (self._host(stream.flags) != 0).astype(np.int32), None)

    def _judge(self, name: str, *pairs: tuple[Values, Values]) -> None:
        plain = [(one_nan(got), one_nan(wanted)) for got, wanted in pairs]
        self._found[name].append(same_bits(name, *plain))

    def _judge_streams(self, name: str, got: Stream, wanted: Stream) -> None:
        own = self._stream(got)
        self._judge(name, *((getattr(own, f), getattr(wanted, f)) for f in Stream.__slots__))

    def _note(
        self, matrix: Matrix, outputs: int, make: Callable[[Values], ReferenceMatrix], *kind: object
    ) -> Matrix:
        if self._wanted(outputs, *kind):
            count = min(outputs, _SAMPLED) if self._brief else outputs
            chosen = np.linspace(0, outputs - 1, count).round().astype(int)
            self._sources[id(matrix)] = _Source(matrix, chosen, make)
        return matrix

    def matrix(
        self, parts: Sequence[Linear], bias: NDArray[np.float32] | None = None, outputs: int = 0
    ) -> Matrix:
        count = max(outputs, sum(map(len, parts)))

        def make(rows: Values) -> ReferenceMatrix:
            own = None if bias is None else np.pad(bias, (0, count - len(bias)))[rows]
            return _REFERENCE.matrix(_rows_of(parts, rows), own, len(rows))

        # The embedding and the LM head, which are padded, have one shape and different kernels.
        table = len(self._sources) if outputs else None
        matrix = self._backend.matrix(parts, bias, outputs)
        return self._note(matrix, count, make, "plain", table, _format(parts[0]))

    def gated_matrix(
        self, gate: Linear, up: Linear, bias: NDArray[np.float32] | None = None
    ) -> Matrix:
        def make(rows: Values) -> ReferenceMatrix:
            own = None if bias is None else bias.reshape(2, -1)[:, rows].ravel()
            return _REFERENCE.matrix(_rows_of([gate], rows) + _rows_of([up], rows), own)

        matrix = self._backend.gated_matrix(gate, up, bias)
        return self._note(matrix, len(gate), make, "gated", _format(gate))

    def projection(self, weights: Linear, borders: Sequence[int]) -> Matrix:
        def make(rows: Values) -> ReferenceMatrix:
            return ReferenceMatrix.of(_rows_of([weights], rows), borders)

        matrix = self._backend.projection(weights, borders)
        return self._note(matrix, len(weights), make, _format(weights), *borders)

    def experts(self, weights: ExpertWeights) -> Experts:
        experts = self._backend.experts(weights)
        formats = map(_format, (weights.gate[0], weights.down[0]))
        if self._wanted("experts", weights.first, *formats, *weights.borders):
            self._experts[id(experts)] = _ExpertsSource(experts, weights)
        return experts

    def embed(self, table: Matrix, rows: Array, scale: float) -> Stream:
        stream = self._backend.embed(table, rows, scale)
        if source := self._sources.get(id(table)):
            ids = self._host(rows)
            own = np.union1d(ids[ids >= 0], [0])
            places = np.where(ids >= 0, np.searchsorted(own, ids), -1)
            wanted = _REFERENCE.embed(source.make(own), places, scale)
            self._judge_streams("embedding", stream, wanted)
        return stream

    def _columns(self, name: str, kernel: str, x: Array, matrix: Matrix, *how: object) -> Array:
        out = getattr(self._backend, kernel)(x, matrix, *how)
        if source := self._sources.get(id(matrix)):
            rows = self._host(x)
            wanted = source.through(lambda piece: getattr(_REFERENCE, kernel)(rows, piece, *how))
            self._judge(name, (self._host(out)[:, source.outputs], np.hstack(wanted)))
        return out

    def matmul(self, x: Array, matrix: Matrix, softcap: float = 0.0, beside: bool = False) -> Array:
        return self._columns("matmul", "matmul", x, matrix, softcap, beside)

    def gated_matmul(self, x: Array, matrix: Matrix, activation: Activation) -> Array:
        return self._columns("gated matmul", "gated_matmul", x, matrix, activation)

    def exact_matmul(self, x: Array, matrix: Matrix, stream: Stream) -> Array:
        sums = self._backend.exact_matmul(x, matrix, stream)
        if source := self._sources.get(id(matrix)):
            rows, got = self._host(x), self._host(sums)
            own = Stream(None, self._host(stream.flags), None)
            pieces = source.through(lambda piece: _REFERENCE.exact_matmul(rows, piece, own))
            flagged, wanted = got[:, -TAIL] != 0, np.any([p[:, -TAIL] for p in pieces], 0)
            self._judge(
                "exact matmul",
                (got[:, source.outputs], np.hstack([piece[:, :-TAIL] for piece in pieces])),
                # An output that is not in the sample may flag a row too.
                (flagged & wanted if self._brief else flagged, wanted),
            )
        return sums

    def route(
        self,
        logits: Array,
        router: Router,
        correction: Array | None,
        stream: Stream,
        layout: Layout,
        factors: Array | None = None,
    ) -> Routes:
        if not self._wanted("routing"):
            return self._backend.route(logits, router, correction, stream, layout, factors)
        own = self._flags(stream)
        wanted = _REFERENCE.route(
            self._host(logits), router, self._host(correction), own, layout, self._host(factors)
        )
        routes = self._backend.route(logits, router, correction, stream, layout, factors)
        self._judge(
            "routing",
            (self._host(routes.experts), wanted.experts),
            (self._host(routes.weights), wanted.weights),
            (self._flags(stream).flags, own.flags),
        )
        return routes

    def expert_sums(
        self, x: Array, held: Sequence[Experts], routes: Routes, stream: Stream
    ) -> Array:
        sources = [self._experts[id(experts)] for experts in held if id(experts) in self._experts]
        if not held or len(sources) < len(held):
            return self._backend.expert_sums(x, held, routes, stream)
        ids, kept = self._host(routes.experts), slice(-1 if self._brief else 0, None)
        own = [source.expert(id) for source in sources for id in source.chosen(ids)[kept]]
        given = Routes(ids, self._host(routes.weights))
        wanted = _REFERENCE.expert_sums(self._host(x), own, given, self._flags(stream))
        if self._brief:  # The same launches, with only those experts chosen.
            few = np.where(np.isin(ids, [expert.id for [expert] in own]), ids, np.int32(-1))
            thinned = replace(routes, experts=self._backend.upload(few))
            got = self._host(self._backend.expert_sums(x, held, thinned, stream))
        sums = self._backend.expert_sums(x, held, routes, stream)
        self._judge("experts", (got if self._brief else self._host(sums), wanted))
        return sums

    def norm_across_heads(self, qkv: Array, norms: WideNorms, eps: float) -> Array:
        out = self._backend.norm_across_heads(qkv, norms, eps)
        if self._wanted("norms across heads"):
            queries, keys = self._host(norms.query_weight), self._host(norms.key_weight)
            own = replace(norms, query_weight=queries, key_weight=keys)
            wanted = _REFERENCE.norm_across_heads(self._host(qkv), own, eps)
            self._judge("norms across heads", (self._host(out), wanted))
        return out

    def add_norm(
        self,
        stream: Stream,
        weight: Array | None,
        eps: float,
        sums: Array | None = None,
        bias: Array | None = None,
        post_norm: Array | None = None,
        joining: Joining | None = None,
    ) -> Array:
        joining, added = joining or Joining(), (sums, bias, post_norm)
        joined = joining.side, joining.outer_norm, joining.scale
        if not self._wanted(
            "norm", stream.residual.shape[1], *(a is None for a in (weight, *added, *joined))
        ):
            return self._backend.add_norm(stream, weight, eps, *added, joining)
        own, copy = self._stream(stream), Joining(*map(self._host, joined))
        on_host = self._host(sums), self._host(bias), self._host(post_norm)
        wanted = _REFERENCE.add_norm(own, self._host(weight), eps, *on_host, copy)
        out = self._backend.add_norm(stream, weight, eps, *added, joining)
        if copy.side is not None:
            self._judge("residual", (self._host(joining.side), copy.side))
        self._judge_streams("residual", stream, own)
        self._judge("norm", (self._host(out), wanted))
        return out

    def _cache(self, cache: Array, layout: Layout, kv_heads: int, size: int) -> Values:
        """The reference's copy of a layer's cache, grown to hold the layout's blocks."""
        copy = _REFERENCE.cache(int(layout.slots.max()) // BLOCK + 1, kv_heads, size)
        _, old = self._caches.get(id(cache), (cache, copy[:0]))
        if len(old) >= len(copy):
            return old
        copy[: len(old)], self._caches[id(cache)] = old, (cache, copy)
        return np.asarray(copy)

    def rotate_and_cache(
        self,
        qkv: Array,
        angles: Array,
        cache: Array,
        layout: Layout,
        stream: Stream,
        shape: AttentionShape,
        query_norm: Array | None,
        key_norm: Array | None,
        eps: float,
    ) -> Array:
        """What it wrote to the cache is judged when attention reads it."""
        arguments = qkv, angles, cache, layout, stream, shape, query_norm, key_norm, eps
        kind = shape.window, shape.head_dim
        if shape.reads_only and id(cache) not in self._caches:
            return self._backend.rotate_and_cache(*arguments)
        if id(cache) not in self._caches and not self._wanted("attention", *kind):
            return self._backend.rotate_and_cache(*arguments)
        own, places = blank_stream(_REFERENCE, len(qkv)), self._layout(layout)
        own.flags |= self._host(stream.flags) != 0
        kv_heads = (qkv.shape[1] // shape.head_dim - len(shape.head_map)) // 2
        copy = self._cache(cache, places, kv_heads, shape.head_dim) if kv_heads else None
        wanted = _REFERENCE.rotate_and_cache(
            *(self._host(qkv), self._host(angles), copy, places, own, self._shape(shape)),
            *(self._host(query_norm), self._host(key_norm), eps),
        )
        out = self._backend.rotate_and_cache(*arguments)
        flags = self._host(stream.flags) != 0
        self._judge("rotary", (self._host(out), wanted), (flags, own.flags != 0))
        return out

    def attention(
        self, queries: Array, cache: Array, layout: Layout, shape: AttentionShape
    ) -> Array:
        out = self._backend.attention(queries, cache, layout, shape)
        if id(cache) in self._caches:
            _, copy = self._caches[id(cache)]
            given = self._host(queries), copy, self._layout(layout), self._shape(shape)
            self._judge("attention", (self._host(out), _REFERENCE.attention(*given)))
        return out

    def delta_rule(
        self, mixed: Array, gates: Array, weights: DeltaWeights, states: States, layout: Layout
    ) -> Array:
        """What it wrote to a state is judged when that is read."""
        if id(states) not in self._caches and not self._wanted("delta rule"):
            return self._backend.delta_rule(mixed, gates, weights, states, layout)
        places, words = self._layout(layout), states.per_page * weights.head.state_words
        pool = _REFERENCE.pool(max(places.slots.max(), places.tables.max()) + 1, words)
        _, old = self._caches.get(id(states), (states, pool[:0]))
        pool = np.concatenate([old, pool[len(old) :]])
        self._caches[id(states)] = states, pool
        arrays = map(self._host, (weights.filters, weights.rates, weights.biases, weights.norm))
        filters, rates, biases, norm = arrays
        own = DeltaWeights(weights.head, filters, rates, biases, norm, weights.eps)
        given = self._host(mixed), self._host(gates), own, replace(states, pool=pool), places
        out = self._backend.delta_rule(mixed, gates, weights, states, layout)
        self._judge("delta rule", (self._host(out), _REFERENCE.delta_rule(*given)))
        return out

    def gated(
        self,
        gates: Array,
        values: Array,
        first: int,
        activation: Gating,
        added: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        out = self._backend.gated(gates, values, first, activation, added, scale)
        if self._wanted("gate", activation):
            given = self._host(gates), self._host(values), first, activation, self._host(added)
            self._judge("gate", (self._host(out), _REFERENCE.gated(*given, scale)))
        return out
