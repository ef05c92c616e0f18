"""Gated DeltaNet: a mixer that keeps a state of a fixed size, in place of keys and values."""

from typing import Any

import numpy as np

from lockstep.kernels import bf16
from lockstep.kernels.delta import LARGEST_SIZE, MOST_TAPS, DeltaHead, DeltaWeights, States
from lockstep.kernels.interface import Array
from lockstep.kernels.reference.numbers import exp
from lockstep.workers.model.blocks.block import (
    MOST_SLICES,
    Block,
    BlockShard,
    Part,
    Reader,
    Rows,
    norms,
    row_parallel,
)
from lockstep.workers.model.cache.cells import DeltaStates
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import Delta, LayerSpec, ModelError, ModelSpec

_NORM, _OUTPUT, _HEAD_NORM = "input_layernorm", "linear_attn.out_proj", "linear_attn.norm"
_FILTERS, _BIASES, _INPUT = (
    "linear_attn.conv1d.weight",
    "linear_attn.dt_bias",
    "linear_attn.in_proj_",
)
LOG_RATES = "linear_attn.A_log"
"""It is not rounded to bf16: its makers store it in float32, and an error in it compounds."""


def _delta(spec: ModelSpec) -> Delta:
    assert spec.delta is not None
    return spec.delta


class DeltaShard(BlockShard):
    """A slice is a run of key heads, with the value heads that read them."""

    name = "linear attention"

    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(spec, rank, ranks)
        self.delta, self.heads = _delta(spec), range(self.own[0], self.own[-1])
        head = self.delta.head
        self.width = head.values * head.value_size  # of a key head's values
        self.borders = [at * self.width for at in self.own]

    @staticmethod
    def read(fields: Fields) -> dict[str, Any]:
        heads, values = (fields.integer(f"linear_num_{kind}_heads") for kind in ("key", "value"))
        if values % heads:
            raise ModelError(f"{values} linear value heads cannot share {heads} key heads")
        sizes = [f"linear_{kind}_head_dim" for kind in ("key", "value")]
        for name in sizes:
            fields.at_most(name, LARGEST_SIZE)
        taps = fields.at_most("linear_conv_kernel_dim", MOST_TAPS)
        for name in ("hidden_act", "output_gate_type"):
            if fields.get(name) not in (None, "silu", "swish"):
                raise ModelError(f"{fields.title(name)} must be silu for linear attention")
        head = DeltaHead(fields.even(sizes[0]), fields.even(sizes[1]), values // heads, taps)
        return {"delta": Delta(heads, head, fields.flag("fused_linear_inputs"))}

    @staticmethod
    def slices(spec: ModelSpec) -> list[int]:
        heads = _delta(spec).heads
        count = min(heads, MOST_SLICES)
        return [i * heads // count for i in range(count + 1)]

    def cells(self, layer: LayerSpec) -> DeltaStates:
        return DeltaStates(self.delta.head, len(self.heads))

    def _of_heads(self, each: int, *rest: int, matrix: bool = False) -> Part:
        """A tensor with `each` rows for a key head. If its heads are in three runs, a rank's are
        not where the part says, but they are as many."""
        rows = slice(self.heads.start * each, self.heads.stop * each)
        return Part((self.delta.heads * each, *rest), (rows,), (0, *rest) if matrix else ())

    def parts(self) -> dict[str, Part]:
        hidden, head = self.spec.hidden_size, self.delta.head
        inputs = {"qkv": head.channels, "z": self.width}, {"b": head.values, "a": head.values}
        if self.delta.fused:
            inputs = {"qkvz": head.inputs}, {"ba": 2 * head.values}
        parts = {
            f"{_INPUT}{name}.weight": self._of_heads(each, hidden, matrix=large)
            for own, large in zip(inputs, (True, False), strict=True)
            for name, each in own.items()
        }
        parts |= dict.fromkeys([LOG_RATES, _BIASES], self._of_heads(head.values))
        parts[_FILTERS] = self._of_heads(head.channels, 1, head.taps)
        shape = hidden, self.delta.heads * self.width
        parts |= row_parallel(_OUTPUT, shape, self.borders, bias=False)
        return parts | norms(hidden, _NORM) | norms(head.value_size, _HEAD_NORM)

    def by_head(self, *runs: tuple[Any, int, int]) -> list[Any]:
        """Each run is a tensor, the row where head 0 starts, and a head's rows."""
        return [
            rows[first + at * each : first + (at + 1) * each]
            for at in self.heads
            for rows, first, each in runs
        ]

    def channels(self, rows: Any) -> list[tuple[Any, int, int]]:
        """The runs of a tensor that has all queries, then all keys and then all values."""
        size, heads = self.delta.head.key_size, self.delta.heads
        return [(rows, 0, size), (rows, heads * size, size), (rows, 2 * heads * size, self.width)]

    def load(self, reader: Reader, layer: int) -> "DeltaBlock":
        return DeltaBlock(self, reader, layer)


class DeltaBlock(Block):
    def __init__(self, shard: DeltaShard, reader: Reader, layer: int) -> None:
        backend, head, up = reader.backend, shard.delta.head, reader.backend.upload
        self.norm, self.cache_of = reader.norm(_NORM), layer
        if shard.delta.fused:
            mixed, gates = ([reader.weight(_INPUT + name)] for name in ("qkvz", "ba"))
        else:
            qkv, z, b, a = (reader.whole_weight(_INPUT + name) for name in ("qkv", "z", "b", "a"))
            mixed = shard.by_head(*shard.channels(qkv), (z, 0, shard.width))
            gates = shard.by_head((b, 0, head.values), (a, 0, head.values))
        self._mixed, self._gates = backend.matrix(mixed), backend.matrix(gates)
        self._output = backend.projection(reader.weight(_OUTPUT), shard.borders)
        filters = np.concatenate(shard.by_head(*shard.channels(reader.whole(_FILTERS))))
        filters = bf16.rounded(filters).reshape(len(shard.heads), head.channels, head.taps)
        rates = np.concatenate(shard.by_head((reader.whole(LOG_RATES), 0, head.values)))
        self._weights = DeltaWeights(
            head,
            up(filters.swapaxes(1, 2).copy()),
            up(exp(bf16.as_float32(rates))),
            up(reader.rounded(_BIASES)),
            up(reader.rounded(f"{_HEAD_NORM}.weight")),
            shard.spec.norm_eps,
        )

    def forward(self, rows: Rows, x: Array, cache: States) -> Array:
        backend = rows.backend
        mixed, gates = backend.matmul(x, self._mixed), backend.matmul(x, self._gates, beside=True)
        results = backend.delta_rule(mixed, gates, self._weights, cache, rows.layout)
        return backend.exact_matmul(results, self._output, rows.stream)
