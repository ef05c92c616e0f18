"""A pipeline of two stages, on a GPU each, against the CPU."""

from collections.abc import Iterator

from msgspec.structs import replace

from lockstep.cluster.doctor.cpu import cpu_worker
from lockstep.cluster.doctor.full.case import CannotRunError, Context, Result
from lockstep.cluster.doctor.full.steps import families
from lockstep.cluster.doctor.full.steps.answers import Answers, same_hash, same_identity
from lockstep.cluster.doctor.full.steps.shards import on_each_gpu
from lockstep.cluster.doctor.processes import Place
from lockstep.workers.collectives import Alone, TorchGroup
from lockstep.workers.pipeline import Links
from lockstep.workers.worker import Worker, WorkerSetup

_FAMILY = "Qwen 3"


def _stage(place: Place, context: Context, setup: WorkerSetup) -> Iterator[Answers]:
    link = place.join()
    assert isinstance(link, TorchGroup)
    links = Links(1, 2, before=link) if place.rank else Links(0, 2, after=link)
    yield families.answers(context, Worker(setup, Alone(), place.seat(), links), setup, links)


def run(context: Context) -> Iterator[Result]:
    if context.gpus < 2:
        raise CannotRunError("this host has one GPU")
    if context.mode == "dry":  # The whole model launches the stages' binaries.
        yield from families.run(_FAMILY, context)
        return
    setup = families.setup_of(_FAMILY, context)
    staged = replace(setup, stage_layers=(1, 1))
    [first], [last] = on_each_gpu(context, 2, _stage, context, staged)
    cpu = families.answers(context, cpu_worker(setup), setup)
    yield same_hash(last.numbers(), cpu.numbers())
    yield same_identity(first, last, cpu)
