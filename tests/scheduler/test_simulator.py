import pytest

from lockstep.scheduler import prefixes, request_state
from lockstep.scheduler.block_pool import BlockPool, block_hash
from lockstep.scheduler.request_state import RequestState
from lockstep.scheduler.scheduler import Scheduler
from tests.scheduler.simulator import simulate


def test_every_request_ends_as_it_would_alone():
    seen = []
    for seed in range(4000):
        try:
            seen.append(simulate(seed))
        except Exception as error:
            raise AssertionError(f"replay with simulate({seed})") from error
    for occurrences in zip(*seen, strict=True):  # The runs must reach what they are meant to test.
        assert sum(map(bool, occurrences)) > 200


def hash_forgets_its_parent(patch):
    patch.setattr(request_state, "block_hash", lambda parent, tokens: block_hash(b"", tokens))


def last_block_is_not_released(patch):
    release = BlockPool.release
    patch.setattr(BlockPool, "release", lambda self, blocks: release(self, blocks[:-1]))


def hits_are_not_held(patch):
    patch.setattr(BlockPool, "cost_of_sharing", lambda self, blocks: 0)


def wrong_drafts_count_as_computed(patch):
    advance = RequestState.advance

    def wrong(self, chunk, outcome):
        update = advance(self, chunk, outcome)
        if chunk.drafts:
            self.computed = self.sent = chunk.start + chunk.count
        return update

    patch.setattr(RequestState, "advance", wrong)


def failed_chunks_enter_the_cache(patch):
    stop = Scheduler._stop_running

    def wrong(self, stopped):
        size = self.limits.block_size
        for index, name in enumerate(stopped.block_hashes(0, stopped.computed // size, size)):
            self.pool.publish(stopped.blocks[index], name)
        stop(self, stopped)

    patch.setattr(Scheduler, "_stop_running", wrong)


def the_preempted_go_to_the_back(patch):
    make_room = Scheduler._make_room

    def wrong(self, *arguments):
        before, made = self.preemptions, make_room(self, *arguments)
        if self.preemptions > before:
            for group in self._groups:
                if group.waiting:
                    group.waiting.move_to_end(next(iter(group.waiting)))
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


@pytest.mark.parametrize(
    "plant",
    [
        hash_forgets_its_parent,
        last_block_is_not_released,
        hits_are_not_held,
        wrong_drafts_count_as_computed,
        failed_chunks_enter_the_cache,
        the_preempted_go_to_the_back,
        scores_forget_the_next_token,
        steps_follow_drafts,
        steps_follow_masks,
        a_token_past_the_last_is_fed,
    ],
)
def test_it_catches_a_planted_bug(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises((AssertionError, KeyError)):
        for seed in range(1000):
            simulate(seed)
