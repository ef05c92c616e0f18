"""The quick check of this host, on either device: its kernels, the promise and a collective."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lockstep.cluster.arithmetic import choose_arithmetic
from lockstep.cluster.devices import local_device
from lockstep.cluster.doctor.cpu import why_not_on_cpu
from lockstep.cluster.doctor.processes import RankFailedError, in_processes
from lockstep.cluster.doctor.quick_rank import (
    Timing,
    examine_cpu,
    examine_gpu,
    examine_model,
    in_arithmetic,
    time_kernels,
    trace_on_cpu,
)
from lockstep.cluster.kinds import one_stage
from lockstep.cluster.model import Model, find_model
from lockstep.cluster.settings import Settings
from lockstep.kernels.checks.findings import Finding, same_bits
from lockstep.workers.loading.synthetic import SMALL, MadeUpWeights
from lockstep.workers.model.sharding import check_ranks
from lockstep.workers.startup.probe import Trace, answer_bits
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
    examine = examine_gpu if local_device(settings) == "cuda" else examine_cpu
    [[hardware, (section.findings, notes)]] = _in_processes(settings, 1, examine)
    section.notes = [hardware, *notes]


def _model(section: Section, settings: Settings, setups: list[WorkerSetup]) -> None:
    ranks = settings.tensor_parallel_size
    results = _in_processes(settings, ranks, examine_model, setups)
    everyone = [sum((findings for _, findings in runs), first) for first, *runs in results]
    for same in zip(*everyone, strict=True):
        rank = next((rank for rank, finding in enumerate(same) if not finding.passed), 0)
        name, passed, detail = same[rank].name, same[rank].passed, same[rank].detail
        section.findings.append(
            Finding(name, passed, detail if passed else f"rank {rank}: {detail}")
        )
    traces, *others = ([trace for trace, _ in runs] for _, *runs in results)

    def compare(name: str, *wanted: list[Trace]) -> None:
        for nth, setup in enumerate(setups):
            found = same_bits(f"model: {name}", *((traces[nth], own[nth]) for own in wanted))
            section.findings += in_arithmetic(setup.arithmetic, [found])

    if setups[0].device == "cuda":
        _against_the_cpu(section, settings, setups[0], traces[0])
    if ranks == 1:
        return
    compare("rank against rank", *others)
    for fewer in range(1, ranks):
        try:
            _, *runs = _in_processes(settings, fewer, examine_model, setups)[0]
        except DoesNotFitError:
            continue
        compare(f"TP {ranks} against {fewer}", [trace for trace, _ in runs])
        return
    section.notes.append("The model fits on no fewer ranks, so sizes of TP are not compared.")


def _against_the_cpu(section: Section, settings: Settings, setup: WorkerSetup, gpu: Trace) -> None:
    if why := why_not_on_cpu(setup.spec):
        section.notes.append(why)
        return
    [[by, cpu]] = in_processes(1, False, settings.placement_timeout, trace_on_cpu, setup)
    found = same_bits(f"model: the GPU against {by}", (answer_bits(gpu), answer_bits(cpu)))
    section.findings += in_arithmetic(2, [found])


def _speed(section: Section, settings: Settings, arithmetic: int) -> None:
    [[ceiling, *section.timings]] = _in_processes(settings, 1, time_kernels, arithmetic)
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
    """Without a model in the settings, it makes up a small one, for each arithmetic that runs."""
    settings = one_stage(settings)
    ranks, device = settings.tensor_parallel_size, local_device(settings)
    with tempfile.TemporaryDirectory(prefix="lockstep-doctor-") as folder:
        if settings.model:
            model = find_model(settings)
        else:
            check_ranks(SMALL, ranks, settings.enable_expert_parallel)
            model = Model(MadeUpWeights(SMALL).write(Path(folder)), {}, SMALL, _LENGTH)
        chosen = choose_arithmetic(settings, model, device == "cuda")
        both = device == "cpu" and not (settings.model or settings.arithmetic)
        arithmetics = [1, 2] if both else [chosen]
        model.source.weight_files()
        setup = WorkerSetup(
            *(model.source, model.spec, min(model.max_length, _LENGTH)),
            device=device,
            token_budget=settings.max_num_batched_tokens,
            graph_rows=settings.max_cudagraph_capture_size,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            enforce_eager=settings.enforce_eager,
            expert_parallel=settings.enable_expert_parallel,
        )
        yield Section("Versions", versions())
        yield _section("Kernels", _kernels, settings)
        title = f"{settings.model or 'A made-up model'} at TP {ranks}"
        setups = [replace(setup, arithmetic=arithmetic) for arithmetic in arithmetics]
        yield _section(title, _model, settings, setups)
    if speed:
        yield _section("Speed", _speed, settings, arithmetics[0])
