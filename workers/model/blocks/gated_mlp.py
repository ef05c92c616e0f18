"""The dense feed-forward block: `down(activation(gate(x)) * up(x))`."""

from typing import Any

from lockstep.kernels.interface import Activation, Array, Joining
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

_GATE, _UP, _DOWN = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
_UNIT = 64
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def read_activation(fields: Fields) -> Activation:
    if not isinstance(name := fields.get("hidden_act"), str) or name not in _ACTIVATIONS:
        raise ModelError(
            f"config.json's {fields.stored_as('hidden_act')} is {name!r}; "
            f"Lockstep implements {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


class GatedMlpShard(BlockShard):
    """A slice is a run of the inner columns."""

    name = "MLP"

    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(spec, rank, ranks)
        self.borders = self.own
        # In a model with post-norms, "post_attention_layernorm" is the attention's.
        self.norm = "pre_feedforward_layernorm" if spec.post_norms else "post_attention_layernorm"
        self.post_norm = "post_feedforward_layernorm" if spec.post_norms else None

    @staticmethod
    def read(fields: Fields) -> dict[str, Any]:
        return {
            "intermediate_size": fields.even("intermediate_size"),
            "activation": read_activation(fields),
            "mlp_bias": fields.flag("mlp_bias"),
        }

    @staticmethod
    def slices(spec: ModelSpec) -> list[int]:
        return column_slices(spec.intermediate_size, _UNIT)

    def parts(self) -> dict[str, Part]:
        spec, own = self.spec, slice(self.own[0], self.own[-1])
        hidden, inner = spec.hidden_size, spec.intermediate_size
        return (
            column_parallel(_GATE, (inner, hidden), own, spec.mlp_bias)
            | column_parallel(_UP, (inner, hidden), own, spec.mlp_bias)
            | row_parallel(_DOWN, (hidden, inner), self.borders, spec.mlp_bias)
            | norms(hidden, self.norm, self.post_norm)
        )

    def load(self, reader: Reader, layer: int) -> "GatedMlp":
        return GatedMlp(self, reader)


class GatedMlp(Block):
    def __init__(self, shard: GatedMlpShard, reader: Reader) -> None:
        backend, weight = reader.backend, reader.weight
        self.norm, self.post_norm = reader.norm(shard.norm), reader.norm(shard.post_norm)
        self._gate_up = backend.gated_matrix(weight(_GATE), weight(_UP), reader.bias(_GATE, _UP))
        self._down = backend.projection(weight(_DOWN), shard.borders)
        self.bias, self._activation = reader.bias_on_device(_DOWN), shard.spec.activation

    def forward(self, rows: Rows, x: Array, cache: Array) -> Array:
        inner = rows.backend.gated_matmul(x, self._gate_up, self._activation)
        return rows.backend.exact_matmul(inner, self._down, rows.stream)


class SideMlpShard(GatedMlpShard):
    """Gemma 4's, in a layer with experts. Its result waits to be added to theirs."""

    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(spec, rank, ranks)
        self.post_norm = "post_feedforward_layernorm_1"

    def load(self, reader: Reader, layer: int) -> "SideMlp":
        return SideMlp(self, reader)


class SideMlp(GatedMlp):
    def joining(self, rows: Rows) -> Joining:
        return Joining(rows.side)
