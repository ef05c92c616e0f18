"""Computes a `Check` on a rank that does not serve yet. Every sound group gives the same bits."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from lockstep.cluster.replica.wire import Check
from lockstep.cluster.settings import Settings
from lockstep.scheduler.cache.pages import Held, Hit, Pages
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Admission, Chunk, Outcome, Reply, Sampling, Step


def standard_check(
    vocabulary: int, max_length: int, kinds: Sequence[Settings], length: int = 4
) -> Check:
    """A few tokens that every group computes before it serves, and that fit a step of each."""
    token_budget = min(kind.max_num_batched_tokens for kind in kinds)
    length = max(1, min(length, max_length - 1, token_budget))
    tokens = [token % vocabulary for token in range(length)]
    admission = Admission(0, tokens, len(tokens), Sampling(0, 1, vocabulary, temperature=0))
    return Check(admission, Chunk(0, 0, len(tokens), 1, []))


def recompute(check: Check, run: Callable[[Step], Reply], limits: Limits) -> Outcome:
    """Prefill all that comes before the chunk, and then run the chunk as it was."""
    last, request, budget = check.chunk, check.chunk.request, limits.step_budget
    chunks = [
        Chunk(request, start, min(budget, last.start - start), 0, [])
        for start in range(0, last.start, budget)
    ]
    pages, admitted = Pages(limits.pages, limits.block_size, limits.kinds), [check.admission]
    pages.start(held := Held(), Hit())
    for chunk in (*chunks, replace(last)):
        end = chunk.start + chunk.count
        chunk.new_pages = pages.grow(held, end)
        if pages.state_pages:
            chunk.recurrence = pages.recur(held, chunk.start, end, snapshots=False)
        reply, admitted = run(Step(0, [], admitted, [chunk])), []
        pages.land(held, chunk.start, end, None)
    run(Step(0, [request], [], []))
    [outcome] = reply.outcomes
    return Outcome(outcome.scores, outcome.failure) if check.scores_only else outcome
