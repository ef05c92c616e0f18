"""CUDA graphs of the forward pass, at padded sizes that every rank picks alike."""

from bisect import bisect_left
from functools import partial
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.transfers import Staging
from lockstep.kernels.interface import Array, Layout, Stream
from lockstep.workers.model.cache.placement import Placement, table_width
from lockstep.workers.model.decoder import Decoder, Inputs

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 513, 32))


def graph_sizes(most_rows: int) -> list[int]:
    return list(_SIZES[: bisect_left(_SIZES, most_rows) + 1])


def padding(rows: int, sequences: int, width: int) -> tuple[NDArray[np.int32], Layout]:
    """Rows that belong to no sequence. They neither read nor write the cache."""
    zeros, tables = np.zeros(rows, np.int32), np.zeros((sequences, width), np.int32)
    return zeros, Layout(np.zeros(sequences + 1, np.int32), zeros, zeros - 1, tables)


class Feed:
    """Tokens that the step before is drawing, which reach this one without leaving the device."""

    def __init__(self, gpu: Gpu, rows: list[int], sources: list[int], drawn: Array) -> None:
        self._rows, taken = Staging(gpu, [np.array(v, np.int64) for v in (rows, sources)]).send()
        self._tokens = drawn.index_select(0, taken)

    def into(self, inputs: Inputs) -> None:
        """The host has put token 0 in those rows."""
        for ids in (inputs.table_rows, inputs.tokens):
            if ids is not None:
                ids.index_add_(0, self._rows, self._tokens)


def _widest(decoder: Decoder, rows: int, max_length: int) -> Inputs:
    """Padding, with tables as wide as a step of so many rows can have."""
    inputs, kinds = decoder.host_inputs(*padding(rows, rows, 1)), decoder.plan.kinds
    paged = [kind for kind in kinds if not kind.recurrent for _ in range(kind.pages)]
    for layout, kind in zip(inputs.layouts[-len(paged) :], paged, strict=True):
        layout.tables = np.zeros((rows, table_width(kind, rows, max_length)), np.int32)
    return inputs


class _Graph:
    def __init__(self, decoder: Decoder, gpu: Gpu, pool: object, rows: int, length: int) -> None:
        self._decoder, blank = decoder, decoder.blank_handover(rows)
        widest = _widest(decoder, rows, length)
        staging = Staging(gpu, widest.arrays)
        self.widths = [layout.tables.shape[1] for layout in widest.layouts]
        # The last step's copy may not have been made yet, but the one before it has.
        self._stagings = cycle([staging, Staging(gpu, widest.arrays, staging)])
        handed = None if blank is None else decoder.backend.upload(blank)
        self._inputs = widest.like(staging.send(), handed)
        forward = partial(decoder.forward, self._inputs)
        forward()  # Kernels compile and NCCL connects on first use, and neither can be captured.
        self._replay, (self._hidden, self._stream) = gpu.capture(forward, pool)

    def forward(
        self, tokens: NDArray[np.int32], layout: Placement, handed: Array | None, feed: Feed | None
    ) -> tuple[Array, Stream]:
        rows, staging = len(tokens), next(self._stagings)
        given = self._decoder.host_inputs(tokens, layout)
        for padded, values in zip(staging.host, given.arrays, strict=True):
            padded[tuple(map(slice, values.shape))] = values
        sequences = len(given.layouts[-1].tables)
        for own in given.like(staging.host).layouts:
            own.starts[sequences:], own.positions[rows:], own.slots[rows:] = rows, 0, -1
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

    def __init__(self, decoder: Decoder, gpu: Gpu, sizes: list[int], max_length: int) -> None:
        self._sizes, pool = sizes, gpu.graph_pool()
        # The largest first, so that the others fit in the memory that it leaves in the pool.
        self._graphs = [_Graph(decoder, gpu, pool, rows, max_length) for rows in sizes[::-1]][::-1]

    def fitting(self, placement: Placement) -> _Graph | None:
        if (nth := bisect_left(self._sizes, len(placement.positions))) == len(self._sizes):
            return None
        pairs = zip(placement.layouts, self._graphs[nth].widths, strict=True)
        return self._graphs[nth] if all(own.tables.shape[1] <= w for own, w in pairs) else None
