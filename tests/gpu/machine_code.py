"""Runs the backend's own launches through Triton's compiler, for a GPU that is not there.

Only child processes import this.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import triton

from lockstep.cluster.doctor.full.rehearsal import start_dry_run
from lockstep.cluster.doctor.full.steps.binaries import one_layer
from lockstep.kernels.checks.known_answer import _sample_batch
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.simulated.dry_run import CHIPS, recording
from lockstep.workers.step.graphs import padding


@dataclass(frozen=True)
class Compiled:
    kernel: str
    constants: dict
    fusion: bool
    shared: int
    stack: int
    warnings: list
    ptx: str
    ir: str  # after layouts are chosen

    def __repr__(self):
        return f"{self.kernel} {self.constants}"


def _compile(binary):
    compiled, warnings = binary.compile()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    facts, stack = compiled.metadata, int(re.search(r"STACK:(\d+)", usage)[1])
    return Compiled(
        *(binary.kernel, binary.constants, facts.enable_fp_fusion, facts.shared, stack, warnings),
        *(compiled.asm["ptx"], compiled.asm["ttgir"]),
    )


def launches(architecture, work):
    """Every distinct binary that `work(backend)` would launch, by its key."""
    start_dry_run(CHIPS[architecture])

    def within_limits(function, *args, grid, run=triton.JITFunction.run, **options):
        assert min(grid) > 0 and grid[0] < 1 << 31 and max(grid[1:], default=0) < 1 << 16, grid
        return run(function, *args, grid=grid, **options)

    with recording() as found, mock.patch.object(triton.JITFunction, "run", within_limits):
        work(GpuBackend(Gpu(0)))
    return found


def binaries(architecture, work):
    return [_compile(binary) for binary in launches(architecture, work).values()]


def serve(backend, spec, ranks, steps):
    """The last rank's launches for steps of the given rows, sequences and blocks a sequence."""
    decoder = one_layer(backend, spec, ranks)
    decoder.allocate(4096)
    for rows, sequences, blocks in steps:
        hidden, _ = decoder.forward(decoder.inputs(*padding(rows, sequences, blocks)))
        logits = decoder.logits(hidden[:sequences])
        backend.sample(logits, _sample_batch(sequences))
        backend.digests(hidden), backend.digests(logits)
