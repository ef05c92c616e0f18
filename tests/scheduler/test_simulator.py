from collections import Counter
from functools import partial

import pytest

from lockstep.scheduler import request_state
from lockstep.scheduler.cache import prefixes
from lockstep.scheduler.cache.kinds import Kind
from lockstep.scheduler.cache.pages import Pages
from lockstep.scheduler.cache.pool import Pool, block_hash
from lockstep.scheduler.request_state import RequestState
from lockstep.scheduler.scheduler import Scheduler
from tests.scheduler.simulator import simulate


def test_every_request_ends_as_it_would_alone():
    seen = Counter()
    for seed in range(4000):
        try:
            seen.update(simulate(seed))
        except Exception as error:
            raise AssertionError(f"replay with simulate({seed})") from error
    # The runs must reach what they are meant to test, with each kind of cache.
    assert len(seen) == 3 * 6 and min(seen.values()) > 60, seen


def hash_forgets_its_parent(patch):
    patch.setattr(request_state, "block_hash", lambda parent, tokens: block_hash(b"", tokens))


def last_page_is_not_released(patch):
    release = Pool.release
    patch.setattr(Pool, "release", lambda self, pages: release(self, pages[:-1]))


def hits_are_not_held(patch):
    patch.setattr(Pool, "cost_of_sharing", lambda self, pages: 0)


def wrong_drafts_count_as_computed(patch):
    advance = RequestState.advance

    def wrong(self, chunk, outcome):
        update = advance(self, chunk, outcome)
        if chunk.drafts:
            self.computed = self.sent = chunk.start + chunk.count
        return update

    patch.setattr(RequestState, "advance", wrong)


def failed_chunks_enter_the_cache(patch):
    finish = Scheduler.finish

    def wrong(self, step, outcomes):
        for chunk in step.chunks:
            if self.counts(step, chunk) and self.limits.kinds == (Kind(),):
                state, end = self._running[chunk.request], chunk.start + chunk.count
                end -= len(chunk.drafts)
                names = partial(state.block_name, self.limits.block_size)
                self._pages.land(state.held, chunk.start, min(end, len(state.tokens)), names)
        return finish(self, step, outcomes)

    patch.setattr(Scheduler, "finish", wrong)


def the_preempted_go_to_the_back(patch):
    make_room = Scheduler._make_room

    def wrong(self, *arguments):
        before, made = self.preemptions, make_room(self, *arguments)
        if self.preemptions > before:
            for group in self._groups:
                if group.waiting:
                    self._groups.add(group.next)
        return made

    patch.setattr(Scheduler, "_make_room", wrong)


def scores_forget_the_next_token(patch):
    key = prefixes._key
    patch.setattr(prefixes, "_key", lambda *arguments: (k := key(*arguments))[:1] + k[2:])


def steps_follow_drafts(patch):
    complete = Scheduler._complete
    patch.setattr(Scheduler, "_complete", lambda *arguments: complete(*arguments) and False)


def steps_follow_masks(patch):
    complete = Scheduler._complete

    def wrong(self, step, budget):
        return complete(self, step, budget) and not any(
            c.masks and not c.drafts for c in step.chunks
        )

    patch.setattr(Scheduler, "_complete", wrong)


def a_token_past_the_last_is_fed(patch):
    patch.setattr(RequestState, "wants", lambda self, ahead: len(self.tokens) - self.sent or ahead)


def a_window_is_freed_a_token_early(patch):
    first_seen = Kind.first_seen
    patch.setattr(Kind, "first_seen", lambda self, position: first_seen(self, position + 1))


def a_hit_needs_no_snapshot(patch):
    usable = Pages._usable
    patch.setattr(Pages, "_usable", lambda s, names, n: n if s.state_pages else usable(s, names, n))


def drafts_move_the_state(patch):
    def wrong(self, chunk):
        held, end = self._running[chunk.request].held, chunk.start + chunk.count
        chunk.recurrence = self._pages.recur(held, chunk.start, end, False)

    patch.setattr(Scheduler, "_recur", wrong)


def snapshots_in_flight_are_not_released(patch):
    release = Pages.release
    patch.setattr(
        Pages, "release", lambda self, held: held.in_flight.clear() or release(self, held)
    )


@pytest.mark.parametrize(
    "plant",
    [
        hash_forgets_its_parent,
        last_page_is_not_released,
        hits_are_not_held,
        wrong_drafts_count_as_computed,
        failed_chunks_enter_the_cache,
        the_preempted_go_to_the_back,
        scores_forget_the_next_token,
        steps_follow_drafts,
        steps_follow_masks,
        a_token_past_the_last_is_fed,
        a_window_is_freed_a_token_early,
        a_hit_needs_no_snapshot,
        drafts_move_the_state,
        snapshots_in_flight_are_not_released,
    ],
)
def test_it_catches_a_planted_bug(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises((AssertionError, KeyError, StopIteration)):
        for seed in range(1000):
            simulate(seed)
