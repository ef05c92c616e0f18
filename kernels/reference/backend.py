"""Every kernel of arithmetic 2 in numpy. bf16 is held as uint16, as on the CPU."""

import hashlib
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16, host
from lockstep.kernels.delta import DeltaWeights, States
from lockstep.kernels.experts import ExpertWeights, Router, Routes
from lockstep.kernels.grid import BLOCK, FRACTION_BITS, SPAN, group_borders
from lockstep.kernels.interface import (
    ANY_DEVICE,
    TAIL,
    Activation,
    Array,
    AttentionShape,
    Gating,
    Joining,
    Layout,
    Linear,
    Stream,
    WideNorms,
)
from lockstep.kernels.reference import experts, numbers, sampler
from lockstep.kernels.reference.attention import attend, split_values
from lockstep.kernels.reference.delta import delta_rule
from lockstep.kernels.reference.matrices import ReferenceExpert, ReferenceMatrix
from lockstep.kernels.reference.numbers import F
from lockstep.kernels.sampling import SampleBatch, Samples

_quiet = np.errstate(all="ignore")


def _no_sums(outputs: int, stream: Stream) -> NDArray[np.int64]:
    sums = np.zeros((len(stream.flags), outputs + TAIL), np.int64)
    sums[:, outputs] = stream.flags != 0
    return sums


def _add_slice(sums: NDArray[np.int64], rows: Any, part: NDArray[F]) -> None:
    good, outputs = np.abs(part) < 2**27, part.shape[1]
    sums[rows, outputs] |= ~good.all(1)
    whole = np.rint(np.ldexp(np.where(good, part, 0), FRACTION_BITS))
    sums[rows, :outputs] += whole.astype(np.int64)


def _add(stream: Stream, delta: NDArray[F]) -> None:
    residual, before = stream.residual, stream.residual.view(np.uint32).copy()
    residual += delta
    words = np.where(np.isfinite(residual), before + 2 * residual.view(np.uint32), 0)
    stream.checksums[:] = stream.checksums * 31 + words.sum(1, np.uint32)


class ReferenceBackend:
    arithmetic = 2
    device_class = ANY_DEVICE
    block_size = BLOCK

    def free_memory(self) -> int:
        return host.free_memory()

    def upload(self, values: NDArray[Any]) -> Array:
        return np.array(values, order="C")

    def download(self, values: Array) -> NDArray[Any]:
        return np.asarray(values)

    @_quiet
    def matrix(
        self, parts: Sequence[Linear], bias: NDArray[F] | None = None, outputs: int = 0
    ) -> ReferenceMatrix:
        return ReferenceMatrix.of(parts, [0, parts[0].shape[1]], bias, outputs)

    def gated_matrix(
        self, gate: Linear, up: Linear, bias: NDArray[F] | None = None
    ) -> ReferenceMatrix:
        return self.matrix([gate, up], bias)

    @_quiet
    def projection(self, weights: Linear, borders: Sequence[int]) -> ReferenceMatrix:
        return ReferenceMatrix.of([weights], borders)

    def experts(self, weights: ExpertWeights) -> list[ReferenceExpert]:
        biases = weights.gate_up_bias, weights.down_bias
        first, second = ([None] * len(weights.gate) if b is None else b for b in biases)
        return [
            ReferenceExpert(
                weights.first + nth,
                self.gated_matrix(gate, weights.up[nth], first[nth]),
                weights.activation,
                self.projection(weights.down[nth], weights.borders),
                second[nth],
            )
            for nth, gate in enumerate(weights.gate)
        ]

    def cache(self, blocks: int, heads: int, head_dim: int) -> Array:
        return self.cache_in(self.pool(blocks, self.cache_words(heads, head_dim)), heads, head_dim)

    def pool(self, pages: int, words: int) -> Array:
        return np.zeros((pages, words), F)

    def cache_words(self, heads: int, head_dim: int) -> int:
        return BLOCK * heads * (2 * head_dim + 1)

    def cache_in(self, columns: Array, heads: int, head_dim: int) -> Array:
        """For each slot and head: the key, the value's integers and the value's unit."""
        return columns.reshape(len(columns), BLOCK, heads, 2 * head_dim + 1)

    @_quiet
    def embed(self, table: ReferenceMatrix, rows: Array, scale: float) -> Stream:
        inside = (rows >= 0) & (rows < len(table.weights))
        residual = np.where(inside[:, None], table.rows(rows * inside) * F(scale), F(0))
        return Stream(residual, np.zeros(len(rows), np.int32), np.zeros(len(rows), np.uint32))

    def as_int64(self, values: Array) -> Array:
        return values.view(np.int64)

    @_quiet
    def matmul(
        self, x: Array, matrix: ReferenceMatrix, softcap: float = 0.0, beside: bool = False
    ) -> Array:
        x, y = bf16.widen(x), np.zeros((len(x), len(matrix.weights)), F)
        for begin in range(0, x.shape[1], SPAN):
            y += matrix.dot(x, begin, begin + SPAN)
        return numbers.soft_cap(matrix.biased(y), softcap) if softcap else matrix.biased(y)

    @_quiet
    def gated_matmul(self, x: Array, matrix: ReferenceMatrix, activation: Activation) -> Array:
        gate, up = np.split(matrix.biased(matrix.dot(bf16.widen(x), 0, x.shape[1])), 2, 1)
        return bf16.narrow(numbers.activate(gate, activation) * up)

    @_quiet
    def exact_matmul(self, x: Array, matrix: ReferenceMatrix, stream: Stream) -> Array:
        x, sums = numbers.grids(x, matrix.groups), _no_sums(len(matrix.weights), stream)
        for begin, end in pairwise(matrix.slices):
            _add_slice(sums, slice(None), matrix.dot(x, begin, end))
        return sums

    @_quiet
    def route(
        self,
        logits: Array,
        router: Router,
        correction: Array | None,
        stream: Stream,
        layout: Layout,
        factors: Array | None = None,
    ) -> Routes:
        bad = ~np.isfinite(logits).all(1)
        stream.flags |= bad
        return experts.route(np.where(bad[:, None], F(0), logits), router, correction, factors)

    @_quiet
    def expert_sums(
        self, x: Array, held: Sequence[list[ReferenceExpert]], routes: Routes, stream: Stream
    ) -> Array:
        x, sums = bf16.widen(x), _no_sums(x.shape[1], stream)
        for expert in chain(*held):
            rows, choices = np.nonzero(routes.experts == expert.id)
            for part in expert.slices(x[rows]) if len(rows) else ():
                _add_slice(sums, rows, part * routes.weights[rows, choices, None])
        return sums

    @_quiet
    def norm_across_heads(self, qkv: Array, norms: WideNorms, eps: float) -> Array:
        borders = np.cumsum([len(norms.query_weight), len(norms.key_weight)])
        queries, keys, values = np.split(qkv, borders, 1)
        queries = numbers.norm(queries, norms.query_weight, eps)[:, norms.queries]
        return np.hstack(
            [queries, numbers.norm(keys, norms.key_weight, eps)[:, norms.keys], values]
        )

    @_quiet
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
        residual, width, joining = stream.residual, stream.residual.shape[1], joining or Joining()
        if sums is not None:
            stream.flags |= sums[:, width] != 0
            delta = np.ldexp(sums[:, :width].astype(F), -FRACTION_BITS)
            delta = delta if bias is None else delta + bias
            delta = delta if post_norm is None else numbers.norm(delta, post_norm, eps)
            if joining.outer_norm is not None:
                _add(stream, numbers.norm(joining.side + delta, joining.outer_norm, eps))
            elif joining.side is not None:
                joining.side[:] = delta
            else:
                _add(stream, delta)
            if joining.scale is not None:
                residual *= joining.scale
        normed = residual if weight is None else numbers.norm(residual, weight, eps)
        return bf16.narrow(numbers.grids(normed, group_borders([0, width])))

    @_quiet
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
        heads, kv_heads = len(shape.head_map), 0 if shape.reads_only else cache.shape[2]
        x = qkv.reshape(len(qkv), -1, shape.head_dim).copy()
        queries, keys, values = np.split(x, [heads, heads + kv_heads], 1)
        for own, weight in ((queries, query_norm), (keys, key_norm)):
            own[:] = own if weight is None else numbers.norm(own, weight, eps)
        if shape.value_norm:
            values[:] = numbers.norm(values, F(1), eps)
        turned = x[:, : heads + kv_heads]
        (a, b), (cos, sin) = np.split(turned, 2, 2), np.split(angles[:, None], 2, 2)
        a[:], b[:] = (a * cos - b * sin) * shape.gains, (b * cos + a * sin) * shape.gains
        x[:] = bf16.rounded(x)
        bad = numbers.too_large(x)
        stream.flags |= bad.any((1, 2))
        x[:] = np.where(bad, F(0), x)
        borders = numbers.head_borders(shape.head_dim)
        if kv_heads:
            kept = np.concatenate([numbers.grids(keys, borders), *split_values(values)], 2)
            cache[divmod(layout.slots, BLOCK)] = kept
        return bf16.narrow(numbers.grids(queries, borders)).reshape(len(x), -1)

    @_quiet
    def attention(
        self, queries: Array, cache: Array, layout: Layout, shape: AttentionShape
    ) -> Array:
        size = shape.head_dim
        x = bf16.widen(queries).reshape(len(queries), -1, size)
        for table, (begin, end) in zip(layout.tables, pairwise(layout.starts), strict=True):
            positions = layout.positions[begin:end]
            if not len(positions):
                continue
            seen = np.arange(positions[-1] + 1)
            held = cache[table[seen // BLOCK], seen % BLOCK]
            # What lies before every query's window may be anything.
            held[: max(positions[0] - shape.window + 1, 0) if shape.window else 0] = 0
            for head, kv_head in enumerate(shape.head_map):
                own = held[:, kv_head]
                x[begin:end, head] = attend(
                    *(x[begin:end, head], positions, own[:, :size], own[:, size:-1], own[:, -1]),
                    *(shape.softcap, shape.window),
                    None if shape.sinks is None else shape.sinks[head],
                )
        return bf16.narrow(x).reshape(queries.shape)

    @_quiet
    def delta_rule(
        self, mixed: Array, gates: Array, weights: DeltaWeights, states: States, layout: Layout
    ) -> Array:
        return bf16.narrow(delta_rule(mixed, gates, weights, states, layout))

    @_quiet
    def gated(
        self,
        gates: Array,
        values: Array,
        first: int,
        activation: Gating,
        added: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        own = bf16.widen(values[:, first : first + gates.shape[1]])
        own = own if added is None else own + added * F(scale)
        return bf16.narrow(numbers.activate(gates, activation) * own)

    def join_columns(self, shards: Array, width: int) -> Array:
        return np.concatenate(list(shards), 1)[:, :width].copy()

    def sample(self, logits: Array, batch: SampleBatch) -> Samples:
        return sampler.sample(logits, batch)

    def digests(self, rows: Array) -> NDArray[np.uint64]:
        words = b"".join(hashlib.shake_128(row.tobytes()).digest(8) for row in rows)
        return np.frombuffer(words, np.uint64)
