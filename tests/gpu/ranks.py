"""Real workers on the stand-in GPU, for use within an interpreted test."""

from unittest import mock

from msgspec.structs import replace

from lockstep.workers.collectives import TorchGroup
from lockstep.workers.worker import Worker
from tests import threaded


def quick_start():
    """Without the checks and the trial step, which are slow here and have tests of their own."""
    from lockstep.cluster.doctor.full.rehearsal import without_start_up_check

    return without_start_up_check()


class _OnGpus(TorchGroup):
    def __init__(self, address, rank, size, host):
        super().__init__(address, rank, size, host, gpu=rank)


def gpu_ranks(model, ranks=1, blocks=12, stages=1, quantization=None, **changes):
    changes = {"device": "cuda", "enforce_eager": True, "max_length": 64} | changes

    def worker(setup, group, seat, links):
        return Worker(replace(setup, **changes), group, replace(seat, gpu=group.rank), links)

    with mock.patch.object(threaded, "TorchGroup", _OnGpus):
        return threaded.ThreadedRanks(
            model,
            ranks,
            gloo=True,
            blocks=blocks,
            worker=worker,
            arithmetic=2,
            stages=stages,
            quantization=quantization,
        )


def scores(ranks, jobs, **options):
    """Each job's prompt scores and then its answer's."""
    results = ranks.updates(jobs, **options)
    assert all(updates[-1].error is None for updates in results), results
    return [[s for u in updates for s in u.prompt_scores + u.scores] for updates in results]


def bits(results):
    assert all(results)
    return [[(s.token, s.logprob.hex(), s.rank, repr(s.alternatives)) for s in r] for r in results]
