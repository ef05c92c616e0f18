"""The quick check of this host, on either device: its kernels, the promise and a collective."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from lockstep.cluster.devices import local_device
from lockstep.cluster.doctor.processes import RankFailedError, in_processes
from lockstep.cluster.doctor.quick_rank import (
    Timing,
    examine_kernels,
    examine_model,
    time_kernels,
)
from lockstep.cluster.model import find_model
from lockstep.cluster.settings import Settings
from lockstep.kernels.checks.findings import Finding, same_bits
from lockstep.workers.loading.synthetic import SMALL, MadeUpWeights
from lockstep.workers.model.sharding import check_ranks
from lockstep.workers.startup.sizing import DoesNotFitError
from lockstep.workers.worker import WorkerSetup

_PACKAGES = ("lockstep-serve", "numpy", "torch", "triton", "transformers", "ray")
_LENGTH = 600  # more than one segment of attention on every backend


@dataclass
class Section:
    title: str
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)


def _in_processes(settings: Settings, ranks: int, *work: Any) -> list[list[Any]]:
    return in_processes(ranks, local_device(settings) == "cuda", settings.placement_timeout, *work)


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def versions() -> list[str]:
    system = f"{platform.platform()}, Python {platform.python_version()}"
    return [system, ", ".join(map(_version, _PACKAGES))]


def _kernels(section: Section, settings: Settings) -> None:
    [[hardware, (section.findings, notes)]] = _in_processes(settings, 1, examine_kernels)
    section.notes = [hardware, *notes]


def _model(section: Section, settings: Settings, setup: WorkerSetup) -> None:
    ranks = settings.tensor_parallel_size
    results = _in_processes(settings, ranks, examine_model, setup)
    everyone = [collectives + findings for collectives, (_, findings) in results]
    for same in zip(*everyone, strict=True):
        rank = next((rank for rank, finding in enumerate(same) if not finding.passed), 0)
        name, passed, detail = same[rank].name, same[rank].passed, same[rank].detail
        section.findings.append(
            Finding(name, passed, detail if passed else f"rank {rank}: {detail}")
        )
    trace, *others = (trace for _, (trace, _) in results)
    if ranks == 1:
        return
    section.findings.append(same_bits("model: rank against rank", *((t, trace) for t in others)))
    for fewer in range(1, ranks):
        try:
            _, (wanted, _) = _in_processes(settings, fewer, examine_model, setup)[0]
        except DoesNotFitError:
            continue
        section.findings.append(same_bits(f"model: TP {ranks} against {fewer}", (trace, wanted)))
        return
    section.notes.append("The model fits on no fewer ranks, so sizes of TP are not compared.")


def _speed(section: Section, settings: Settings) -> None:
    [[ceiling, *section.timings]] = _in_processes(settings, 1, time_kernels)
    section.notes = [ceiling]


def _section(title: str, fill: Callable[..., None], *arguments: Any) -> Section:
    section = Section(title)
    try:
        fill(section, *arguments)
    except RankFailedError as error:
        cause, *section.notes = str(error).splitlines()
        section.findings.append(Finding("run", False, cause))
    return section


def diagnose(settings: Settings, speed: bool = True) -> Iterator[Section]:
    """Without a model in the settings, it makes up a small one."""
    ranks, device = settings.tensor_parallel_size, local_device(settings)
    with tempfile.TemporaryDirectory(prefix="lockstep-doctor-") as folder:
        if settings.model:
            model = find_model(settings)
            source, spec, length = model.source, model.spec, min(model.max_length, _LENGTH)
            source.weight_files()
        else:
            check_ranks(SMALL, ranks)
            source, spec, length = MadeUpWeights(SMALL).write(Path(folder)), SMALL, _LENGTH
        setup = WorkerSetup(
            *(source, spec, length),
            device=device,
            token_budget=settings.max_num_batched_tokens,
            max_requests=settings.max_num_seqs,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            enforce_eager=settings.enforce_eager,
        )
        yield Section("Versions", versions())
        yield _section("Kernels", _kernels, settings)
        title = f"{settings.model or 'A made-up model'} at TP {ranks}"
        yield _section(title, _model, settings, setup)
    if speed:
        yield _section("Speed", _speed, settings)
