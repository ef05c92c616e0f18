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

    def __init__(
        self, gpu: Gpu, like: Sequence[NDArray[Any]], twin: "Staging | None" = None
    ) -> None:
        """Twins have the same place on the device, so one can be filled while the other is sent."""
        # Whole cache lines, so that kernels are compiled for aligned pointers alone.
        self._starts = [0, *accumulate(-(-array.nbytes // 128) * 128 for array in like)]
        self._pinned = gpu.pinned(self._starts[-1])
        self._memory: torch.Tensor = (
            twin._memory
            if twin
            else torch.empty(self._starts[-1], dtype=torch.uint8, device=gpu.where)
        )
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


class Arrival:
    """Results on their way to the host, in one copy."""

    def __init__(self) -> None:
        self.wanted: list[tuple[torch.Tensor, NDArray[Any]]] = []

    def start(self, gpu: Gpu) -> None:
        if self.wanted:
            parts = [values.contiguous().view(-1).view(torch.uint8) for values, _ in self.wanted]
            self._pinned = gpu.pinned(sum(map(len, parts)))
            self._pinned.copy_(torch.cat(parts), non_blocking=True)
        self._event = gpu.mark()

    def done(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        """Fill the arrays. It waits for nothing that was launched after the copy."""
        self._event.synchronize()
        at = 0
        for _, result in self.wanted:
            end = at + result.nbytes
            result.reshape(-1).view(np.uint8)[:], at = self._pinned.numpy()[at:end], end


class Downloads:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._arrival: Arrival | None = None

    def get(self, values: torch.Tensor) -> NDArray[Any]:
        if self._arrival is None:
            with self.together() as arrival:
                result = self.get(values)
            arrival.wait()
            return result
        result = np.empty(values.shape, _ON_HOST[values.dtype])
        self._arrival.wanted.append((values, result))
        return result

    @contextmanager
    def together(self) -> Iterator[Arrival]:
        """The arrays that `get` returns in here are empty until the arrival is waited for."""
        self._arrival = arrival = Arrival()
        try:
            yield arrival
            arrival.start(self._gpu)
        finally:
            self._arrival = None
