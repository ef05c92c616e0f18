"""What the doctor's processes do. Each function yields its results as it has them."""

import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.cluster.doctor.processes import Place
from lockstep.kernels import host
from lockstep.kernels.checks import known_answer
from lockstep.kernels.checks.accuracy import check_accuracy
from lockstep.kernels.checks.findings import Finding, failures, same_bits
from lockstep.kernels.checks.invariance import check_invariance
from lockstep.kernels.checks.speed import Ceiling, Sizes, cases, wall_seconds
from lockstep.kernels.interface import Backend
from lockstep.workers.collectives import Group, TorchGroup
from lockstep.workers.startup.probe import Probe
from lockstep.workers.startup.sizing import in_units
from lockstep.workers.worker import Worker, WorkerSetup

_CPU_SIZES = Sizes(rows=96, requests=8, context=1024)


@dataclass(frozen=True)
class Timing:
    kernel: str
    shape: str
    seconds: float
    share: float
    limit: str


def _processor(backend: Any) -> str:
    name = platform.machine()
    with suppress(OSError):
        found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        name = found[1] if found else name
    return f"{name}, {host.cores()} cores, {backend.isa}, {in_units(host.free_memory())} free"


def examine_kernels(place: Place) -> Iterator[Any]:
    backend, notes = place.backend(), []
    hardware = backend.gpu.describe() if place.on_gpu else _processor(backend)
    yield f"{hardware}; device class {backend.device_class}"
    findings = check_accuracy(backend)
    plain = backend.plain() if place.on_gpu else backend
    invariance = check_invariance(backend, plain)
    if not place.on_gpu:
        answer, known = known_answer.answer(backend), known_answer.CPU_ANSWER
        detail = f"answer {answer[:8]}, and {known[:8]} is known"
        findings.append(Finding("all kernels' bits", answer == known, detail))
    elif failed := failures(invariance):
        notes.append(f"Bits depend on the tile here, so one tile must serve all steps ({failed}).")
        invariance = check_invariance(plain, plain)
    yield findings + invariance, notes


def check_collectives(backend: Backend, group: Group) -> list[Finding]:
    """With integers that no float holds, and rows that the ranks do not divide."""
    rows = group.size**2 + 1
    given = [
        (np.arange(rows * 33) * (r + 3) - (1 << 57)).reshape(rows, -1) for r in range(group.size)
    ]
    total, up, down = np.sum(given, 0), backend.upload, backend.download
    sums = up(given[group.rank].copy())
    group.all_reduce(sums)
    gathered = down(group.all_gather(up(given[group.rank])))
    findings = [
        same_bits("collective: all-reduce", (down(sums), total)),
        same_bits("collective: all-gather", (gathered, np.stack(given))),
    ]
    if isinstance(group, TorchGroup):
        scattered = group.gather_rows(group.reduce_scatter(up(given[group.rank])), rows)
        findings.append(same_bits("collective: reduce-scatter", (down(scattered), total)))
    return findings


def examine_model(place: Place, setup: WorkerSetup) -> Iterator[Any]:
    group = place.join()
    yield check_collectives(place.backend(), group)
    worker: Any = Worker(setup, group, place.seat())
    decoder, probe = worker.decoder, Probe(worker.decoder, setup.max_length)
    worker.allocate(probe.blocks)
    if place.on_gpu:
        from lockstep.workers.startup.gpu_start import check_model

        trace, formulas, ways = check_model(decoder, worker.runner, probe)
        yield trace, formulas + ways
    else:
        wanted = probe.trace(worker.runner.forward)
        yield wanted, probe.compare(wanted, worker.runner.forward, None)


def _cpu_ceiling() -> Ceiling:
    matrix = np.ones((8192, 8192), np.float32)
    square = matrix[:1536, :1536].copy()
    return Ceiling(
        matrix.nbytes / wall_seconds(lambda: matrix @ matrix[0]),
        2 * len(square) ** 3 / wall_seconds(lambda: square @ square.T.copy()),
    )


def time_kernels(place: Place, sizes: Sizes | None = None) -> Iterator[Any]:
    backend = place.backend()
    if place.on_gpu:
        from lockstep.kernels.checks.gpu_ceiling import measure_ceiling

        sizes = sizes or Sizes()
        ceiling, by = measure_ceiling(backend.gpu, 2 * sizes.hidden), "a copy and cuBLAS"
    else:
        sizes = sizes or _CPU_SIZES
        ceiling, by = _cpu_ceiling(), "numpy's float32 BLAS"
    yield f"The ceiling, by {by}: {ceiling}."
    for case in cases(backend, sizes):
        clock = backend.gpu.seconds if place.on_gpu and not case.waits else wall_seconds
        seconds = clock(case.run)
        share, limit = ceiling.share(case.bytes, case.operations, seconds)
        yield Timing(case.kernel, case.shape, seconds, share, limit)
