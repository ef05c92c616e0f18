"""The kernels for a trainer's device, and its tensors as their arrays."""

import functools
from typing import Any

import numpy as np
import torch

from lockstep.kernels.checks.extras import Extra
from lockstep.kernels.interface import Array
from lockstep.workers.model.spec import ModelError
from lockstep.workers.worker import Seat, open_backend


@functools.cache
def _backend(device: torch.device, threads: int, extras: tuple[Extra, ...]) -> Any:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return open_backend(Seat(gpu=device.index), 2, extras)
    if device.type != "cpu":
        raise ModelError(f"Lockstep computes on CPUs and NVIDIA GPUs, and this is on {device}")
    from lockstep.kernels.cpu.backend import CpuBackend
    from lockstep.workers.startup.cpu_start import checked

    # Weights in 12 bits would not repay their packing, which each update repeats.
    return checked(CpuBackend(threads, arithmetic=2, compact_share=0), extras)


def backend_for(device: torch.device, extras: tuple[Extra, ...] = ()) -> Any:
    """Its kernels have passed their test. Only one thread may use it at a time."""
    return _backend(device, torch.get_num_threads() * (device.type == "cpu"), extras)


def as_array(backend: Any, tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().contiguous()
    return tensor if hasattr(backend, "gpu") else tensor.numpy()


def content_digest(backend: Any, tensor: torch.Tensor) -> bytes:
    """Of its bytes. torch's own count of changes misses those that go through `.data`."""
    raw = tensor.detach().reshape(-1).view(torch.uint8)
    if len(raw) % 4 or raw.storage_offset() % 4:
        raw = torch.nn.functional.pad(raw, (0, -len(raw) % 4)).clone()
    words = raw.view(torch.int32)
    rows = len(tensor) if tensor.ndim > 1 and len(words) >= 1 << 30 else 1
    return np.asarray(backend.digests(as_array(backend, words.view(rows, -1)))).tobytes()
