"""A step on a GPU: a graph where one fits, pinned inputs, and one copy back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.kernels.gpu import rowwise
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.transfers import Staging
from lockstep.kernels.interface import Array, Layout, Stream
from lockstep.kernels.sampling import SampleBatch
from lockstep.workers.model.cache.placement import Placement
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.step.graphs import Feed, Graphs
from lockstep.workers.step.runner import Runner
from lockstep.workers.step.work import StepWork

SCATTER_ROWS = 256
"""From here on, the bytes on the wire matter more than the number of collectives."""

NARROW_ROWS = 513
"""More than any graph has, since a narrow step waits for the device."""


class GpuRunner(Runner):
    logits_bytes = 128 << 20  # Each piece reads the whole LM head.
    overlaps = True

    def __init__(
        self, decoder: Decoder, backend: GpuBackend, graph_sizes: list[int], max_length: int
    ) -> None:
        super().__init__(decoder)
        self.backend, self.graph_sizes, self._max_length = backend, graph_sizes, max_length
        self._graphs: Graphs | None = None
        self._feed: Feed | None = None  # while a step is launched
        decoder.scatter_rows, decoder.narrow_rows = SCATTER_ROWS, NARROW_ROWS

    def release(self) -> None:
        self._graphs = None
        super().release()
        self.backend.release_unused()

    def on_device(self) -> AbstractContextManager[object]:
        return self.backend.gpu.current()

    def allocate(self, pages: int) -> None:
        """All ranks must call this together, since graphs hold collectives."""
        gpu = self.backend.gpu
        with gpu.current():
            self.release()
            super().allocate(pages)
            if self.graph_sizes:
                self._graphs = Graphs(self._decoder, gpu, self.graph_sizes, self._max_length)
            gpu.synchronize()

    def eager(
        self, tokens: NDArray[np.int32], layout: Layout | Placement, handed: Array | None = None
    ) -> tuple[Array, Stream]:
        on_host = self._decoder.host_inputs(tokens, layout)
        inputs = on_host.like(Staging(self.backend.gpu, on_host.arrays).send(), handed)
        if self._feed:
            self._feed.into(inputs)
        return self._decoder.forward(inputs)

    def forward(
        self, tokens: NDArray[np.int32], layout: Layout | Placement, handed: Array | None = None
    ) -> tuple[Array, Stream]:
        layout = self._decoder.placed(layout)
        if graph := self._graphs and self._graphs.fitting(layout):
            return graph.forward(tokens, layout, handed, self._feed)
        return self.eager(tokens, layout, handed)

    def _sample_words(self, logits: Array, batch: SampleBatch, most: int) -> Array:
        digests = rowwise.digests(logits).view(torch.int32).view(-1, 2)
        return torch.cat([digests, self.backend.sample_words(logits, batch, most)], 1)

    @contextmanager
    def _launching(self, work: StepWork) -> Iterator[None]:
        gpu, last = self.backend.gpu, self._under_way
        with gpu.current(), self.backend.downloads.together() as work.arrival:
            if last and work.fed:
                drawn = torch.cat([samples.on_device for _, samples, _ in last.pieces])
                self._feed = Feed(gpu, *work.feed_from(last), drawn)
            try:
                yield
            finally:
                self._feed = None
