"""CUDA graphs of the forward pass, at padded sizes that every rank picks alike."""

from bisect import bisect_left
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.transfers import Staging
from lockstep.kernels.interface import Array, Layout, Stream
from lockstep.workers.model.decoder import Decoder, Inputs

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 513, 32))


def graph_sizes(most_rows: int) -> list[int]:
    return list(_SIZES[: bisect_left(_SIZES, most_rows) + 1])


def padding(rows: int, sequences: int, table_width: int) -> tuple[NDArray[np.int32], Layout]:
    """Rows that belong to no sequence. They neither read nor write the cache."""
    zeros, tables = np.zeros(rows, np.int32), np.zeros((sequences, table_width), np.int32)
    return zeros, Layout(np.zeros(sequences + 1, np.int32), zeros, zeros - 1, tables)


class _Graph:
    def __init__(self, decoder: Decoder, gpu: Gpu, pool: object, rows: int, width: int) -> None:
        self._decoder = decoder
        self._staging = Staging(gpu, decoder.host_inputs(*padding(rows, rows, width)))
        forward = partial(decoder.forward, Inputs.of(self._staging.send()))
        forward()  # Kernels compile and NCCL connects on first use, and neither can be captured.
        self._replay, (self._hidden, self._stream) = gpu.capture(forward, pool)

    def forward(self, tokens: NDArray[np.int32], layout: Layout) -> tuple[Array, Stream]:
        # The last step ended with a wait for the device, so its pinned inputs are free.
        rows, (sequences, width) = len(tokens), layout.tables.shape
        *lists, tables = self._staging.host
        for padded, values in zip(lists, self._decoder.host_inputs(tokens, layout), strict=False):
            padded[: len(values)] = values
        starts, positions, slots = lists[-3:]
        starts[sequences:], positions[rows:], slots[rows:] = rows, 0, -1
        tables[:sequences, :width] = layout.tables
        self._staging.send(sequences)
        self._replay()
        whole = self._stream
        stream = Stream(whole.residual[:rows], whole.flags[:rows], whole.checksums[:rows])
        return self._hidden[:rows], stream


class Graphs:
    """A graph serves any step with few enough rows: decode, drafts or a short chunk of a prompt.

    They share their working memory, so a step's results last until the next step.
    """

    def __init__(self, decoder: Decoder, gpu: Gpu, sizes: list[int], table_width: int) -> None:
        self._sizes, self._width, pool = sizes, table_width, gpu.graph_pool()
        # The largest first, so that the others fit in the memory that it leaves in the pool.
        self._graphs = [_Graph(decoder, gpu, pool, rows, table_width) for rows in sizes[::-1]][::-1]

    def forward(self, tokens: NDArray[np.int32], layout: Layout) -> tuple[Array, Stream] | None:
        nth = bisect_left(self._sizes, len(tokens))
        if nth == len(self._sizes) or layout.tables.shape[1] > self._width:
            return None
        return self._graphs[nth].forward(tokens, layout)
