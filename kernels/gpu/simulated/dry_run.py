"""A GPU that computes nothing, on which a program shows which binaries it would launch.

Tensors are torch's meta tensors, which have no memory, and every download gives zeros. The
binaries can then be compiled into Triton's cache, in any process and without the GPU.
"""

import contextlib
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from triton.backends.compiler import GPUTarget

from lockstep.kernels.gpu import grids
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.simulated.stand_in import StandInGpu, replace_gpus
from lockstep.kernels.gpu.transfers import Arrival
from lockstep.kernels.interface import Stored

T = TypeVar("T")


@dataclass(frozen=True)
class Chip:
    """What decides the binaries, besides the model and the step."""

    architecture: int
    processors: int
    shared_memory: int  # bytes that one program may have


CHIPS = {
    chip.architecture: chip
    for chip in (
        Chip(80, 108, 163 << 10),  # A100
        Chip(89, 142, 99 << 10),  # L40S
        Chip(90, 132, 227 << 10),  # H100
        Chip(100, 148, 227 << 10),  # B200
    )
}


@dataclass(frozen=True)
class Binary:
    """A kernel with its constants and options, before compilation."""

    module: str
    kernel: str
    specialization: str = field(repr=False)  # as Triton serialises it

    def _function(self) -> Any:
        return getattr(import_module(self.module), self.kernel)

    @property
    def constants(self) -> dict[str, Any]:
        """An argument that is left out has the value `None`."""
        data, names = json.loads(self.specialization), self._function().arg_names
        keys = [names[at] for [at] in data["constant_keys"]]
        return dict(zip(keys, data["constant_vals"], strict=True))

    def __str__(self) -> str:
        given = (f"{name}={value}" for name, value in self.constants.items() if value is not None)
        return f"{self.kernel}({', '.join(given)})"

    def compile(self) -> tuple[Any, list[str]]:
        """Triton's compiled kernel, and what ptxas warned of unless the cache had it."""
        function = self._function()
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compiled = function.preload(self.specialization)
        function.device_caches.clear()  # So that `recording` sees it again.
        return compiled, re.findall(r".*\(C\d{4}\).*", log.getvalue())


class _DryGpu(StandInGpu):
    name, where, total = "dry run", torch.device("meta"), 80 << 30

    def __init__(self, chip: Chip) -> None:
        super().__init__()
        vars(self).update(vars(chip))

    def capture(self, work: Callable[[], T], pool: object) -> tuple[Callable[[], None], T]:
        return lambda: None, work()


class _Driver:
    def __init__(self, architecture: int) -> None:
        self.get_current_device = lambda: architecture  # Triton keeps its state by device.
        self.get_current_stream = lambda _: 0
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)


def _to_device(gpu: object, piece: Stored) -> torch.Tensor:
    """Without reading the weights."""
    return torch.empty(piece.shape, dtype=torch.from_numpy(piece[:0].copy()).dtype, device="meta")


def _upload(self: GpuBackend, values: NDArray[Any], real: Any = GpuBackend.upload) -> Any:
    uploaded = real(self, values)
    if values.dtype == np.int32:
        uploaded.tolist = values.tolist  # A meta tensor has no values of its own.
    return uploaded


def _arrive(arrival: Arrival, gpu: Any, real: Any = Arrival.start) -> None:
    while arrival.wanted:
        arrival.wanted.pop()[1].fill(0)
    real(arrival, gpu)


def install(chip: Chip, gpus: int = 1) -> None:
    replace_gpus(lambda: _DryGpu(chip), gpus)
    triton.runtime.driver.set_active(_Driver(chip.architecture))
    triton.knobs.nvidia.dump_ptxas_log = True
    backend: Any = GpuBackend
    arrival: Any = Arrival
    backend.upload, arrival.start = _upload, _arrive
    vars(grids)["to_device"] = _to_device


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Binary]]:
    """In here, a launch only notes its binary, under Triton's key for it."""
    found: dict[str, Binary] = {}

    def note(key: str, fn: Any, compile: dict[str, Any], **_: object) -> bool:
        found.setdefault(fn.name + key, Binary(fn.module, fn.name, compile["specialization_data"]))
        return True  # Triton then neither compiles nor launches.

    triton.knobs.runtime.jit_cache_hook = note
    try:
        yield found
    finally:
        triton.knobs.runtime.jit_cache_hook = None
