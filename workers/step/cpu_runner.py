"""A step on a CPU. Python's part of a small one is recorded once, and then replayed natively."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.cpu.backend import CpuBackend
from lockstep.kernels.interface import Array, Stream
from lockstep.workers.model.cache.placement import Placement
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.step.runner import Runner
from lockstep.workers.step.work import StepWork

_MOST_ROWS = 64  # Past this, the calls cost next to nothing beside their work.
_MOST_RECORDINGS = 16


@dataclass(frozen=True, slots=True)
class _Recording:
    inputs: list[Array]
    replay: Callable[[], None]
    results: tuple[Array, Stream]  # They last until the next step.


class CpuRunner(Runner):
    """Its group's collectives must be native, as a recording holds no Python."""

    def __init__(self, decoder: Decoder, backend: CpuBackend) -> None:
        super().__init__(decoder)
        self._cpu = backend
        self._recordings: dict[tuple[object, ...], _Recording] = {}

    def allocate(self, pages: int) -> None:
        self._recordings = {}  # They hold the old cache.
        super().allocate(pages)

    def release(self) -> None:
        self._recordings = {}
        super().release()

    def forward(
        self, tokens: NDArray[np.int32], layout: Placement, handed: Array | None = None
    ) -> tuple[Array, Stream]:
        if len(tokens) > _MOST_ROWS:
            return super().forward(tokens, layout, handed)
        decoder, sizes = self._decoder, (len(tokens), *(own.tables.shape for own in layout.layouts))
        inputs = decoder.inputs(tokens, layout, handed)
        stream = decoder.embed(inputs)
        arrays = [*inputs.arrays, stream.residual, stream.flags, stream.checksums]
        arrays += [] if inputs.embedded is None else [inputs.embedded]
        if recording := self._recordings.pop(sizes, None):
            for kept, new in zip(recording.inputs, arrays, strict=True):
                kept[...] = new
            recording.replay()
        else:
            work = partial(decoder.layers, inputs, stream)
            recording = _Recording(arrays, *self._cpu.record(work))
            if len(self._recordings) == _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        self._recordings[sizes] = recording
        return recording.results

    def _launching(self, work: StepWork) -> AbstractContextManager[None]:
        return self._cpu.reusing_memory()
