"""Runs one step on one rank."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from lockstep.kernels.interface import Array, Layout, Stream
from lockstep.kernels.sampling import NOT_FINITE, Samples
from lockstep.scheduler.messages import Chunk, Failure, Outcome, Reply, Score, Step
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.step.sequence import Sequence, sample_batch


@dataclass(slots=True)
class _Work:
    """A chunk on its way through a step."""

    sequence: Sequence
    chunk: Chunk
    outcome: Outcome
    drawn: list[int] = field(default_factory=list)
    astray: bool = False  # A draft was wrong, so the request never reaches the later positions.

    def take(self, position: int, score: Score) -> None:
        outcome = self.outcome
        if self.astray or (outcome.failure and outcome.failure.position <= position):
            return
        if score.token < 0:
            overflowed = score.token == NOT_FINITE
            outcome.failure = Failure(position, "overflow" if overflowed else "nothing to draw")
            return
        outcome.scores.append(score)
        if position + 1 >= self.sequence.known:
            nth = len(self.drawn)
            self.drawn.append(score.token)
            if self.chunk.drafts[nth : nth + 1] != [score.token]:
                self.astray, outcome.failure = True, None


Wanted: TypeAlias = list[tuple[int, _Work, int]]
"""The rows that need logits, each with its chunk and its position."""

Results: TypeAlias = tuple[list[NDArray[Any]], list[tuple[Wanted, Samples, NDArray[Any] | None]]]
"""The rows' flags, with what the rank check needs, and each piece's samples and digests."""


class Runner:
    logits_bytes = 24 << 20
    """Logits are made in pieces of about this size, so a long prompt's take no more memory."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._backend = decoder, decoder.backend
        self._width = decoder.spec.vocab_size
        self.piece = max(32, self.logits_bytes // (4 * self._width))
        self.with_digests = decoder.group.size > 1  # for the rank check
        self._sequences: dict[int, Sequence] = {}

    def allocate(self, blocks: int) -> None:
        self._decoder.allocate(blocks)

    def forget_requests(self) -> None:
        self._sequences = {}

    def run(self, step: Step) -> Reply:
        for request in step.dropped:
            del self._sequences[request]
        for admission in step.admitted:
            sibling = None if admission.sibling is None else self._sequences[admission.sibling]
            self._sequences[admission.request] = Sequence(admission, self._width, sibling)
        sequences = [self._sequences[chunk.request] for chunk in step.chunks]
        for sequence, chunk in zip(sequences, step.chunks, strict=True):
            sequence.blocks += chunk.new_blocks
        if not sequences:
            return Reply(step.number, [])

        starts = [0, *accumulate(chunk.count for chunk in step.chunks)]
        tokens, layout = self._lay_out(step.chunks, sequences, starts)
        outcomes = [Outcome([]) for _ in sequences]
        works = list(map(_Work, sequences, step.chunks, outcomes))
        wanted = [
            (starts[at] + offset, work, work.chunk.start + offset)
            for at, work in enumerate(works)
            for offset in range(work.chunk.count - work.chunk.scored, work.chunk.count)
        ]
        per_row, pieces = self._compute(tokens, layout, wanted)
        _inspect(works, starts, *per_row)
        for piece in pieces:
            _score(*piece)
        for work in works:
            work.sequence.settle(work.drawn)
        return Reply(step.number, outcomes)

    def _lay_out(
        self, chunks: list[Chunk], sequences: list[Sequence], starts: list[int]
    ) -> tuple[NDArray[np.int32], Layout]:
        size = self._backend.block_size
        tables = np.zeros((len(chunks), max(len(s.blocks) for s in sequences)), np.int32)
        tokens, positions, slots = [], [], []
        for at, (sequence, chunk) in enumerate(zip(sequences, chunks, strict=True)):
            span, blocks = range(chunk.start, chunk.start + chunk.count), sequence.blocks
            tables[at, : len(blocks)] = blocks
            tokens += sequence.tokens[span.start : span.stop] + chunk.drafts
            positions += list(span)
            slots += [blocks[position // size] * size + position % size for position in span]
        ids, *arrays = (np.array(v, np.int32) for v in (tokens, starts, positions, slots))
        return ids, Layout(arrays[0], arrays[1], arrays[2], tables)

    def forward(self, tokens: NDArray[np.int32], layout: Layout) -> tuple[Array, Stream]:
        return self._decoder.forward(self._decoder.inputs(tokens, layout))

    def _compute(self, tokens: NDArray[np.int32], layout: Layout, wanted: Wanted) -> Results:
        """All of a step's work on the device. It reads no result, so they may arrive at its end."""
        backend, pieces = self._backend, []
        hidden, stream = self.forward(tokens, layout)
        per_row = [backend.download(stream.flags)]
        if self.with_digests:
            per_row += [backend.digests(hidden), backend.download(stream.checksums)]
        # Flagged rows go through as well: ranks that disagree on a flag must still make the same
        # collective calls, or they would hang instead of being caught.
        for begin in range(0, len(wanted), self.piece):
            piece = wanted[begin : begin + self.piece]
            rows = backend.upload(np.array([row for row, _, _ in piece], np.int32))
            logits = self._decoder.logits(hidden[rows])
            batch = sample_batch(((w.sequence, w.chunk, at) for _, w, at in piece), self._width)
            samples = backend.sample(logits, batch)
            pieces.append((piece, samples, backend.digests(logits) if self.with_digests else None))
        return per_row, pieces


def _inspect(
    works: list[_Work], starts: list[int], flags: NDArray[Any], *checks: NDArray[Any]
) -> None:
    """Each chunk's first flagged position, and a digest of what this rank alone made of it."""
    if flags.any():
        for at, work in enumerate(works):
            if len(flagged := np.flatnonzero(flags[starts[at] : starts[at + 1]])):
                work.outcome.failure = Failure(work.chunk.start + int(flagged[0]), "overflow")
    if checks:
        rows = np.stack(checks, axis=1, dtype=np.uint64, casting="unsafe")
        for at, work in enumerate(works):
            own = rows[starts[at] : starts[at + 1]]
            work.outcome.hidden_digest = xxhash.xxh3_64_intdigest(own.tobytes())


def _score(wanted: Wanted, samples: Samples, digests: NDArray[Any] | None) -> None:
    tokens, logprobs = samples.tokens.tolist(), samples.logprobs.tolist()
    for at, (_, work, position) in enumerate(wanted):
        if digests is not None:
            before = work.outcome.logits_digest
            work.outcome.logits_digest = xxhash.xxh3_64_intdigest(digests[at].tobytes(), before)
        score = Score(tokens[at], logprobs[at])
        if (count := work.sequence.alternatives(position)) >= 0:
            score.rank, score.alternatives = _ranking(samples, at, count)
        work.take(position, score)


def _ranking(samples: Samples, row: int, count: int) -> tuple[int, tuple[tuple[int, float], ...]]:
    tokens, logprobs = samples.top_tokens[row, :count], samples.top_logprobs[row, :count]
    return int(samples.ranks[row]), tuple(zip(tokens.tolist(), logprobs.tolist(), strict=True))
