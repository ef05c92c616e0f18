"""Attention with rotary positions and a paged cache of keys and values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.interface import Array, AttentionShape, WideNorms
from lockstep.kernels.reference.attention import sink_states
from lockstep.kernels.rotary import head_runs
from lockstep.workers.model.blocks.balance import balance, pair_sizes
from lockstep.workers.model.blocks.block import (
    MOST_SLICES,
    Block,
    BlockShard,
    Part,
    Reader,
    Rows,
    column_parallel,
    norms,
    row_parallel,
)
from lockstep.workers.model.cache.cells import KeysAndValues
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import LayerSpec, ModelError, ModelSpec

_QUERY, _KEY, _VALUE, _OUTPUT = (f"self_attn.{letter}_proj" for letter in "qkvo")
_NORM, _QUERY_NORM, _KEY_NORM = "input_layernorm", "self_attn.q_norm", "self_attn.k_norm"
SINKS = "self_attn.sinks"
_LOG2_E = 1.4426950408889634


class AttentionShard(BlockShard):
    """A slice is a run of query heads. Ranks whose heads share a KV head each hold a copy."""

    name = "attention output"
    cached: tuple[str, ...] = _KEY, _VALUE  # the modules that give its keys and its values

    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(spec, rank, ranks)
        self.heads, group = range(self.own[0], self.own[-1]), spec.heads // spec.kv_heads
        self.kv_heads = range(self.heads[0] // group, self.heads[-1] // group + 1)
        self.head_map = [head // group - self.kv_heads.start for head in self.heads]
        self.borders = [head * spec.head_dim for head in self.own]
        self.post_norm = "post_attention_layernorm" if spec.post_norms else None
        self.queries, self.keys = (
            range(heads.start * spec.head_dim, heads.stop * spec.head_dim)
            for heads in (self.heads, self.kv_heads)
        )

    @staticmethod
    def read(fields: Fields) -> dict[str, Any]:
        heads = fields.integer("num_attention_heads")
        kv_heads = fields.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            raise ModelError(f"{heads} attention heads cannot share {kv_heads} KV heads")
        head_dim = fields.even("head_dim", fields.integer("hidden_size") // heads)
        scale = 1 / math.sqrt(fields.number("query_pre_attn_scalar", head_dim))
        return {
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "score_scale": fields.number("attention_multiplier", scale),
            "score_cap": fields.number("attn_logit_softcapping", 0.0),
            "qkv_bias": fields.flag("attention_bias"),
            "output_bias": fields.flag("attention_bias"),
            "qk_norm": fields.flag("use_qk_norm"),
        }

    @staticmethod
    def slices(spec: ModelSpec) -> list[int]:
        count = min(spec.heads, spec.kv_heads * (MOST_SLICES // spec.kv_heads) or MOST_SLICES)
        return [i * spec.heads // count for i in range(count + 1)]

    def cells(self, layer: LayerSpec) -> KeysAndValues | None:
        kept = KeysAndValues(len(self.kv_heads), self.spec.head_dim, layer.window)
        return kept if self.cached else None

    def parts(self) -> dict[str, Part]:
        spec, hidden, size = self.spec, self.spec.hidden_size, self.spec.head_dim
        all_queries, all_keys, bias = spec.heads * size, spec.kv_heads * size, spec.qkv_bias
        each = 1 + spec.gated_attention  # A head's gate follows its query.
        queries = slice(each * self.queries.start, each * self.queries.stop)
        keys = slice(self.keys.start, self.keys.stop)
        # A norm across all heads needs all of them, on every rank.
        query_rows, key_rows = (slice(None), slice(None)) if spec.wide_qk_norm else (queries, keys)
        parts = column_parallel(_QUERY, (each * all_queries, hidden), query_rows, bias)
        for module, rows in zip(self.cached, (key_rows, keys), strict=False):
            parts |= column_parallel(module, (all_keys, hidden), rows, bias)
        parts |= row_parallel(_OUTPUT, (hidden, all_queries), self.borders, spec.output_bias)
        parts |= norms(hidden, _NORM, self.post_norm)
        if spec.qk_norm:
            parts |= norms(size, _QUERY_NORM, _KEY_NORM if self.cached else None)
        if spec.wide_qk_norm:
            parts |= norms(all_queries, _QUERY_NORM) | norms(all_keys, _KEY_NORM)
        if spec.sinks:
            parts[SINKS] = Part((spec.heads,), (slice(self.heads.start, self.heads.stop),))
        return parts

    def load(self, reader: Reader, layer: int) -> "Attention":
        return Attention(self, reader, layer)


class KeysAsValuesShard(AttentionShard):
    """One projection gives both."""

    cached = _KEY, _KEY


class SharedAttentionShard(AttentionShard):
    """It has only queries, and reads the cache of its `source_of`."""

    cached = ()


def source_of(spec: ModelSpec, layer: int) -> int:
    """The last layer up to this one that has the same window, and keys and values of its own."""
    window = spec.layers[layer].window
    return max(
        at
        for at, own in enumerate(spec.layers[: layer + 1])
        if own.window == window and own.mixer != "shared_attention"
    )


def _doublings(shard: AttentionShard, reader: Reader, order: list[int]) -> NDArray[np.int32]:
    """A KV head's balance follows from all its query heads, whichever ranks hold them."""
    spec, input_norm = shard.spec, reader.whole_norm(_NORM)

    def sizes(module: str, norm: str, heads_each: int) -> NDArray[np.float64]:
        rows = slice(shard.keys.start * heads_each, shard.keys.stop * heads_each)
        bias = bf16.rounded(reader.whole(f"{module}.bias")[rows]) if spec.qkv_bias else None
        own_norm = reader.whole_norm(norm) if spec.qk_norm else None
        own_norm = reader.whole_norm(norm)[rows] if spec.wide_qk_norm else own_norm
        weights = reader.whole_weight(module)[rows]
        return pair_sizes(weights, bias, input_norm, own_norm, order)

    each = 1 + spec.gated_attention
    queries = sizes(_QUERY, _QUERY_NORM, each * spec.heads // spec.kv_heads)[::each]
    return balance(queries, sizes(_KEY, _KEY_NORM, 1))


def _gains(shard: AttentionShard, reader: Reader, order: list[int]) -> NDArray[np.float32]:
    spec, doublings = shard.spec, np.zeros((len(shard.kv_heads), len(order) // 2), np.int32)
    if spec.balanced:
        doublings = _doublings(shard, reader, order)
    queries = np.ldexp(np.float32(spec.score_scale * _LOG2_E), doublings[shard.head_map])
    keys = np.ldexp(np.float32(1), -doublings)
    return np.concatenate([queries, keys]) if shard.cached else queries


def _heads(rows: Any, size: int) -> list[Any]:
    return [rows[at : at + size] for at in range(0, len(rows), size)]


def _stacks(shard: AttentionShard, stored: Sequence[Any], runs: list[range]) -> list[list[Any]]:
    """Views of the rows of the queries, keys and values, and those of the gates.

    Each turned head's are in the order of `runs`.
    """
    size, (queries, *cached) = shard.spec.head_dim, stored
    turned, gates = [queries, *cached[:1]], []
    if shard.spec.gated_attention:
        both = _heads(queries, size)
        turned, gates = [*both[::2], *cached[:1]], both[1::2]
    if len(runs) > 1:
        heads = [head for rows in turned for head in _heads(rows, size)]
        turned = [head[run.start : run.stop] for head in heads for run in runs]
    return [[*turned, *cached[1:]], gates]


class Attention(Block):
    def __init__(self, shard: AttentionShard, reader: Reader, layer: int) -> None:
        spec, backend, modules = shard.spec, reader.backend, (_QUERY, *shard.cached)
        self._rope, self._eps = spec.layers[layer].rope, spec.norm_eps
        self.cache_of = source_of(spec, layer)
        runs = head_runs(self._rope, spec.head_dim)
        order, qk_norms = list(chain(*runs)), (_QUERY_NORM, _KEY_NORM)
        self.norm, self.post_norm = reader.norm(_NORM), reader.norm(shard.post_norm)
        biases: list[list[Any]] = [[], []]
        if spec.qkv_bias:
            biases = _stacks(shard, [reader.bias(module) for module in modules], runs)
        weights = _stacks(shard, [reader.weight(module) for module in modules], runs)
        self._qkv, self._gates = (
            backend.matrix(own, np.concatenate(bias) if bias else None) if own else None
            for own, bias in zip(weights, biases, strict=True)
        )
        self._query_norm, self._key_norm = (
            backend.upload(reader.whole_norm(norm)[order]) if spec.qk_norm and held else None
            for norm, held in zip(qk_norms, (True, shard.cached), strict=True)
        )
        self._wide_norms = None
        if spec.wide_qk_norm:
            query_norm, key_norm = map(reader.norm, qk_norms)
            self._wide_norms = WideNorms(query_norm, key_norm, shard.queries, shard.keys)
        self._output = backend.projection(reader.weight(_OUTPUT), shard.borders)
        self.bias = reader.bias_on_device(_OUTPUT)
        self.shape = AttentionShape(
            reader.integers(shard.head_map),
            *(spec.head_dim, spec.score_scale, spec.score_cap, spec.layers[layer].window),
            value_norm=spec.value_norm and bool(shard.cached),
            reads_only=not shard.cached,
            shares_pages=reader.spec.has_mixed_cells,
        )
        if backend.arithmetic == 2:
            gains = backend.upload(_gains(shard, reader, order))
            self.shape = replace(self.shape, softcap=spec.score_cap * _LOG2_E, gains=gains)
        if spec.sinks:
            scores = bf16.rounded(reader.whole(SINKS)[shard.heads]) * np.float32(_LOG2_E)
            self.shape = replace(self.shape, sinks=backend.upload(sink_states(scores)))

    def forward(self, rows: Rows, x: Array, cache: Array) -> Array:
        backend, layout, shape = rows.backend, rows.layout, self.shape
        qkv = backend.matmul(x, self._qkv)
        if self._wide_norms:
            qkv = backend.norm_across_heads(qkv, self._wide_norms, self._eps)
        queries = backend.rotate_and_cache(
            qkv,
            rows.angles[self._rope, shape.head_dim],
            cache,
            layout,
            rows.stream,
            shape,
            self._query_norm,
            self._key_norm,
            self._eps,
        )
        attended = backend.attention(queries, cache, layout, shape)
        if self._gates is not None:
            attended = backend.gated(backend.matmul(x, self._gates), attended, 0, "sigmoid")
        return backend.exact_matmul(attended, self._output, rows.stream)
