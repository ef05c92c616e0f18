"""Runs the backend's own launches through Triton's compiler, for a GPU that is not there.

Only child processes import this. Tensors are torch's meta tensors, which have no memory.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.matmul import GpuMatrix
from lockstep.kernels.known_answer import _sample_batch
from lockstep.workers.decoder import Decoder
from lockstep.workers.graphs import padding
from lockstep.workers.sharding import Shard
from lockstep.workers.weights import load_weights

# Multiprocessors, and the bytes of shared memory that one block may have.
CHIPS = {80: (108, 163 << 10), 89: (128, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10)}


@dataclass(frozen=True)
class Binary:
    kernel: str
    constants: dict
    shared: int
    registers: int
    stack: int
    ptx: str
    ir: str  # after layouts are chosen

    def __repr__(self):
        return f"{self.kernel} {self.constants}"


class _Driver:
    def __init__(self, architecture):
        self.get_current_device = lambda: architecture
        self.get_current_stream = lambda _: 0
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)


class _Chip:
    where = torch.device("meta")

    def __init__(self, architecture):
        self.architecture = architecture
        self.processors, self.shared_memory = CHIPS[architecture]

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)


class _Backend(GpuBackend):
    """It loads no weights and returns no results."""

    def matrix(self, parts, bias=None, outputs=0):
        shape = max(outputs, sum(map(len, parts))), parts[0].shape[1]
        weights = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        return GpuMatrix(weights, None if bias is None else self.upload(bias), shape[0])

    def upload(self, values):
        uploaded = super().upload(values)
        self._constants[uploaded] = values.tolist()
        return uploaded

    def download(self, values):
        return np.zeros(values.shape, f"i{values.element_size()}")


class _Group:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def all_reduce(self, values):
        pass

    def all_gather(self, values):
        return values.new_empty((self.size, *values.shape))


class _Shapes:
    def __init__(self, spec):
        parts = Shard(spec).parts().items()
        self.tensors = {name: np.broadcast_to(np.uint16(0), part.shape) for name, part in parts}


def _describe(compiled, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    sizes = compiled.metadata.shared, registers, stack
    return Binary(compiled.name, constants, *sizes, compiled.asm["ptx"], compiled.asm["ttgir"])


def binaries(architecture, work):
    """Every distinct binary that `work(backend)` would launch."""
    triton.runtime.driver.set_active(_Driver(architecture))
    found, run = {}, triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        assert min(grid) > 0 and grid[0] < 1 << 31 and max(grid[1:], default=0) < 1 << 16, grid
        compiled = run(function, *args, grid=grid, warmup=True, **options)
        absent = [
            name for name, value in zip(function.arg_names, args, strict=False) if value is None
        ]
        found.setdefault(compiled.hash, (compiled, options | dict.fromkeys(absent)))

    triton.JITFunction.run = compile_only
    try:
        work(_Backend(_Chip(architecture)))
    finally:
        triton.JITFunction.run = run
    return [_describe(*entry) for entry in found.values()]


def serve(backend, spec, ranks, steps):
    """The last rank's launches for steps of the given rows, sequences and blocks a sequence."""
    shard = Shard(spec, ranks - 1, ranks)
    weights = load_weights(_Shapes(spec), shard, backend)
    decoder = Decoder(shard, weights, backend, _Group(ranks - 1, ranks), 16)
    decoder.allocate(4096)
    for rows, sequences, blocks in steps:
        hidden, _ = decoder.forward(decoder.inputs(*padding(rows, sequences, blocks)))
        logits = decoder.logits(hidden[:sequences])
        backend.sample(logits, _sample_batch(sequences))
        backend.digests(hidden), backend.digests(logits)
