"""Rows that are shared out to samplers give the same replies, and hide no rank's fault."""

import numpy as np
import pytest

from lockstep.cluster.replica.rank_check import answer_of
from lockstep.cluster.replica.recompute import recompute
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Sampling
from tests.cluster.test_rank_check import lowest_bit, mismatch_of, spoil
from tests.models import VOCABULARY
from tests.threaded import ThreadedRanks
from tests.workers.test_wire import Counted

JOBS = [
    ([5, 6, 5, 6, 5], Sampling(1, 4, VOCABULARY, allowed_token_ids=(5, 6), prompt_logprobs=1)),
    ([9], Sampling(2, 3, VOCABULARY, ignore_eos=True, frequency_penalty=2.0, logprobs=3)),
    ([7], Sampling(3, 3, VOCABULARY, allowed_token_ids=(200,), bad_words=((200, 200),))),
]


def results(ranks, jobs, **limits):
    return [
        ([score for update in own for score in update.prompt_scores + update.scores], own[-1].code)
        for own in ranks.updates(jobs, **limits)
    ]


def sharing(model, size):
    ranks = ThreadedRanks(model, size, gloo=True, arithmetic=2)
    for worker in ranks.workers:
        worker.runner.share_rows = 1
    return ranks


@pytest.fixture(scope="module")
def alone(tiny):
    return ThreadedRanks(tiny, arithmetic=2)


def test_answers_are_those_of_one_rank(tiny, alone):
    drafts = {"speculation": Speculation(prompt_lookup_min=1)}
    assert results(sharing(tiny, 5), JOBS, **drafts) == results(alone, JOBS)


def test_many_rows_are_shared_out_unasked_in_fewer_bytes(tiny, alone):
    ranks = ThreadedRanks(tiny, 5, gloo=True, arithmetic=2)
    counted = Counted(ranks.workers[0].decoder.group)
    jobs = [(range(3, 43), Sampling(1, 1, VOCABULARY, prompt_logprobs=0))]
    assert results(ranks, jobs) == results(alone, jobs)
    gathering = 4 * 40 * 4 * ranks.workers[0].decoder.shard.vocab_width
    assert counted.sent["alltoall_base", "torch.uint8"] == pytest.approx(gathering * 3 / 5)


def wrong_logits(logits, *_):
    lowest_bit(logits.T)


def wrong_token(samples, *_):
    samples.tokens ^= 1


def wrong_logprob(samples, *_):
    samples.logprobs.view(np.uint32)[:] ^= 1


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [("join_columns", wrong_logits), ("sample", wrong_token), ("sample", wrong_logprob)],
)
def test_a_faulty_rank_alone_differs_and_one_rank_gives_the_others_digest(
    tiny, alone, rank, kernel, fault
):
    ranks = sharing(tiny, 4)
    spoil(ranks.workers[rank].decoder.backend, kernel, 3, fault)
    mismatch = mismatch_of(ranks)
    [worker] = alone.workers
    worker.forget_requests()
    worker.runner.with_digests = True
    truth = recompute(mismatch.check, worker.run, Limits(96, worker.readiness.block_size, 8, 3))
    right = [answer.digest == answer_of(0, "", truth).digest for answer in mismatch.answers]
    assert mismatch.step == 2 and right == [other != rank for other in range(4)]
