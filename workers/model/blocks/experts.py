"""A mixture of experts: a router chooses a few gated MLPs for each row, and weighs them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.experts import MOST_CHOSEN, MOST_EXPERTS, Clamp, ExpertWeights, Router
from lockstep.kernels.grid import GROUP
from lockstep.kernels.interface import Array, Experts
from lockstep.workers.model.blocks.block import (
    Block,
    BlockShard,
    Part,
    Reader,
    Rows,
    bytes_of,
    column_parallel,
    column_slices,
    dealt,
    elements_of,
    norms,
    row_parallel,
)
from lockstep.workers.model.blocks.gated_mlp import read_activation
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import Mixture, ModelError, ModelSpec

_NORM, _ROUTER = "post_attention_layernorm", "mlp.gate"
_SHARED, _SHARED_GATE = "mlp.shared_expert", "mlp.shared_expert_gate"
CORRECTION = f"{_ROUTER}.e_score_correction_bias"
"""It is not rounded to bf16: its values are large and close together."""


def _read_groups(fields: Fields, experts: int) -> tuple[int, int]:
    groups = fields.integer("n_group")
    if experts % groups or groups > max(experts // 2, 1):
        raise ModelError(
            f"config.json's n_group is {groups}, which does not divide {experts} experts into "
            "equal groups of at least 2"
        )
    kept = fields.at_most("topk_group", groups, "n_group is")
    return (1, 1) if kept == groups else (groups, kept)


def _read_mixture(fields: Fields) -> Mixture:
    experts = fields.at_most("num_experts", MOST_EXPERTS)
    groups, kept = _read_groups(fields, experts)
    fields.at_most("num_experts_per_tok", MOST_CHOSEN)
    among = "the number of experts is" if groups == 1 else "the best topk_group groups hold only"
    chosen = fields.at_most("num_experts_per_tok", experts // groups * kept, among)
    inner, shared_size = fields.even("moe_intermediate_size"), 0
    shared: Any = "none"
    if fields.get("shared_expert_intermediate_size") is not None:
        shared, shared_size = "gated", fields.even("shared_expert_intermediate_size")
    elif fields.get("n_shared_experts") is not None:
        shared, shared_size = "plain", inner * fields.integer("n_shared_experts")
    weighing = fields.flag("norm_topk_prob"), fields.number("routed_scaling_factor")
    router = Router(experts, chosen, fields.get("scoring_func"), *weighing, groups, kept, shared)
    clamp = None
    if fields.get("swiglu_limit") is not None or fields.get("swiglu_alpha") is not None:
        clamp = Clamp(fields.number("swiglu_limit"), fields.number("swiglu_alpha"))
    return Mixture(router, inner, shared_size, clamp)


def _mixture(spec: ModelSpec) -> Mixture:
    assert spec.mixture is not None
    return spec.mixture


def _expert(number: int) -> str:
    return f"mlp.experts.{number}"


class ExpertsShard(BlockShard):
    """A slice is a run of the inner columns of every expert.

    The shared expert has slices of its own, of which a rank may hold none.
    """

    name = "expert"

    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(spec, rank, ranks)
        self.mixture = mixture = _mixture(spec)
        self.experts, self.borders = range(mixture.router.experts), self.own
        shared = column_slices(mixture.shared_size, GROUP) if mixture.shared_size else [0]
        self.shared_borders = dealt(shared, rank, ranks)

    @staticmethod
    def read(fields: Fields) -> dict[str, Any]:
        return {
            "mixture": _read_mixture(fields),
            "activation": read_activation(fields),
            "mlp_bias": fields.flag("mlp_bias"),
        }

    @staticmethod
    def slices(spec: ModelSpec) -> list[int]:
        return column_slices(_mixture(spec).inner_size, GROUP)

    def _mlp(self, module: str, inner: int, borders: Sequence[int]) -> dict[str, Part]:
        hidden, own, bias = (
            self.spec.hidden_size,
            slice(borders[0], borders[-1]),
            self.spec.mlp_bias,
        )
        return (
            column_parallel(f"{module}.gate_proj", (inner, hidden), own, bias)
            | column_parallel(f"{module}.up_proj", (inner, hidden), own, bias)
            | row_parallel(f"{module}.down_proj", (hidden, inner), borders, bias and not own.start)
        )

    def _routed(self, number: int) -> dict[str, Part]:
        return self._mlp(_expert(number), self.mixture.inner_size, self.borders)

    def _norms(self) -> dict[str, Part]:
        return norms(self.spec.hidden_size, _NORM)

    def routers_norm(self, reader: Reader) -> NDArray[np.float32]:
        return reader.whole_norm(_NORM)

    def _for_every_row(self) -> dict[str, Part]:
        hidden, router = self.spec.hidden_size, self.mixture.router
        parts = self._norms() | {f"{_ROUTER}.weight": Part((router.experts, hidden))}
        if self.spec.mlp_bias:
            parts[f"{_ROUTER}.bias"] = Part((router.experts,))
        if router.scoring == "sigmoid":
            parts[CORRECTION] = Part((router.experts,))
        if router.shared == "gated":
            parts[f"{_SHARED_GATE}.weight"] = Part((1, hidden))
        if len(self.shared_borders) > 1:
            parts |= self._mlp(_SHARED, self.mixture.shared_size, self.shared_borders)
        return parts

    def parts(self) -> dict[str, Part]:
        parts = self._for_every_row()
        for number in self.experts:
            parts |= self._routed(number)
        return parts

    def _elements_with(self, experts: int) -> int:
        return elements_of(self._for_every_row()) + experts * elements_of(self._routed(0))

    @cached_property
    def elements(self) -> int:
        return self._elements_with(len(self.experts))

    @cached_property
    def active_elements(self) -> int:
        return self._elements_with(min(len(self.experts), self.mixture.router.chosen))

    def weight_bytes(self, prefix: str) -> int:
        if not self.spec.is_quantised:
            return 2 * self.elements
        routed = len(self.experts) * bytes_of(self._routed(0), self.spec, prefix)
        return bytes_of(self._for_every_row(), self.spec, prefix) + routed

    def load(self, reader: Reader, layer: int) -> "ExpertBlock":
        return ExpertBlock(self, reader)


class WholeExpertsShard(ExpertsShard):
    """With `enable_expert_parallel`, ranks are dealt experts, each with all of its slices."""

    name, pieces = "mixture", "experts"

    def __init__(self, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(spec, rank, ranks)
        self.experts, self.borders = range(self.own[0], self.own[-1]), ExpertsShard.slices(spec)

    @staticmethod
    def slices(spec: ModelSpec) -> list[int]:
        return list(range(_mixture(spec).router.experts + 1))


def _load_experts(
    spec: ModelSpec, reader: Reader, modules: list[str], first: int, borders: list[int]
) -> Experts:
    def weights(name: str) -> list[Any]:
        return [reader.weight(f"{module}.{name}") for module in modules]

    def biases(*names: str) -> Any:
        each = [reader.bias(*(f"{module}.{name}" for name in names)) for module in modules]
        return None if each[0] is None else np.array(each)

    held = ExpertWeights(
        first,
        borders,
        weights("gate_proj"),
        weights("up_proj"),
        weights("down_proj"),
        _mixture(spec).clamp or spec.activation,
        biases("gate_proj", "up_proj"),
        biases("down_proj"),
    )
    return reader.backend.experts(held)


class ExpertBlock(Block):
    def __init__(self, shard: ExpertsShard, reader: Reader) -> None:
        spec, backend, ids = shard.spec, reader.backend, shard.experts
        self._router = router = shard.mixture.router
        self.norm = backend.upload(shard.routers_norm(reader))
        gates = [_ROUTER, _SHARED_GATE] if router.shared == "gated" else [_ROUTER]
        self._logits = backend.matrix([reader.weight(g) for g in gates], reader.bias(_ROUTER))
        self._correction = None
        if router.scoring == "sigmoid":
            self._correction = backend.upload(bf16.as_float32(reader.whole(CORRECTION)))
        self._held = [_load_experts(spec, reader, [*map(_expert, ids)], ids.start, shard.borders)]
        if len(borders := shard.shared_borders) > 1:
            self._held.append(_load_experts(spec, reader, [_SHARED], router.experts, borders))

    def forward(self, rows: Rows, x: Array, cache: Array) -> Array:
        backend, stream = rows.backend, rows.stream
        logits = backend.matmul(x, self._logits)
        routes = backend.route(logits, self._router, self._correction, stream, rows.layout)
        return backend.expert_sums(x, self._held, routes, stream)
