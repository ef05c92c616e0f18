import gc
import sys

import pytest

from lockstep.api.request.prompt_uses import PromptUses
from lockstep.scheduler.cache.pool import Pool
from lockstep.scheduler.drafts import Drafter, Speculation
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Request, Sampling
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.seeds import SEED_LIMIT, Seeds
from tests.scheduler.simulator import FakeRank, alone

LIMITS = Limits(pages=64, block_size=4, max_requests=4, token_budget=8)


def run(scheduler, rank, steps=10**9):
    updates = []
    while steps and (step := scheduler.schedule()):
        updates += scheduler.finish(step, rank.run(step))
        steps -= 1
    return updates


def test_a_salt_keeps_prefixes_apart():
    scheduler, rank, cached = Scheduler(LIMITS), FakeRank(LIMITS), []
    for salt in ("", "a", "b", "a"):
        scheduler.add(Request(0, [1] * 12, Sampling(0, 1, 4), salt))
        cached.append(run(scheduler, rank)[-1].cached_tokens)
    assert cached == [0, 0, 0, 8]


@pytest.mark.parametrize("asked", [None, 1])
def test_endings_that_arrive_together_compute_their_shared_blocks_once(asked):
    limits = Limits(pages=64, block_size=4, max_requests=8, token_budget=200)
    scheduler, rank, rows = Scheduler(limits), FakeRank(limits), []
    prompts = [[1] * 22 + [ending + 4] for ending in range(4)] + [[2] * 9]
    requests = [
        Request(at, prompt, Sampling(0, 1, 4, prompt_logprobs=asked))
        for at, prompt in enumerate(prompts)
    ]
    for request in requests:
        scheduler.add(request)
    while step := scheduler.schedule():
        rows.append([chunk.count for chunk in step.chunks])
        scored = [chunk.scored for chunk in step.chunks]
        for update in scheduler.finish(step, rank.run(step)):
            assert [s.logprob for s in update.prompt_scores] == alone(requests[update.request])[0]
    assert rows == [[23, 9], [3, 3, 3]] and scored == [2 if asked else 1] * 3


def test_the_least_recently_used_prefix_is_evicted_and_spare_blocks_go_first():
    pool = Pool(3)
    pages = pool.take(3)
    for page, name in zip(pages, [b"a", b"b"], strict=False):
        pool.publish([page], name)
    for page in pages:
        pool.release([page])
    pool.share(pool.find(b"a"))
    pool.release([pages[0]])
    assert pool.take(2) == [pages[2], pages[1]]
    assert (pool.find(b"a"), pool.find(b"b")) == ([pages[0]], ())


def test_a_request_that_could_never_fit_is_refused():
    scheduler = Scheduler(LIMITS)
    scheduler.add(Request(0, [1] * 250, Sampling(0, 7, 4)))
    with pytest.raises(ValueError, match="needs 257 positions, and the KV cache has 256"):
        scheduler.add(Request(1, [1] * 250, Sampling(0, 8, 4)))


def test_a_step_does_no_work_for_waiting_requests():
    def lines_run(waiting):
        scheduler, rank, lines = Scheduler(LIMITS), FakeRank(LIMITS), []
        for number in range(waiting):
            scheduler.add(Request(number, [1, 2, 3], Sampling(0, 3, 4)))

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        # A collection would run other code's callbacks and finalisers under the trace.
        gc.disable()
        sys.settrace(trace)
        try:
            run(scheduler, rank, 20)
        finally:
            sys.settrace(None)
            gc.enable()
        return len(lines)

    assert lines_run(100) == lines_run(10_000) > 1000


def test_drafts_follow_the_longest_match_and_pause_after_misses():
    tokens, drafter = [1, 2, 3, 4, 8, 8, 2, 3, 4, 9, 9, 1, 2, 3, 4], Drafter()
    assert drafter.propose(tokens, 5, Speculation()) == [8, 8]
    drafter.record(2, 2)
    assert drafter.propose(tokens, 9, Speculation()) == [8, 8, 2, 3, 4]
    tries = 0
    for _ in range(200):
        if drafts := drafter.propose(tokens, 5, Speculation()):
            drafter.record(len(drafts), 0)
            tries += 1
    assert 5 < tries < 15
    assert Drafter().propose([1, 2, 3, 4], 5, Speculation()) == []


def test_given_seeds_ignore_order_and_differ_for_repeats():
    one, other = Seeds(0, PromptUses().count), Seeds(0, PromptUses().count)
    first = [one.give(p, False) for p in ([1], [1], [2])]
    other.give([1], True)
    assert [other.give(p, False) for p in ([2], [1], [1])] == [first[2], first[0], first[1]]
    assert len({*first, Seeds(1, PromptUses().count).give([1], False)}) == 4
    assert max(first) < SEED_LIMIT
