"""A step on its way through a rank: how its chunks become rows, and its results outcomes."""

from itertools import accumulate
from typing import Any, Protocol, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from lockstep.kernels.sampling import NOT_FINITE, Samples
from lockstep.scheduler.cache.kinds import Kind
from lockstep.scheduler.messages import Failure, Outcome, Reply, Score, Step
from lockstep.workers.model.cache.placement import Placement, place
from lockstep.workers.step.sequence import Sequence

Wanted: TypeAlias = list[tuple[int, int]]
"""The rows that need logits: the number of each one's chunk, and its position."""


class Pending(Protocol):
    """Results that are still on a device."""

    def done(self) -> bool: ...

    def wait(self) -> None: ...


class StepWork:
    def __init__(self, step: Step, sequences: list[Sequence]) -> None:
        self.number, self.chunks, self.sequences = step.number, step.chunks, sequences
        self.starts = [0, *accumulate([chunk.count for chunk in step.chunks])]
        self.wanted: Wanted = []
        self.fed: list[int] = []
        """The chunks whose token the step before has not delivered. Token 0 stands in for it."""
        self.tokens: list[int] = []
        for at, (sequence, chunk) in enumerate(zip(sequences, step.chunks, strict=True)):
            start, end = chunk.start, chunk.start + chunk.count
            if start < sequence.known:
                self.tokens += sequence.tokens[start : end - len(chunk.drafts)]
            elif chunk.recurrence and chunk.recurrence.tokens:
                self.tokens += chunk.recurrence.tokens
            else:
                self.tokens.append(chunk.token or 0)
                if chunk.token is None:
                    self.fed.append(at)
            self.tokens += chunk.drafts
            if chunk.scored == 1:
                self.wanted.append((at, end - 1))
            else:
                self.wanted += [(at, position) for position in range(end - chunk.scored, end)]

        # What the device makes of it. None of it may be read before `arrival` has been waited for.
        self.arrival: Pending | None = None
        self.flags: NDArray[Any] = np.zeros(0)
        self.checks: list[NDArray[Any]] = []  # of each row, for the rank check
        self.pieces: list[tuple[Wanted, Samples, NDArray[Any] | None]] = []
        self.received: NDArray[Any] | None = None
        self.sent: NDArray[Any] | None = None

    def placement(self, kinds: tuple[Kind, ...]) -> Placement:
        starts, chunks = np.array(self.starts, np.int32), self.chunks
        plans = [chunk.recurrence for chunk in chunks] if kinds[0].recurrent else []
        pages = [sequence.pages for sequence in self.sequences]
        return place(kinds, starts, [chunk.start for chunk in chunks], pages, plans)

    def rows_of(self, wanted: Wanted) -> NDArray[np.int32]:
        starts, chunks = self.starts, self.chunks
        return np.array([starts[at] + p - chunks[at].start for at, p in wanted], np.int32)

    def feed_from(self, last: "StepWork") -> tuple[list[int], list[int]]:
        """The rows that are fed, and for each, which of the `last` step's samples is its token."""
        starts, sequences, earlier = self.starts, self.sequences, last.sequences
        draws = {earlier[at]: nth for nth, (at, _) in enumerate(last.wanted)}
        return [starts[at] for at in self.fed], [draws[sequences[at]] for at in self.fed]

    def stand_in_for_failed_draws(self) -> None:
        """Such a request has ended, and the driver will pass over its chunk."""
        for at in self.fed:
            if self.sequences[at].known <= self.chunks[at].start:
                self.sequences[at].settle([0])

    def reply(self) -> Reply:
        """Wait for the results, and add what was drawn to the sequences."""
        if self.arrival:
            self.arrival.wait()
        outcomes = [Outcome([]) for _ in self.chunks]
        self._inspect(outcomes)
        drawn: dict[int, list[int]] = {}
        for piece in self.pieces:
            self._score(outcomes, drawn, *piece)
        for at, tokens in drawn.items():
            self.sequences[at].settle(tokens)
        return Reply(self.number, outcomes, _digest(self.received), _digest(self.sent))

    def _inspect(self, outcomes: list[Outcome]) -> None:
        """Each chunk's first flagged position, and a digest of what this rank alone made of it."""
        starts = self.starts
        if self.flags.any():
            for at, chunk in enumerate(self.chunks):
                if len(flagged := np.flatnonzero(self.flags[starts[at] : starts[at + 1]])):
                    outcomes[at].failure = Failure(chunk.start + int(flagged[0]), "overflow")
        if self.checks:
            rows = np.stack(self.checks, axis=1, dtype=np.uint64, casting="unsafe").tobytes()
            size, digest = 8 * len(self.checks), xxhash.xxh3_64_intdigest
            for outcome, begin, end in zip(outcomes, starts, starts[1:], strict=False):
                outcome.hidden_digest = digest(rows[size * begin : size * end])

    def _score(
        self,
        outcomes: list[Outcome],
        drawn: dict[int, list[int]],
        wanted: Wanted,
        samples: Samples,
        digests: NDArray[Any] | None,
    ) -> None:
        words = b"" if digests is None else digests.tobytes()
        scores = map(Score, samples.tokens.tolist(), samples.logprobs.tolist())
        for row, ((at, position), score) in enumerate(zip(wanted, scores, strict=True)):
            outcome, sequence = outcomes[at], self.sequences[at]
            if words:
                own = words[8 * row : 8 * row + 8]
                outcome.logits_digest = xxhash.xxh3_64_intdigest(own, outcome.logits_digest)
            tokens, drafts = drawn.setdefault(at, []), self.chunks[at].drafts
            astray = tokens and tokens != drafts[: len(tokens)]  # It never reaches this position.
            if astray or (outcome.failure and outcome.failure.position <= position):
                continue
            if score.token < 0:
                overflowed = score.token == NOT_FINITE
                outcome.failure = Failure(position, "overflow" if overflowed else "nothing to draw")
                continue
            if sequence.ranks and (count := sequence.alternatives(position)) >= 0:
                score.rank, score.alternatives = _ranking(samples, row, count)
            outcome.scores.append(score)
            if position + 1 >= sequence.known:
                tokens.append(score.token)
                if outcome.failure and tokens != drafts[: len(tokens)]:
                    outcome.failure = None  # It was of a wrong draft.


def _digest(rows: NDArray[Any] | None) -> int:
    return 0 if rows is None else xxhash.xxh3_64_intdigest(rows.tobytes())


def _ranking(samples: Samples, row: int, count: int) -> tuple[int, tuple[tuple[int, float], ...]]:
    tokens, logprobs = samples.top_tokens[row, :count], samples.top_logprobs[row, :count]
    return int(samples.ranks[row]), tuple(zip(tokens.tolist(), logprobs.tolist(), strict=True))
