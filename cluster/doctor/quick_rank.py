"""What the doctor's processes do. Each function yields its results as it has them."""

import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.cluster.doctor.cpu import cpu_name, cpu_worker
from lockstep.cluster.doctor.processes import Place
from lockstep.kernels import host
from lockstep.kernels.checks.extras import EXTRAS, FORMATS
from lockstep.kernels.checks.findings import Finding, failures, same_bits
from lockstep.kernels.checks.speed import Ceiling, Sizes, cases, wall_seconds
from lockstep.kernels.checks.start import check_kernels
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


def _processor(*backends: Any) -> str:
    name = platform.machine()
    with suppress(OSError):
        found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        name = found[1] if found else name
    builds = " and ".join(dict.fromkeys(backend.isa for backend in backends))
    return f"{name}, {host.cores()} cores, {builds}, {in_units(host.free_memory())} free"


def in_arithmetic(version: int, findings: list[Finding]) -> list[Finding]:
    return [replace(found, name=f"arithmetic {version}: {found.name}") for found in findings]


def examine_cpu(place: Place) -> Iterator[Any]:
    first, second = place.backend(1), place.backend(2)
    yield _processor(first, second)
    later = check_kernels(second, extras=EXTRAS + FORMATS)
    yield in_arithmetic(1, check_kernels(first)) + in_arithmetic(2, later), []


def examine_gpu(place: Place) -> Iterator[Any]:
    from lockstep.workers.startup.gpu_start import check_gpu

    backend, notes = place.backend(), []
    yield backend.gpu.describe()
    if failed := failures(findings := check_gpu(backend, EXTRAS + FORMATS)):
        notes.append(f"The tensor cores FAILED ({failed}). Ranks here take float32, checked below.")
        backend.tensor_cores = False
        findings = check_gpu(backend, EXTRAS + FORMATS)
    yield in_arithmetic(2, findings), notes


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
        received = down(group.all_to_all(up(given[group.rank][: group.size])))
        findings.append(
            same_bits("collective: all-to-all", (received, np.stack(given)[:, group.rank]))
        )
    return findings


def examine_model(place: Place, setups: list[WorkerSetup]) -> Iterator[Any]:
    """The collectives' findings, and then each setup's trace and findings."""
    group = place.join()
    yield check_collectives(place.backend(), group)
    for setup in setups:
        worker: Any = Worker(setup, group, place.seat())
        runner, probe = worker.runner, Probe(worker.decoder, setup.max_length)
        worker.allocate(probe.pages)
        eager = runner.eager if place.on_gpu else runner.forward
        graphs = runner.forward if place.on_gpu and runner.graph_sizes else None
        trace = probe.trace(eager)
        yield trace, in_arithmetic(setup.arithmetic, probe.compare(trace, eager, graphs))


def trace_on_cpu(_: Place, setup: WorkerSetup) -> Iterator[Any]:
    yield cpu_name()
    worker = cpu_worker(setup)
    probe = Probe(worker.decoder, setup.max_length)
    worker.allocate(probe.pages)
    yield probe.trace(worker.runner.forward)


def _cpu_ceiling() -> Ceiling:
    matrix = np.ones((8192, 8192), np.float32)
    square = matrix[:1536, :1536].copy()
    return Ceiling(
        matrix.nbytes / wall_seconds(lambda: matrix @ matrix[0]),
        2 * len(square) ** 3 / wall_seconds(lambda: square @ square.T.copy()),
    )


def time_kernels(place: Place, arithmetic: int, sizes: Sizes | None = None) -> Iterator[Any]:
    backend = place.backend(arithmetic)
    if place.on_gpu:
        from lockstep.kernels.checks.gpu_ceiling import measure_ceiling

        sizes = sizes or Sizes()
        ceiling, by = measure_ceiling(backend.gpu, 2 * sizes.hidden), "a copy and cuBLAS"
    else:
        sizes = sizes or _CPU_SIZES
        ceiling, by = _cpu_ceiling(), "numpy's float32 BLAS"
    yield f"In arithmetic {arithmetic}. The ceiling, by {by}: {ceiling}."
    for case in cases(backend, sizes):
        clock = backend.gpu.seconds if place.on_gpu and not case.waits else wall_seconds
        seconds = clock(case.run)
        share, limit = ceiling.share(case.bytes, case.operations, seconds)
        yield Timing(case.kernel, case.shape, seconds, share, limit)
