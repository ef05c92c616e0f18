"""One wrong bit on one rank is caught at that step."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from lockstep.cluster.replica.rank_check import answer_of
from lockstep.cluster.replica.recompute import recompute, standard_check
from lockstep.cluster.replica.wire import Command, Faulted
from lockstep.cluster.settings import Settings
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Request, Sampling
from lockstep.workers.collectives import TorchGroup
from tests.threaded import ThreadedRanks


def spoil(owner, method, nth_call, flip):
    original, calls = getattr(owner, method), iter(range(1, 10**9))

    def spoilt(*arguments):
        result = original(*arguments)
        if next(calls) == nth_call:
            flip(result, *arguments)
        return result

    setattr(owner, method, spoilt)


def lowest_bit(row):
    row.view(np.uint32)[3] ^= 1


def mismatch_of(group, budget=512):
    driver = group.driver(budget)
    driver.apply(
        Command([Request(7 + i, [5, 6, 7], Sampling(i, 9, 261, ignore_eos=True)) for i in (0, 1)])
    )
    with pytest.raises(Faulted) as raised:
        while driver.busy:
            driver.step()
    return raised.value.fault.mismatch


@pytest.mark.parametrize("rank", [0, 2])
def test_logits(tiny, rank):
    group = ThreadedRanks(tiny, 3)
    spoil(group.workers[rank].decoder, "logits", 4, lambda logits, _: lowest_bit(logits[1]))
    mismatch = mismatch_of(group)
    assert (mismatch.step, mismatch.request) == (3, 8)
    assert [answer.host for answer in mismatch.answers] == ["host-0", "host-1", "host-2"]
    assert [a.digest != mismatch.answers[1].digest for a in mismatch.answers] == [
        r == rank for r in range(3)
    ]


# Each step has five norms. After all but the last, the residual is still to be added to.
@pytest.mark.parametrize("norm", [1, 2, 3, 4])
@pytest.mark.parametrize("budget", [512, 1], ids=["decode", "prefill"])
def test_the_residual_after_an_all_reduce(tiny, norm, budget):
    group = ThreadedRanks(tiny, 2, eager=True)  # A replay has no Python to step into.
    backend = group.workers[1].decoder.backend
    spoil(backend, "add_norm", 5 + norm, lambda _, stream, *rest: lowest_bit(stream.residual[0]))
    mismatch = mismatch_of(group, budget)
    assert (mismatch.step, mismatch.request) == (1, 7)
    assert (mismatch.answers[0].token is None) == (budget == 1)


def test_kernels_that_give_other_bits_are_refused_at_start(tiny, monkeypatch):
    monkeypatch.setattr("lockstep.kernels.cpu.backend.CpuBackend.embed", _embed_scaled_wrongly())
    with pytest.raises(RuntimeError, match="known-answer test"):
        ThreadedRanks(tiny)


def _embed_scaled_wrongly():
    from lockstep.kernels.cpu.backend import CpuBackend

    embed = CpuBackend.embed
    return lambda self, table, rows, scale: embed(self, table, rows, scale * (1 + 2**-22))


def test_ranks_that_join_run_each_collective_once():
    address = TorchGroup.open("127.0.0.1")

    def join(rank):
        group = TorchGroup(address, rank, 3, "127.0.0.1")
        group._group = spy = mock.Mock(wraps=group._group)
        group.connect()
        return group, sorted(call[0] for call in spy.method_calls)

    with ThreadPoolExecutor(3) as pool:
        for _, calls in list(pool.map(join, range(3))):
            assert calls == [
                "_allgather_base",
                "_reduce_scatter_base",
                "allreduce",
                "alltoall_base",
            ]


@pytest.mark.parametrize("spoilt", [1, 4], ids=["a prompt's second piece", "a decode"])
def test_a_disputed_step_computed_again_at_any_size_gives_the_sound_ranks_digest(tiny, spoilt):
    group = ThreadedRanks(tiny, 3)
    spoil(group.workers[2].decoder, "logits", spoilt, lambda logits, _: lowest_bit(logits[0]))
    mismatch = mismatch_of(group, budget=2)
    assert mismatch.check.chunk.start > 0
    sound, _, wrong = (answer.digest for answer in mismatch.answers)
    for size in (1, 2):
        workers = ThreadedRanks(tiny, size).workers
        limits = Limits(96, workers[0].readiness.block_size, 8, 3)

        def again(worker, limits=limits):
            worker.runner.with_digests = True
            return answer_of(0, "", recompute(mismatch.check, worker.run, limits)).digest

        with ThreadPoolExecutor(size) as pool:
            assert set(pool.map(again, workers)) == {sound} != {wrong}


def test_an_early_stages_digest_is_the_same_at_any_size(tiny):
    check, digests = standard_check(261, 64, [Settings()]), set()
    for size in (2, 3, 4):
        group = ThreadedRanks(tiny, size, stages=2)
        limits = Limits(96, group.workers[0].readiness.block_size, 8, 64)
        outcomes = group.each(lambda _, worker, limits=limits: recompute(check, worker.run, limits))
        digests |= {answer_of(0, "", each.result()).digest for each in outcomes}
    assert len(digests) == 2  # one for each stage
