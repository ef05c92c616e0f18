"""Copies between host and device: pinned, and as few as a step allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.kernels.gpu.device import Gpu

# numpy has no bf16, so on the host it is uint16.
_ON_DEVICE: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(np.uint16): torch.bfloat16,
    np.dtype(np.float32): torch.float32,
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
}
_ON_HOST = {there: here for here, there in _ON_DEVICE.items()}


class Staging:
    """Arrays that lie end to end, in pinned memory and on the device, and go in one copy."""

    def __init__(self, gpu: Gpu, like: Sequence[NDArray[Any]]) -> None:
        # Whole cache lines, so that kernels are compiled for aligned pointers alone.
        self._starts = [0, *accumulate(-(-array.nbytes // 128) * 128 for array in like)]
        self._pinned = gpu.pinned(self._starts[-1])
        self._memory = torch.empty(self._starts[-1], dtype=torch.uint8, device=gpu.where)
        self.host: list[NDArray[Any]] = []
        self.device: list[torch.Tensor] = []
        pinned = self._pinned.numpy()
        for start, array in zip(self._starts, like, strict=False):
            own = slice(start, start + array.nbytes)
            self.host.append(pinned[own].view(array.dtype).reshape(array.shape))
            self.host[-1][...] = array
            self.device.append(self._memory[own].view(_ON_DEVICE[array.dtype]).view(array.shape))

    def send(self, last_rows: int | None = None) -> list[torch.Tensor]:
        """Start the copy. Of the last array, only `last_rows` need go."""
        end = self._starts[-2] + self.host[-1][:last_rows].nbytes
        self._memory[:end].copy_(self._pinned[:end], non_blocking=True)
        return self.device


class Downloads:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._waiting: list[tuple[torch.Tensor, NDArray[Any]]] | None = None

    def get(self, values: torch.Tensor) -> NDArray[Any]:
        result = np.empty(values.shape, _ON_HOST[values.dtype])
        if self._waiting is None:
            self._fill([(values, result)])
        else:
            self._waiting.append((values, result))
        return result

    @contextmanager
    def together(self) -> Iterator[None]:
        """The arrays that `get` returns in here are filled at the end, by a single copy."""
        self._waiting = []
        try:
            yield
            self._fill(self._waiting)
        finally:
            self._waiting = None

    def _fill(self, wanted: list[tuple[torch.Tensor, NDArray[Any]]]) -> None:
        joined = torch.cat([values.contiguous().view(-1).view(torch.uint8) for values, _ in wanted])
        pinned = self._gpu.pinned(len(joined))
        pinned.copy_(joined, non_blocking=True)
        self._gpu.synchronize()
        left = pinned.numpy()
        for _, result in wanted:
            result.reshape(-1).view(np.uint8)[:] = left[: result.nbytes]
            left = left[result.nbytes :]
