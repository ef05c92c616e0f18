"""The small Gemma 4's last block of a layer. The residual gates an embedding of the row's token.

That embedding is the layer's own table's, plus a projection of the model's.
"""

from functools import cached_property
from typing import Any

import numpy as np

from lockstep.kernels.interface import Array, Stream
from lockstep.workers.model.blocks.block import (
    Block,
    BlockShard,
    Part,
    Reader,
    Rows,
    column_parallel,
    column_slices,
    norms,
    row_parallel,
)
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import ModelError, ModelSpec

_GATE, _OUTPUT = "per_layer_input_gate", "per_layer_projection"
_POST_NORM, _UNIT = "post_per_layer_input_norm", 16
# A checkpoint has these once for all layers.
TABLE, MIX, MIX_NORM = "embed_tokens_per_layer", "per_layer_model_projection", f"{_OUTPUT}_norm"


class LayerEmbeddingShard(BlockShard):
    """A slice is a run of the embedding's columns. Every rank has the whole projection, since its
    result is normalised."""

    name = "per-layer embedding"

    @staticmethod
    def read(fields: Fields) -> dict[str, Any]:
        own, tokens = fields.integer("vocab_size_per_layer_input"), fields.integer("vocab_size")
        if own != tokens:
            raise ModelError(
                f"config.json's vocab_size_per_layer_input is {own}, and must be its vocab_size, "
                f"{tokens}"
            )
        return {"layer_embedding_size": fields.even("hidden_size_per_layer_input")}

    @staticmethod
    def slices(spec: ModelSpec) -> list[int]:
        return column_slices(spec.layer_embedding_size, _UNIT)

    def parts(self) -> dict[str, Part]:
        spec, own = self.spec, slice(self.own[0], self.own[-1])
        size, hidden = spec.layer_embedding_size, spec.hidden_size
        return (
            {f"{TABLE}.weight": Part((spec.vocab_size, size), (slice(None), own))}
            | column_parallel(MIX, (size, hidden), slice(None), bias=False)
            | column_parallel(_GATE, (size, hidden), own, bias=False)
            | row_parallel(_OUTPUT, (hidden, size), self.own, bias=False)
            | norms(size, MIX_NORM)
            | norms(hidden, _POST_NORM)
        )

    @cached_property
    def active_elements(self) -> int:
        return self.elements - self.parts()[f"{TABLE}.weight"].elements

    def load(self, reader: Reader, layer: int) -> "LayerEmbedding":
        return LayerEmbedding(self, reader)


class LayerEmbedding(Block):
    def __init__(self, shard: LayerEmbeddingShard, reader: Reader) -> None:
        spec, backend = shard.spec, reader.backend
        self.norm, self.post_norm = None, reader.norm(_POST_NORM)
        self._gate, self._mix = (backend.matrix([reader.weight(name)]) for name in (_GATE, MIX))
        # The table's grids follow the slices too, so that they are the same for any ranks.
        self._table, self._output = (
            backend.projection(reader.weight(name), shard.own) for name in (TABLE, _OUTPUT)
        )
        # The two embeddings' sum is divided by the root of 2. The projection is divided by the
        # root of the hidden size, which only its norm's epsilon notices.
        self._mix_norm = backend.upload(reader.whole_norm(MIX_NORM) * np.sqrt(np.float32(0.5)))
        self._scale = float(np.sqrt(np.float32(spec.layer_embedding_size / 2)))
        self._eps, self._first = spec.norm_eps * spec.hidden_size, shard.own[0]
        self._activation = spec.activation

    def forward(self, rows: Rows, x: Array, cache: None) -> Array:
        backend, stream = rows.backend, rows.stream

        def normalised(values: Array, weight: Array | None) -> Array:
            own = Stream(values, stream.flags, stream.checksums)
            return backend.add_norm(own, weight, self._eps)

        gates = backend.matmul(x, self._gate)
        mixed = backend.matmul(normalised(rows.embedded, None), self._mix, beside=True)
        looked_up = backend.embed(self._table, rows.tokens, 1.0).residual
        values = normalised(mixed, self._mix_norm)
        inner = backend.gated(gates, values, self._first, self._activation, looked_up, self._scale)
        return backend.exact_matmul(inner, self._output, stream)
