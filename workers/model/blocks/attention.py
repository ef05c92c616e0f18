"""Attention with rotary positions and a paged cache of keys and values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.interface import Array, AttentionShape, Backend, WideNorms
from lockstep.kernels.reference.attention import sink_states
from lockstep.kernels.rotary import head_runs
from lockstep.workers.model.blocks.balance import balance, pair_sizes
from lockstep.workers.model.blocks.block import (
    MOST_SLICES,
    BlockShard,
    Part,
    Reader,
    Rows,
    column_parallel,
    norms,
    row_parallel,
)
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import ModelError, ModelSpec

_QUERY, _KEY, _VALUE, _OUTPUT = (f"self_attn.{letter}_proj" for letter in "qkvo")
_NORM, _QUERY_NORM, _KEY_NORM = "input_layernorm", "self_attn.q_norm", "self_attn.k_norm"
SINKS = "self_attn.sinks"
_LOG2_E = 1.4426950408889634


class AttentionShard(BlockShard):
    """A slice is a run of query heads. Ranks whose heads share a KV head each hold a copy."""

    name = "attention output"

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

    def cache_bytes_per_token(self, arithmetic: int) -> int:
        """A key and a value in bf16, and in arithmetic 2 the value's unit in float32."""
        return len(self.kv_heads) * (4 * self.spec.head_dim + 4 * (arithmetic == 2))

    def parts(self) -> dict[str, Part]:
        spec, hidden, size = self.spec, self.spec.hidden_size, self.spec.head_dim
        all_queries, all_keys, bias = spec.heads * size, spec.kv_heads * size, spec.qkv_bias
        queries, keys = (slice(own.start, own.stop) for own in (self.queries, self.keys))
        # A norm across all heads needs all of them, on every rank.
        query_rows, key_rows = (slice(None), slice(None)) if spec.wide_qk_norm else (queries, keys)
        parts = (
            column_parallel(_QUERY, (all_queries, hidden), query_rows, bias)
            | column_parallel(_KEY, (all_keys, hidden), key_rows, bias)
            | column_parallel(_VALUE, (all_keys, hidden), keys, bias)
            | row_parallel(_OUTPUT, (hidden, all_queries), self.borders, spec.output_bias)
            | norms(hidden, _NORM, self.post_norm)
        )
        if spec.qk_norm:
            parts |= norms(size, _QUERY_NORM, _KEY_NORM)
        if spec.wide_qk_norm:
            parts |= norms(all_queries, _QUERY_NORM) | norms(all_keys, _KEY_NORM)
        if spec.sinks:
            parts[SINKS] = Part((spec.heads,), (slice(self.heads.start, self.heads.stop),))
        return parts

    def load(self, reader: Reader, layer: int) -> "Attention":
        return Attention(self, reader, layer)


def _gains(shard: AttentionShard, reader: Reader, order: list[int]) -> NDArray[np.float32]:
    """A KV head's balance follows from all its query heads, whichever ranks hold them."""
    spec, input_norm = shard.spec, reader.whole_norm(_NORM)

    def sizes(module: str, norm: str, heads_each: int) -> NDArray[np.float64]:
        rows = slice(shard.keys.start * heads_each, shard.keys.stop * heads_each)
        bias = bf16.rounded(reader.whole(f"{module}.bias")[rows]) if spec.qkv_bias else None
        own_norm = reader.whole_norm(norm) if spec.qk_norm else None
        own_norm = reader.whole_norm(norm)[rows] if spec.wide_qk_norm else own_norm
        weights = reader.whole_weight(module)[rows]
        return pair_sizes(weights, bias, input_norm, own_norm, order)

    doublings = balance(
        sizes(_QUERY, _QUERY_NORM, spec.heads // spec.kv_heads), sizes(_KEY, _KEY_NORM, 1)
    )
    queries = np.ldexp(np.float32(spec.score_scale * _LOG2_E), doublings[shard.head_map])
    return np.concatenate([queries, np.ldexp(np.float32(1), -doublings)])


def _paired(qkv: Sequence[Any], runs: list[range]) -> list[Any]:
    """Views of the queries', keys' and values' rows, with each turned head's in their order."""
    if len(runs) == 1:
        return list(qkv)
    *turned, values = qkv
    size = sum(map(len, runs))
    heads = [rows[at : at + size] for rows in turned for at in range(0, len(rows), size)]
    return [*(head[run.start : run.stop] for head in heads for run in runs), values]


class Attention:
    def __init__(self, shard: AttentionShard, reader: Reader, layer: int) -> None:
        spec, backend, qkv = shard.spec, reader.backend, (_QUERY, _KEY, _VALUE)
        self._rope, self._eps = spec.layers[layer].rope, spec.norm_eps
        self._kv_heads = len(shard.kv_heads)
        runs = head_runs(self._rope, spec.head_dim)
        order, qk_norms = list(chain(*runs)), (_QUERY_NORM, _KEY_NORM)
        self.norm, self.post_norm = reader.norm(_NORM), reader.norm(shard.post_norm)
        bias = None
        if spec.qkv_bias:
            bias = np.concatenate(_paired([reader.bias(module) for module in qkv], runs))
        self._qkv = backend.matrix(_paired([reader.weight(module) for module in qkv], runs), bias)
        self._query_norm, self._key_norm = (
            backend.upload(reader.whole_norm(norm)[order]) if spec.qk_norm else None
            for norm in qk_norms
        )
        self._wide_norms = None
        if spec.wide_qk_norm:
            query_norm, key_norm = map(reader.norm, qk_norms)
            self._wide_norms = WideNorms(query_norm, key_norm, shard.queries, shard.keys)
        self._output = backend.projection(reader.weight(_OUTPUT), shard.borders)
        self.bias = reader.bias_on_device(_OUTPUT)
        self._shape = AttentionShape(
            reader.integers(shard.head_map),
            *(spec.head_dim, spec.score_scale, spec.score_cap, spec.layers[layer].window),
        )
        if backend.arithmetic == 2:
            gains = backend.upload(_gains(shard, reader, order))
            self._shape = replace(self._shape, softcap=spec.score_cap * _LOG2_E, gains=gains)
        if spec.sinks:
            scores = bf16.rounded(reader.whole(SINKS)[shard.heads]) * np.float32(_LOG2_E)
            self._shape = replace(self._shape, sinks=backend.upload(sink_states(scores)))

    def new_cache(self, backend: Backend, blocks: int) -> Array:
        return backend.cache(blocks, self._kv_heads, self._shape.head_dim)

    def forward(self, rows: Rows, x: Array, cache: Array) -> Array:
        backend, layout, shape = rows.backend, rows.layout, self._shape
        qkv = backend.matmul(x, self._qkv)
        if self._wide_norms:
            qkv = backend.norm_across_heads(qkv, self._wide_norms, self._eps)
        queries = backend.rotate_and_cache(
            qkv,
            rows.angles[self._rope],
            cache,
            layout,
            rows.stream,
            shape,
            self._query_norm,
            self._key_norm,
            self._eps,
        )
        attended = backend.attention(queries, cache, layout, shape)
        return backend.exact_matmul(attended, self._output, rows.stream)
