"""Lower numbers go first, nobody starves, and no answer changes."""

import itertools
import random

import pytest
from msgspec.structs import replace

from lockstep.cluster.fleet.router import Router
from lockstep.scheduler.cache.kinds import pages_of_block, pages_of_state
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.line import MOST_OVERTAKEN
from lockstep.scheduler.messages import AUDITS, LOWEST_PRIORITY, Request, Sampling
from lockstep.scheduler.scheduler import Scheduler
from tests.scheduler.simulator import FakeRank, alone, random_kinds, random_request

SHORT = Sampling(0, 3, 4, ignore_eos=True)


def finished(scheduler, rank):
    step = scheduler.schedule()
    return [u.request for u in scheduler.finish(step, rank.run(step)) if u.finish_reason]


@pytest.mark.parametrize("own_groups", [False, True])
def test_the_lowest_number_starts_first(own_groups):
    limits = Limits(99, 4, 1, 64)
    scheduler, rank, order = Scheduler(limits), FakeRank(limits), []
    for number, priority in enumerate([5, 0, -1, 5, 0]):
        scheduler.add(Request(number, [1], SHORT, group=number * own_groups, priority=priority))
    while scheduler:
        order += finished(scheduler, rank)
    assert order == [2, 1, 4, 0, 3]


@pytest.mark.parametrize("own_groups", [False, True])
@pytest.mark.parametrize(("places", "pages"), [(1, 99), (8, 14)])
def test_an_endless_stream_of_urgent_requests_starves_nobody(own_groups, places, pages):
    limits = Limits(pages, 4, places, 8, prefix_caching=False)
    scheduler, rank, numbers, ended = Scheduler(limits), FakeRank(limits), itertools.count(3), []
    for number in range(3):
        lowly = Request(number, [2] * 9, replace(SHORT, max_tokens=30), priority=9)
        scheduler.add(replace(lowly, group=number * own_groups))
    while not {0, 1, 2} <= set(ended):
        while len(scheduler) < 20:
            scheduler.add(
                Request(number := next(numbers), [1] * 5, SHORT, group=number * own_groups)
            )
        ended += finished(scheduler, rank)
        assert len(ended) < 200
    assert ended.index(0) >= MOST_OVERTAKEN


def test_the_least_urgent_is_preempted_unless_it_is_the_oldest():
    limits = Limits(6, 4, 3, 64, prefix_caching=False)
    scheduler, rank = Scheduler(limits), FakeRank(limits)
    for number, priority in enumerate([9, 5, 0]):
        scheduler.add(Request(number, [1] * 5, replace(SHORT, max_tokens=9), priority=priority))
        finished(scheduler, rank)
    while not (step := scheduler.schedule()).dropped:
        scheduler.finish(step, rank.run(step))
    assert step.dropped == [1]


def test_the_router_hands_out_by_priority():
    router = Router(1)
    for number in range(4):
        router.submit(Request(number, [1], SHORT, priority=-number), "name")
    router.open(0, Limits(99, 4, 1, 64))
    [(_, command)] = router.commands()
    assert [request.id for request in command.add] == [3, 2]


def test_an_audit_takes_only_its_share_of_a_step():
    limits = Limits(999, 4, 8, 512, share=5)
    scheduler, rank = Scheduler(limits), FakeRank(limits)
    audited = Request(0, [1] * 40, replace(SHORT, max_tokens=40))
    audit = replace(audited, claim=alone(audited)[1], group=AUDITS, priority=LOWEST_PRIORITY)
    scheduler.add(audit)
    scheduler.add(Request(1, [2] * 300, replace(SHORT, max_tokens=99)))
    rows = {0: [], 1: []}
    while step := scheduler.schedule():
        scheduler.finish(step, rank.run(step))
        for chunk in step.chunks:
            rows[chunk.request].append(chunk.count)
    assert (max(rows[0]), sum(rows[0]), rows[1][0]) == (5, 79, 300)


def test_every_request_ends_as_it_would_alone():
    preemptions = 0
    for seed in range(300):
        rng, flights, kinds = random.Random(seed), [], random_kinds(random.Random(-seed))
        pages = rng.randint(22, 60) * pages_of_block(kinds) + 3 * pages_of_state(kinds)
        limits = Limits(pages, 2, rng.randint(1, 9), 16, share=3, kinds=kinds)
        limits = replace(limits, stages=rng.choice([1, 1, 3]), ahead=rng.random() < 0.6)
        scheduler, rank, live = Scheduler(limits), FakeRank(limits), {}
        prefixes = [rng.choices(range(4), k=24)]
        arriving = [random_request(rng, number, prefixes) for number in range(20)][::-1]
        while arriving or live:
            while arriving and rng.random() < 0.7:
                request = replace(
                    arriving.pop(), group=rng.randrange(3), priority=rng.randint(-2, 2)
                )
                scheduler.add(request)
                live[request.id] = request, []
            while step := scheduler.schedule():
                flights.append((step, rank.run(step)))
            assert flights or not live, seed
            for update in scheduler.finish(*flights.pop(0)) if flights else ():
                request, tokens = live[update.request]
                tokens += [score.token for score in update.scores]
                if update.finish_reason:
                    assert (tokens, update.finish_reason) == alone(request)[1:], seed
                    del live[update.request]
        assert scheduler.pool.available == pages
        preemptions += scheduler.preemptions
    assert preemptions > 100
