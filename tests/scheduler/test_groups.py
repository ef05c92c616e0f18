"""A large request neither shuts others out, nor is sent and held once for each sample."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from lockstep import SamplingParams
from lockstep.api.request import prompt_uses
from lockstep.api.request.backlog import Backlog
from lockstep.scheduler import sharing
from lockstep.scheduler.cache.kinds import pages_of_block, pages_of_state
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Request, Sampling
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.seeds import Seeds
from lockstep.workers.step.sequence_lists import SequenceLists
from tests.bits import bits
from tests.scheduler.simulator import FakeRank, alone, random_kinds, random_request

LONG = Sampling(0, 50, 4, ignore_eos=True)


@pytest.mark.parametrize(("blocks", "prompt"), [(999, 2), (60, 20), (999, 200)])
def test_a_newcomer_is_served_at_once_in_short_steps(blocks, prompt):
    """The large group has every place, every block, or every token of a step."""
    limits = Limits(blocks, 4, 16, 64, prefix_caching=False, share=8)
    scheduler, rank = Scheduler(limits), FakeRank(limits)
    for number in range(100):
        scheduler.add(Request(number, [1] * prompt, LONG, group=1))
    for _ in range(4):
        scheduler.finish(step := scheduler.schedule(), rank.run(step))
    assert len(step.chunks) > 8 or sum(chunk.count for chunk in step.chunks) == 64
    scheduler.add(Request(100, [2], replace(LONG, max_tokens=3), group=2))
    served = []
    for _ in range(5):
        updates = scheduler.finish(step := scheduler.schedule(), rank.run(step))
        if 100 in [update.request for update in updates]:
            served.append(sum(chunk.count for chunk in step.chunks if chunk.request < 100))
    assert len(served) == 3 and 0 < served[-1] <= 10


def test_stalled_groups_give_way_but_never_keep_a_newcomer_out():
    limits = Limits(999, 4, 4, 64, share=8)
    scheduler, rank = Scheduler(limits), FakeRank(limits)

    def served():
        scheduler.finish(step := scheduler.schedule(), rank.run(step))
        return {chunk.request for chunk in step.chunks}

    for number in range(3):
        scheduler.add(Request(number, [1], LONG, group=number))
    scheduler.set_stalled([0, 1, 2])
    assert served() == {0, 1, 2}  # Nobody else wants the step.
    scheduler.add(Request(3, [2], LONG, group=3))
    assert [served(), served()] == [{0, 1, 2, 3}, {3}]
    scheduler.set_stalled([0, 1])
    assert served() == {2, 3}
    scheduler.add(Request(4, [2], LONG, group=4))  # It has no place until another ends.
    assert served() == {0, 1, 2, 3}


def test_every_request_of_every_group_ends_as_it_would_alone():
    preemptions = 0
    for seed in range(300):
        rng, flights = random.Random(seed), []
        limits = Limits(rng.randint(22, 60), 2, rng.randint(1, 9), 16, share=rng.choice([1, 3, 16]))
        kinds = random_kinds(rng)
        pages = limits.pages * pages_of_block(kinds) + 3 * pages_of_state(kinds)
        limits = replace(limits, pages=pages, kinds=kinds)
        limits = replace(limits, stages=rng.choice([1, 1, 1, 3]), ahead=rng.random() < 0.6)
        scheduler, rank, live = Scheduler(limits), FakeRank(limits), {}
        prefixes = [rng.choices(range(4), k=24)]
        arriving = [random_request(rng, number, prefixes) for number in range(20)]
        while arriving or live:
            while arriving and rng.random() < 0.7:
                scheduler.add(request := replace(arriving.pop(), group=rng.choice([1, 1, 1, 2, 3])))
                live[request.id] = request, [], []
            scheduler.set_stalled(rng.sample([1, 2, 3], rng.choice([0, 0, 1, 2])))
            while step := scheduler.schedule():
                flights.append((step, rank.run(step)))
            assert flights or not live, seed
            for update in scheduler.finish(*flights.pop(0)) if flights else ():
                request, scores, tokens = live[update.request]
                assert update.offset == len(scores) + len(tokens)
                scores += [score.logprob for score in update.prompt_scores]
                tokens += [score.token for score in update.scores]
                if update.finish_reason:
                    assert (scores, tokens, update.finish_reason) == alone(request), seed
                    del live[update.request]
        assert (len(scheduler), scheduler.pool.available) == (0, limits.pages)
        preemptions += scheduler.preemptions
    assert preemptions > 150


def test_large_groups_leave_the_router_room_and_all_get_through():
    backlog, under_way = Backlog(256), []
    for group in range(1, 17):
        for number in range(1000 * group, 1000 * group + 300):
            backlog.add(Request(number, [1], LONG, group=group), "name")
        under_way += [request.id for request, _ in backlog.due()]
    assert sum(number < 2000 for number in under_way) == 256
    assert len(under_way) < 512 and {number // 1000 for number in under_way} == set(range(1, 17))
    backlog.remove(16_299)
    for number in under_way:  # It grows.
        backlog.remove(number)
        under_way += [request.id for request, _ in backlog.due()]
    assert (len(set(under_way)), backlog.held) == (16 * 300 - 1, 0)


def test_samples_send_their_prompt_and_lists_once():
    ids = tuple(range(5000))
    heavy = replace(LONG, stop_token_ids=ids, logit_bias=tuple((i, 1.0) for i in ids), grammar="g")
    samples = [Request(n, [1] * 2000, replace(heavy, seed=n)) for n in range(128)]
    requests = [*samples, Request(200, [2], LONG), Request(201, [2], heavy)]
    one = len(msgspec.msgpack.encode(samples[0]))
    sent = msgspec.msgpack.encode(sharing.thinned(requests))
    assert len(sent) < 3 * one
    received = list(sharing.filled(msgspec.msgpack.decode(sent, type=list[Request])))
    assert received == requests

    scheduler = Scheduler(Limits(10**5, 4, 256, 10**6, prefix_caching=False))
    for request in received[:128]:
        scheduler.add(request)
    admitted = scheduler.schedule().admitted
    assert len(admitted) == 128 and len(msgspec.msgpack.encode(admitted)) < 2 * one


def test_samples_that_share_lists_on_a_rank_draw_as_they_would_alone(llm):
    fields = {
        "logit_bias": {token: token % 5 / 2 for token in range(0, 261, 2)},
        "allowed_token_ids": range(20, 200),
        "stop_token_ids": [*range(20, 60)] * 25_000,
        "bad_words": ["ab", "c"],
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "min_tokens": 8,
    }
    prompt = [3 + at % 50 for at in range(300)]
    [together] = llm.generate([prompt], SamplingParams(n=4, seed=1, **fields), use_tqdm=False)
    assert together.origin.sampling.stop_token_ids == tuple(range(20, 60))
    fields["stop_token_ids"] = range(20, 60)
    for index, sample in enumerate(bits(together)[1]):
        [lone] = llm.generate([prompt], SamplingParams(seed=1 + index, **fields), use_tqdm=False)
        assert [sample] == bits(lone)[1]


def test_bad_words_ban_what_a_plain_search_finds():
    rng, found = random.Random(0), 0
    for _ in range(500):
        words = [tuple(rng.choices(range(3), k=rng.randint(1, 4))) for _ in range(6)]
        lists = SequenceLists(replace(LONG, bad_words=tuple(words)), 4)
        answer = rng.choices(range(3), k=rng.randrange(5))
        banned = memoryview(b"".join(lists.bad_endings([1, 2, *answer], len(answer)))).cast("i")
        ends = [tuple(answer[at:]) for at in range(len(answer) + 1)]
        assert sorted(banned) == sorted(word[-1] for word in words if word[:-1] in ends)
        found += len(banned)
    assert found > 500


def test_seeds_stay_the_same_when_their_counts_leave_memory(monkeypatch):
    prompts = [[number % 50] for number in range(200)]
    seeds = Seeds(0, prompt_uses.PromptUses().count)
    expected = [seeds.give(prompt, False) for prompt in prompts]
    assert (expected[0], expected[50]) == (123867949704461, 5359373748887260)
    monkeypatch.setattr(prompt_uses, "_IN_MEMORY", 3)
    seeds = Seeds(0, (uses := prompt_uses.PromptUses()).count)
    assert [seeds.give(prompt, False) for prompt in prompts] == expected
    assert len(uses._first) == 3


def test_a_request_that_is_preempted_in_flight_and_let_back_in_gets_no_stale_token():
    limits = Limits(999, 4, 2, 64, stages=4)
    scheduler, rank, updates = Scheduler(limits), FakeRank(limits), []
    requests = [Request(n, [1, 2, n], replace(LONG, max_tokens=3), group=1) for n in range(2)]
    for request in requests:
        scheduler.add(request)
    steps = [scheduler.schedule()]
    scheduler.add(Request(2, [3], LONG, group=2))
    steps.append(scheduler.schedule())
    scheduler.abort(2)
    steps.append(scheduler.schedule())
    assert [[chunk.request for chunk in step.chunks] for step in steps] == [[0, 1], [2], [1]]
    while steps:
        updates += scheduler.finish(step := steps.pop(0), rank.run(step))
        steps += iter(scheduler.schedule, None)
    assert [s.token for u in updates if u.request == 1 for s in u.scores] == alone(requests[1])[1]


def test_a_pipelines_stages_share_the_decodes_and_the_budget():
    limits = Limits(999, 4, 64, 90, prefix_caching=False, stages=3)
    scheduler, rank, steps, sizes = Scheduler(limits), FakeRank(limits), [], []
    for number in range(30):
        scheduler.add(Request(number, [1] * 7, LONG))
    for _ in range(40):
        steps += iter(scheduler.schedule, None)
        assert len(steps) == 3
        sizes.append(sum(chunk.count for chunk in steps[0].chunks))
        scheduler.finish(step := steps.pop(0), rank.run(step))
    assert sizes[:6] == [30] * 6 and sizes[-12:] == [10] * 12
