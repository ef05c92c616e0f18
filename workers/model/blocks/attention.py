"""Attention with rotary positions and a paged cache of keys and values."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.interface import Array, AttentionShape, Backend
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
_NORM = "input_layernorm"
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
        self.head_norms = [f"self_attn.{x}_norm" if spec.qk_norm else None for x in "qk"]

    @staticmethod
    def read(fields: Fields) -> dict[str, Any]:
        heads = fields.integer("num_attention_heads")
        kv_heads = fields.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            raise ModelError(f"{heads} attention heads cannot share {kv_heads} KV heads")
        head_dim = fields.even("head_dim", fields.integer("hidden_size") // heads)
        return {
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "score_scale": 1 / math.sqrt(fields.number("query_pre_attn_scalar", head_dim)),
            "score_cap": fields.number("attn_logit_softcapping", 0.0),
            "qkv_bias": fields.flag("attention_bias"),
            "output_bias": fields.flag("attention_bias"),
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
        queries, keys = (slice(h.start * size, h.stop * size) for h in (self.heads, self.kv_heads))
        return (
            column_parallel(_QUERY, (spec.heads * size, hidden), queries, spec.qkv_bias)
            | column_parallel(_KEY, (spec.kv_heads * size, hidden), keys, spec.qkv_bias)
            | column_parallel(_VALUE, (spec.kv_heads * size, hidden), keys, spec.qkv_bias)
            | row_parallel(_OUTPUT, (hidden, spec.heads * size), queries, spec.output_bias)
            | norms(hidden, _NORM, self.post_norm)
            | norms(size, *self.head_norms)
        )

    def load(self, reader: Reader, layer: int) -> "Attention":
        return Attention(self, reader, layer)


def _gains(shard: AttentionShard, reader: Reader) -> NDArray[np.float32]:
    """A KV head's balance follows from all its query heads, whichever ranks hold them."""
    spec, input_norm = shard.spec, reader.whole_norm(_NORM)

    def sizes(module: str, head_norm: str | None, heads_each: int) -> NDArray[np.float64]:
        each = heads_each * spec.head_dim
        rows = slice(shard.kv_heads.start * each, shard.kv_heads.stop * each)
        bias = bf16.rounded(reader.whole(f"{module}.bias")[rows]) if spec.qkv_bias else None
        own_norm = reader.whole_norm(head_norm) if head_norm else None
        weights = reader.whole(f"{module}.weight")[rows]
        return pair_sizes(weights, bias, input_norm, own_norm, spec.head_dim)

    query_norm, key_norm = shard.head_norms
    doublings = balance(
        sizes(_QUERY, query_norm, spec.heads // spec.kv_heads), sizes(_KEY, key_norm, 1)
    )
    queries = np.ldexp(np.float32(spec.score_scale * _LOG2_E), doublings[shard.head_map])
    return np.concatenate([queries, np.ldexp(np.float32(1), -doublings)])


class Attention:
    def __init__(self, shard: AttentionShard, reader: Reader, layer: int) -> None:
        spec, matrix, qkv = shard.spec, reader.backend.matrix, (_QUERY, _KEY, _VALUE)
        self.norm, self.post_norm = reader.norm(_NORM), reader.norm(shard.post_norm)
        self._qkv = matrix([reader.weight(module) for module in qkv], reader.bias(*qkv))
        self._query_norm, self._key_norm = map(reader.norm, shard.head_norms)
        self._output = reader.backend.projection(reader.weight(_OUTPUT), shard.borders)
        self.bias = reader.bias_on_device(_OUTPUT)
        self._shape = AttentionShape(
            reader.integers(shard.head_map),
            *(spec.head_dim, spec.score_scale, spec.score_cap, spec.layers[layer].window),
        )
        if reader.backend.arithmetic == 2:
            gains = reader.backend.upload(_gains(shard, reader))
            self._shape = replace(self._shape, softcap=spec.score_cap * _LOG2_E, gains=gains)
        self._rope, self._eps = spec.layers[layer].rope, spec.norm_eps
        self._kv_heads = len(shard.kv_heads)

    def new_cache(self, backend: Backend, blocks: int) -> Array:
        return backend.cache(blocks, self._kv_heads, self._shape.head_dim)

    def forward(self, rows: Rows, x: Array, cache: Array) -> Array:
        backend, layout, shape = rows.backend, rows.layout, self._shape
        queries = backend.rotate_and_cache(
            backend.matmul(x, self._qkv),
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
