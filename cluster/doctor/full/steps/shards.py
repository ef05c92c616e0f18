"""Tensor parallelism against one rank: as shards that share a GPU, and through NCCL."""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from lockstep.cluster.doctor.full.case import CannotRunError, Context, Result
from lockstep.cluster.doctor.full.child import end_with_parent
from lockstep.cluster.doctor.full.rehearsal import later_start, start_rehearsal
from lockstep.cluster.doctor.full.steps.answers import (
    KV_CACHE_BYTES,
    Answers,
    counting,
    same_identity,
    same_numbers,
)
from lockstep.cluster.doctor.full.steps.models import shape, write_model
from lockstep.cluster.doctor.processes import Place, in_processes
from lockstep.cluster.doctor.quick_rank import check_collectives
from lockstep.kernels.checks.findings import Finding, same_bits
from lockstep.kernels.interface import Array
from lockstep.workers.collectives import Alone, Group, TorchGroup
from lockstep.workers.step import graphs
from lockstep.workers.worker import Seat, Worker, WorkerSetup

_MOST_GPUS = 8
_NO_LIMIT = 1e6  # A case as a whole has a limit, at which the stacks are printed.


class _Meeting:
    """Threads that take turns on one GPU's default stream, and change turns at a collective."""

    def __init__(self, size: int) -> None:
        self.turn, self.barrier = threading.Lock(), threading.Barrier(size)
        self._given: list[Array] = [None] * size

    def _wait(self) -> None:
        self.turn.release()
        try:
            self.barrier.wait()
        finally:
            self.turn.acquire()

    def exchange(self, rank: int, values: Array) -> Array:
        self._given[rank] = values
        self._wait()
        everyones = torch.stack(self._given)
        self._wait()
        return everyones


class _SharingGroup(TorchGroup):
    """NCCL refuses two ranks on one GPU, so these add with torch."""

    def __init__(self, meeting: _Meeting, rank: int) -> None:
        self._meeting, self.rank, self.size = meeting, rank, meeting.barrier.parties

    def all_gather(self, values: Array) -> Array:
        return self._meeting.exchange(self.rank, values)

    def all_reduce(self, values: Array) -> None:
        values.copy_(self.all_gather(values).sum(0))

    def reduce_scatter(self, values: Array) -> Array:
        return self.all_gather(values)[:, self.own_rows(len(values))].sum(0, dtype=values.dtype)

    def all_to_all(self, values: Array) -> Array:
        return self.all_gather(values)[:, self.rank]


def _in_threads(size: int, work: Callable[[Group], Answers]) -> list[Answers]:
    meeting = _Meeting(size)

    def rank(nth: int) -> Answers:
        with meeting.turn:
            try:
                return work(_SharingGroup(meeting, nth))
            except BaseException:
                meeting.barrier.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(rank, nth) for nth in range(size)]
    # The rank that failed by itself, and not one that it left waiting.
    for cause in (rank.exception() for rank in ranks):
        if cause and not isinstance(cause, threading.BrokenBarrierError):
            raise cause
    return [rank.result() for rank in ranks]


def _answers(context: Context, setup: WorkerSetup, group: Group, gpu: int = 0) -> Answers:
    worker = Worker(setup, group, Seat(gpu=gpu))
    lengths, tokens = context.size(([1100, 300, 65, 64, 2, *range(10, 26)], 12), ([62, 3], 2))
    if context.mode == "rehearsal":
        # So that the first step takes those forms.
        worker.decoder.scatter_rows, worker.decoder.narrow_rows = 1, 60
    return Answers(worker, setup, lengths, max_tokens=tokens, top_p=0.9, logprobs=2)


@functools.cache
def _one_rank(context: Context, experts: bool = False) -> tuple[WorkerSetup, Answers]:
    """At TP 3, the ranks get unequal shares of the heads, the vocabulary and the experts, and one
    gets nothing of the shared expert."""
    sizes = context.size((32003, 1024, 3584, 2, 32, 8, 128), (101, 32, 512, 1, 8, 2, 16))
    config = shape(*sizes) | {"model_type": "qwen2"}
    if experts:
        count, chosen, inner = context.size((20, 4, 600), (4, 2, 260))
        config |= {"model_type": "qwen2_moe", "num_experts": count, "num_experts_per_tok": chosen}
        config |= {"moe_intermediate_size": inner, "shared_expert_intermediate_size": 144}
    source, spec = write_model(context, config)
    setup = WorkerSetup(
        *(source, spec, context.size(1200, 64), KV_CACHE_BYTES),
        device="cuda",
        graph_rows=context.size(32, 2),
        enforce_eager=True,
        arithmetic=2,
    )
    with later_start(context):
        return setup, _answers(context, setup, Alone())


def _compare(alone: Answers, ranks: list[Answers]) -> Iterator[Finding]:
    yield same_numbers("every rank against TP 1", alone.numbers(), *(r.numbers() for r in ranks))
    first, *others = (np.array(rank.digests, np.uint64) for rank in ranks)
    yield same_bits("the rank check's digests", *((digests, first) for digests in others))
    yield same_identity(alone, *ranks)


def on_one_gpu(size: int, context: Context) -> Iterator[Result]:
    setup, alone = _one_rank(context)
    with later_start(context):
        ranks = _in_threads(size, functools.partial(_answers, context, setup))
    yield from _compare(alone, ranks)


def experts_on_one_gpu(whole: bool, context: Context) -> Iterator[Result]:
    setup, alone = _one_rank(context, experts=True)
    own = replace(setup, expert_parallel=whole)
    with later_start(context):
        ranks = _in_threads(3, functools.partial(_answers, context, own))
    yield from _compare(alone, ranks)


def experts_in_graphs(context: Context) -> Iterator[Result]:
    """A graph is captured on rows that choose no expert, and each replay has other routes."""
    setup, eager = _one_rank(context, experts=True)
    with later_start(context), counting(graphs._Graph, "forward") as replays:
        got = _answers(context, replace(setup, enforce_eager=False), Alone())
        yield Finding("graphs", replays.call_count > 0, f"{replays.call_count} steps replayed one")
    yield same_numbers("against eager steps", eager.numbers(), got.numbers())


def _rank(place: Place, context: Context, work: Callable[..., Iterator[Any]], *given: Any) -> Any:
    end_with_parent()
    if context.mode == "rehearsal":
        start_rehearsal()
    with later_start(context):
        yield from work(place, *given)


def on_each_gpu(context: Context, most: int, *work: Any) -> list[list[Any]]:
    return in_processes(min(context.gpus, most), True, _NO_LIMIT, _rank, context, *work)


def _collectives(place: Place) -> Iterator[Finding]:
    backend, group = place.backend(), place.join()
    assert isinstance(group, TorchGroup)
    yield from check_collectives(backend, group)
    rows = group.size**2 + 1
    given = backend.upload(np.zeros((rows, 48), np.int64))

    def work() -> tuple[Array, Array]:
        scattered = group.gather_rows(group.reduce_scatter(given), rows)
        group.all_reduce(given)
        return scattered, group.all_gather(given)

    work()
    replay, (scattered, gathered) = backend.gpu.capture(work, backend.gpu.graph_pool())
    for turn in range(3):
        parts = np.random.default_rng(turn).integers(-(1 << 58), 1 << 58, (group.size, rows, 48))
        given.copy_(backend.upload(parts[group.rank]))
        replay()
        results = backend.download(scattered), *backend.download(gathered)
        yield same_bits(f"in a graph, replay {turn}", *((got, parts.sum(0)) for got in results))


def collectives(context: Context) -> Iterator[Result]:
    if context.mode == "dry":
        return
    if context.gpus == 1:
        yield "with one GPU a collective is a copy: this shows only NCCL's start and capture"
    for same in zip(*on_each_gpu(context, _MOST_GPUS, _collectives), strict=True):
        yield min(same, key=lambda finding: finding.passed)


def _own_answers(place: Place, context: Context, setup: WorkerSetup) -> Iterator[Answers]:
    yield _answers(context, setup, place.join(), place.rank)


def across_gpus(context: Context) -> Iterator[Result]:
    if context.gpus < 2:
        raise CannotRunError("this host has one GPU")
    setup, alone = _one_rank(context)
    for eager in (True, False):
        own = replace(setup, enforce_eager=eager)
        if context.mode == "dry":
            _in_threads(min(context.gpus, _MOST_GPUS), functools.partial(_answers, context, own))
            continue
        ranks = [
            answers for [answers] in on_each_gpu(context, _MOST_GPUS, _own_answers, context, own)
        ]
        how = f"TP {len(ranks)}, {'without' if eager else 'in'} graphs"
        for finding in _compare(alone, ranks):
            yield Finding(f"{how}: {finding.name}", finding.passed, finding.detail)
