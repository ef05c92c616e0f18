"""How a step's exact sums cross a `TorchGroup`: in 32 bits where they fit, to the same totals."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import narrow
from lockstep.kernels.interface import Array, Backend
from lockstep.kernels.narrow import Packing
from lockstep.workers.collectives import TorchGroup

WIDE_STEPS = 64
"""A block whose side buffer filled sends 64 bits for this many large steps. Without that, a model
or a stream of requests that always fills it would have every large step run twice."""

MOST_SUMS = 1 << 30
"""In one block of a narrow step, since a side buffer has 32-bit indices."""


def _kernels(sums: Array) -> ModuleType:
    if isinstance(sums, np.ndarray):
        return narrow
    from lockstep.kernels.gpu import narrow as on_gpu

    return on_gpu


def _read_now(backend: Any, values: Array) -> NDArray[Any]:
    """Within a step, a GPU's `download` would arrive only at the step's end."""
    if isinstance(values, np.ndarray):
        return values
    from lockstep.kernels.gpu.transfers import Downloads

    return Downloads(backend.gpu).get(values)


class NarrowWire:
    """All ranks make the same calls, and so keep the same state.

    A step calls `begin`, sums each block once, and may use those sums only if `complete` says so.
    """

    def __init__(self, group: TorchGroup, backend: Backend, blocks: int) -> None:
        self._group, self._backend = group, backend
        self._wide_for = np.zeros(blocks, np.int64)
        self._counts: Array = None  # this rank's large parts, for each block and piece
        self._room = 0

    def forget(self) -> None:
        """Every block starts narrow again."""
        self._wide_for[:] = 0

    def begin(self) -> None:
        shape = len(self._wide_for), self._group.size
        self._counts = self._backend.upload(np.zeros(shape, np.int32))

    def all_reduce(self, sums: Array, block: int) -> None:
        if self._wide_for[block]:
            self._group.all_reduce(sums)
            return
        words, packing = self._narrow(sums, block, 1)
        self._group.all_reduce(words)
        _kernels(sums).widen(words, packing, sums)

    def reduce_scatter(self, sums: Array, block: int) -> Array:
        """It may overwrite `sums`."""
        if self._wide_for[block]:
            return self._group.reduce_scatter(sums)
        words, packing = self._narrow(sums, block, self._group.size)
        rows = self._group.own_rows(len(sums))
        own = sums[: rows.stop - rows.start]
        _kernels(sums).widen(self._group.reduce_scatter(words), packing, own)
        return own

    def _narrow(self, sums: Array, block: int, pieces: int) -> tuple[Array, Packing]:
        rows, width = sums.shape
        packing = Packing(rows, width, self._group.rank, self._group.size, pieces)
        self._room = packing.room
        return _kernels(sums).narrow(sums, packing, self._counts[block]), packing

    def complete(self, before_wait: Callable[[], None] | None = None) -> bool:
        """Whether every rank had room for all of its large parts. This waits for the device."""
        filled = (self._counts > self._room).sum(1)
        self._group.all_reduce(filled)
        if before_wait:
            before_wait()
        filled = _read_now(self._backend, filled) > 0
        self._wide_for = np.where(filled, WIDE_STEPS, np.maximum(self._wide_for - 1, 0))
        return not filled.any()
