"""A step on a GPU: a graph where one fits, pinned inputs, and one copy back."""

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.transfers import Staging
from lockstep.kernels.interface import Array, Layout, Stream
from lockstep.workers.model.decoder import Decoder, Inputs
from lockstep.workers.step.graphs import Graphs
from lockstep.workers.step.runner import Results, Runner, Wanted

SCATTER_ROWS = 256
"""From here on, the bytes on the wire matter more than the number of collectives."""


class GpuRunner(Runner):
    logits_bytes = 128 << 20  # Each piece reads the whole LM head.

    def __init__(
        self, decoder: Decoder, backend: GpuBackend, graph_sizes: list[int], max_length: int
    ) -> None:
        super().__init__(decoder)
        self.backend, self.graph_sizes, self._max_length = backend, graph_sizes, max_length
        self._graphs: Graphs | None = None
        decoder.scatter_rows = SCATTER_ROWS

    def release(self) -> None:
        """Give back the cache, and the graphs that hold its addresses."""
        self._graphs, self._decoder.caches = None, []
        self.backend.gpu.release_unused()

    def allocate(self, blocks: int) -> None:
        """All ranks must call this together, since graphs hold collectives."""
        gpu, width = self.backend.gpu, -(-self._max_length // self.backend.block_size)
        with gpu.current():
            self.release()
            super().allocate(blocks)
            if self.graph_sizes:
                self._graphs = Graphs(self._decoder, gpu, self.graph_sizes, width)
            gpu.synchronize()

    def eager(self, tokens: NDArray[np.int32], layout: Layout) -> tuple[Array, Stream]:
        staging = Staging(self.backend.gpu, self._decoder.host_inputs(tokens, layout))
        return self._decoder.forward(Inputs.of(staging.send()))

    def forward(self, tokens: NDArray[np.int32], layout: Layout) -> tuple[Array, Stream]:
        replayed = self._graphs and self._graphs.forward(tokens, layout)
        return replayed or self.eager(tokens, layout)

    def _compute(self, tokens: NDArray[np.int32], layout: Layout, wanted: Wanted) -> Results:
        with self.backend.gpu.current(), self.backend.downloads.together():
            return super()._compute(tokens, layout, wanted)
