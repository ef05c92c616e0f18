"""What each kind of cache saves a request, at real lengths."""

import random

import pytest
from msgspec.structs import replace

from lockstep.scheduler.cache.kinds import Kind, pages_for, positions_in
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Outcome, Request, Sampling, Score
from lockstep.scheduler.scheduler import Scheduler

STATES = Kind(5, recurrent=True), Kind()
MODELS = {"all": (Kind(),), "windows": (Kind(3, 512), Kind()), "states": STATES}
MODELS["only windows"] = (Kind(1, 512),)
each_kind = pytest.mark.parametrize("kinds", MODELS.values(), ids=list(MODELS))


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def serve(scheduler, *prompts, tokens=1):
    """Every drawn token is 7. Returns each prompt's cached tokens, and the most pages held."""
    for number, prompt in enumerate(prompts):
        scheduler.add(Request(number, prompt, Sampling(0, tokens, 1000)))
    cached, most = {}, 0
    while step := scheduler.schedule():
        most = max(most, scheduler.pool.size - scheduler.pool.available)
        outcomes = [Outcome([Score(7, 0.0)] * chunk.scored) for chunk in step.chunks]
        cached |= {own.request: own.cached_tokens for own in scheduler.finish(step, outcomes)}
    return [cached[number] for number in range(len(prompts))], most


def limits(kinds, **changes):
    return replace(Limits(2000, 64, 8, 512, kinds=kinds), **changes)


@each_kind
@pytest.mark.parametrize("speculation", [None, Speculation()])
@pytest.mark.parametrize("answer", [1, 100, 700, 1990])
def test_a_second_turn_recomputes_little_of_the_first(kinds, answer, speculation):
    for length in (2000, 2111, 2112, 2113):
        scheduler = Scheduler(limits(kinds, speculation=speculation))
        prompt = text(0, length - answer)
        serve(scheduler, prompt, tokens=answer)
        [cached], _ = serve(scheduler, prompt + [7] * answer + text(1, 50))
        assert length - cached <= 256
        # A template may drop the answer's reasoning, and the prompt's last tokens with it.
        [cached], _ = serve(scheduler, prompt[:-4] + text(2, 50))
        assert len(prompt) - cached <= 80


@each_kind
def test_prompts_that_arrive_together_compute_their_shared_start_once(kinds):
    prompts = [text(0, 700) + text(nth, 300) for nth in range(1, 4)]
    assert serve(Scheduler(limits(kinds, token_budget=2048)), *prompts)[0] == [0, 640, 640]


def test_a_state_is_kept_where_two_prompts_have_parted():
    scheduler = Scheduler(limits(STATES, token_budget=2048))
    cached = [serve(scheduler, text(0, 700) + text(nth, 300))[0] for nth in range(1, 4)]
    assert cached == [[0], [0], [640]]


def test_a_long_answers_snapshots_do_not_fill_the_pool():
    scheduler = Scheduler(limits(STATES))
    serve(scheduler, text(0, 100), tokens=6300)
    assert len(scheduler.pool._idle) == 99 + 3 * STATES[0].pages


@each_kind
@pytest.mark.parametrize("stages", [1, 3])
def test_the_longest_request_that_is_accepted_ends(kinds, stages):
    own = limits(kinds, pages=pages_for(kinds, 64, 3000, 512), stages=stages)
    length = min(own.positions, 9000)
    assert length >= 3000 and own.refusal(length, 1) is None
    assert length == 9000 or own.refusal(length, 2)
    assert serve(Scheduler(own), text(0, length), text(1, length))[1] <= own.pages


def test_a_cache_too_small_for_a_state_holds_no_position():
    assert [positions_in(STATES, 64, pages) for pages in (10, 11, 12)] == [0, 64, 128]
