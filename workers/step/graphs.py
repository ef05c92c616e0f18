"""CUDA graphs of the forward pass, at padded sizes that every rank picks alike."""

from bisect import bisect_left
from functools import partial
from itertools import cycle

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


class Feed:
    """Tokens that the step before is drawing, which reach this one without leaving the device."""

    def __init__(self, gpu: Gpu, rows: list[int], sources: list[int], drawn: Array) -> None:
        self._rows, taken = Staging(gpu, [np.array(v, np.int64) for v in (rows, sources)]).send()
        self._tokens = drawn.index_select(0, taken)

    def into(self, inputs: Inputs) -> None:
        """The host has put token 0 in those rows."""
        inputs.table_rows.index_add_(0, self._rows, self._tokens)


class _Graph:
    def __init__(self, decoder: Decoder, gpu: Gpu, pool: object, rows: int, width: int) -> None:
        self._decoder, blank = decoder, decoder.blank_handover(rows)
        like = decoder.host_inputs(*padding(rows, rows, width))
        staging = Staging(gpu, like)
        # The last step's copy may not have been made yet, but the one before it has.
        self._stagings = cycle([staging, Staging(gpu, like, staging)])
        handed = None if blank is None else decoder.backend.upload(blank)
        self._inputs = Inputs.of(staging.send(), handed)
        forward = partial(decoder.forward, self._inputs)
        forward()  # Kernels compile and NCCL connects on first use, and neither can be captured.
        self._replay, (self._hidden, self._stream) = gpu.capture(forward, pool)

    def forward(
        self, tokens: NDArray[np.int32], layout: Layout, handed: Array | None, feed: Feed | None
    ) -> tuple[Array, Stream]:
        rows, (sequences, width), staging = len(tokens), layout.tables.shape, next(self._stagings)
        *lists, tables = staging.host
        for padded, values in zip(lists, self._decoder.host_inputs(tokens, layout), strict=False):
            padded[: len(values)] = values
        starts, positions, slots = lists[-3:]
        starts[sequences:], positions[rows:], slots[rows:] = rows, 0, -1
        tables[:sequences, :width] = layout.tables
        staging.send(sequences)
        if feed:
            feed.into(self._inputs)
        if self._inputs.handed is not None:
            self._inputs.handed[:rows] = handed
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

    def fitting(self, layout: Layout) -> _Graph | None:
        nth = bisect_left(self._sizes, len(layout.positions))
        fits = nth < len(self._sizes) and layout.tables.shape[1] <= self._width
        return self._graphs[nth] if fits else None
