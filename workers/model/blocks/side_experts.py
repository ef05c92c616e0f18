"""Gemma 4's experts. They read the residual that the layer's MLP read, and join its result."""

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.interface import Array, Joining
from lockstep.workers.model.blocks.block import Part, Reader, Rows, norms
from lockstep.workers.model.blocks.experts import ExpertBlock, ExpertsShard, WholeExpertsShard

_NORM, _POST_NORM = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"
_OUTER_NORM, _SCALE = "post_feedforward_layernorm", "router.scale"
FACTORS = "router.per_expert_scale"


class SideExpertsShard(ExpertsShard):
    def _norms(self) -> dict[str, Part]:
        hidden = self.spec.hidden_size
        scales = {_SCALE: Part((hidden,)), FACTORS: Part((self.mixture.router.experts,))}
        return norms(hidden, _NORM, _POST_NORM, _OUTER_NORM) | scales

    def routers_norm(self, reader: Reader) -> NDArray[np.float32]:
        weight: NDArray[np.float32] = reader.rounded(_SCALE)
        weight /= np.sqrt(np.float32(self.spec.hidden_size))
        return weight

    def load(self, reader: Reader, layer: int) -> "SideExperts":
        return SideExperts(self, reader)


class WholeSideExpertsShard(SideExpertsShard, WholeExpertsShard):
    pass


class SideExperts(ExpertBlock):
    def __init__(self, shard: SideExpertsShard, reader: Reader) -> None:
        super().__init__(shard, reader)
        self._norm, self.post_norm = reader.norm(_NORM), reader.norm(_POST_NORM)
        self._outer_norm, self._eps = reader.norm(_OUTER_NORM), shard.spec.norm_eps
        self._factors = reader.backend.upload(reader.rounded(FACTORS))

    def forward(self, rows: Rows, x: Array, cache: None) -> Array:
        """The router and the experts have norms of their own."""
        backend, stream = rows.backend, rows.stream
        logits = backend.matmul(x, self._logits)
        routes = backend.route(logits, self._router, None, stream, rows.layout, self._factors)
        x = backend.add_norm(stream, self._norm, self._eps)
        return backend.expert_sums(x, self._held, routes, stream)

    def joining(self, rows: Rows) -> Joining:
        return Joining(rows.side, self._outer_norm, self.scale)
