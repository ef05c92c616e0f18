"""Runs one step on one rank."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import xxhash
from numpy.typing import NDArray

from lockstep.kernels.interface import Array, Layout, Stream
from lockstep.kernels.sampling import NOT_FINITE, Samples
from lockstep.scheduler.messages import Chunk, Failure, Outcome, Reply, Score, Step
from lockstep.workers.decoder import Decoder
from lockstep.workers.sequence import Sequence, sample_batch

_LOGITS_BYTES = 24 << 20
"""Logits are made in pieces of about this size, so scoring a long prompt takes no more memory."""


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


class Runner:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._backend = decoder, decoder.backend
        self._width = decoder.spec.vocab_size
        self._piece = max(32, _LOGITS_BYTES // (4 * self._width))
        self._checked = decoder.group.size > 1
        self._sequences: dict[int, Sequence] = {}

    def run(self, step: Step) -> Reply:
        for request in step.dropped:
            del self._sequences[request]
        for admission in step.admitted:
            self._sequences[admission.request] = Sequence(admission, self._width)
        sequences = [self._sequences[chunk.request] for chunk in step.chunks]
        for sequence, chunk in zip(sequences, step.chunks, strict=True):
            sequence.blocks += chunk.new_blocks
        if not sequences:
            return Reply(step.number, [])

        starts = [0, *accumulate(chunk.count for chunk in step.chunks)]
        inputs = self._decoder.inputs(*self._lay_out(step.chunks, sequences, starts))
        hidden, stream = self._decoder.forward(inputs)
        outcomes = self._inspect(step.chunks, starts, hidden, stream)

        works = list(map(_Work, sequences, step.chunks, outcomes))
        wanted = [
            (starts[at] + offset, work, work.chunk.start + offset)
            for at, work in enumerate(works)
            for offset in range(work.chunk.count - work.chunk.scored, work.chunk.count)
        ]
        for begin in range(0, len(wanted), self._piece):
            self._score(hidden, wanted[begin : begin + self._piece])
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

    def _inspect(
        self, chunks: list[Chunk], starts: list[int], hidden: Array, stream: Stream
    ) -> list[Outcome]:
        """Each chunk's first flagged position, and a digest of what this rank alone made of it."""
        outcomes = [Outcome([]) for _ in chunks]
        flags = self._backend.download(stream.flags)
        if flags.any():
            for at, chunk in enumerate(chunks):
                if len(flagged := np.flatnonzero(flags[starts[at] : starts[at + 1]])):
                    outcomes[at].failure = Failure(chunk.start + int(flagged[0]), "overflow")
        if self._checked:
            checksums = self._backend.download(stream.checksums).astype(np.uint64)
            rows = np.stack([self._backend.digests(hidden), checksums], axis=1)
            for at, outcome in enumerate(outcomes):
                own = rows[starts[at] : starts[at + 1]]
                outcome.hidden_digest = xxhash.xxh3_64_intdigest(own.tobytes())
        return outcomes

    def _score(self, hidden: Array, wanted: list[tuple[int, _Work, int]]) -> None:
        # Flagged rows go through as well: ranks that disagree on a flag must still make the same
        # collective calls, or they would hang instead of being caught.
        rows = self._backend.upload(np.array([row for row, _, _ in wanted], np.int32))
        logits = self._decoder.logits(hidden[rows])
        batch = sample_batch(((w.sequence, w.chunk, at) for _, w, at in wanted), self._width)
        samples = self._backend.sample(logits, batch)
        digests = self._backend.digests(logits) if self._checked else None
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
