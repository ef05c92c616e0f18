"""Runs steps on one rank, in order. On a GPU, the next one starts before the last has ended."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.interface import Array, Stream
from lockstep.kernels.sampling import SampleBatch, Samples
from lockstep.scheduler.messages import Reply, Step
from lockstep.workers.model.cache.placement import Placement
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.pipeline import Links
from lockstep.workers.step.sequence import Sequence, sample_batch
from lockstep.workers.step.shared_rows import least_shared_rows, sample_shared
from lockstep.workers.step.work import StepWork


class Runner:
    logits_bytes = 24 << 20
    """Logits are made in pieces of about this size, so a long prompt's take no more memory."""

    overlaps = False
    """Whether the device computes while the host goes on, and can feed its own tokens forward."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._backend = decoder, decoder.backend
        self._width = decoder.spec.vocab_size
        self.piece = max(32, self.logits_bytes // (4 * self._width))
        self.with_digests = decoder.group.size > 1  # for the rank check
        self.share_rows = least_shared_rows(decoder)
        self._sequences: dict[int, Sequence] = {}
        self._links = Links()
        self._under_way: StepWork | None = None

    def join(self, links: Links) -> None:
        """From now on, steps come from the stage before and go to the next."""
        self._links = links

    def allocate(self, pages: int) -> None:
        self._decoder.allocate(pages)

    def release(self) -> None:
        """Give back the cache, and whatever holds its addresses or the weights'."""
        self._decoder.caches = []

    def on_device(self) -> AbstractContextManager[object]:
        """Around work on the device that is no part of a step."""
        return nullcontext()

    def forget_requests(self) -> None:
        work, self._sequences, self._under_way = self._under_way, {}, None
        if work and work.arrival:
            work.arrival.wait()

    @property
    def busy(self) -> bool:
        """Whether a step has been started and not finished."""
        return self._under_way is not None

    @property
    def done(self) -> bool:
        """Whether there is a step to finish, and that would not wait."""
        work = self._under_way
        return work is not None and (work.arrival is None or work.arrival.done())

    def expect(self, step: Step) -> None:
        """Hear of a step before its turn. If this is called for any step, it must be for all."""
        # On a GPU, a receive that waits would hold multiprocessors that the steps before it need.
        if self._links.stage and step.chunks and not self.overlaps:
            rows, decoder = sum(chunk.count for chunk in step.chunks), self._decoder
            self._links.expect(self._backend, decoder.group, rows, decoder.spec.hidden_size)

    def start(self, step: Step, answer: Callable[[Reply], object]) -> None:
        """If the step before has not been finished, `answer` gets its reply."""

        def answer_last() -> None:
            if self.busy:
                answer(self.finish())

        if not (self.overlaps and step.chunks):
            answer_last()
        work = StepWork(step, self._sequences_of(step))
        if step.chunks:
            with self._launching(work):
                self._decoder.before_wait = answer_last  # Its tokens need not wait for this step.
                try:
                    hidden = self._launch_forward(work)
                finally:
                    self._decoder.before_wait = None
                # The device now has work, so the host can wait for the last step's tokens. The
                # sampler's penalties and bad words need them.
                answer_last()
                if self._decoder.shard.last:
                    self._launch_sampler(work, hidden)
        self._under_way = work

    def finish(self) -> Reply:
        work, self._under_way = self._under_way, None
        assert work
        return work.reply()

    def run(self, step: Step) -> Reply:
        self.start(step, lambda _: None)
        return self.finish()

    def forward(
        self, tokens: NDArray[np.int32], layout: Placement, handed: Array | None = None
    ) -> tuple[Array, Stream]:
        return self._decoder.forward(self._decoder.inputs(tokens, layout, handed))

    def sample(
        self, hidden: Array, batch: SampleBatch
    ) -> tuple[Samples, NDArray[np.uint64] | None]:
        """Each row's sample, and the digest of its logits. All ranks must call this together."""
        backend = self._backend
        if self.share_rows is None or len(hidden) < self.share_rows:
            logits = self._decoder.logits(hidden)
            samples = backend.sample(logits, batch)
            return samples, backend.digests(logits) if self.with_digests else None
        own = partial(self._sample_words, most=batch.most_alternatives)
        words = sample_shared(self._decoder, hidden, batch, own)
        on_host = backend.download(words)
        return Samples.of_words(on_host[:, 2:], words[:, 2:]), on_host[:, :2].view(np.uint64)[:, 0]

    def _sample_words(self, logits: Array, batch: SampleBatch, most: int) -> Array:
        """On the device: two words of each row's digest, and then those of `Samples.of_words`."""
        got, digests = self._backend.sample(logits, batch), self._backend.digests(logits)
        spare = (0, 0), (0, most - batch.most_alternatives)
        tops = [np.pad(top, spare) for top in (got.top_tokens, got.top_logprobs)]
        fields: list[Array] = [digests, got.tokens, got.logprobs, got.ranks]
        return np.hstack([part.view(np.int32) for part in [f[:, None] for f in fields] + tops])

    def _launching(self, work: StepWork) -> AbstractContextManager[None]:
        """Around all of a step's work on the device, none of which reads a result."""
        return nullcontext()

    def _sequences_of(self, step: Step) -> list[Sequence]:
        for request in step.dropped:
            del self._sequences[request]
        for admission in step.admitted:
            sibling = None if admission.sibling is None else self._sequences[admission.sibling]
            self._sequences[admission.request] = Sequence(admission, self._width, sibling)
        for chunk in step.chunks:
            if chunk.new_pages:
                self._sequences[chunk.request].pages.extend(chunk.new_pages)
        return [self._sequences[chunk.request] for chunk in step.chunks]

    def _launch_forward(self, work: StepWork) -> Array:
        backend, group, links = self._backend, self._decoder.group, self._links
        tokens, layout = np.array(work.tokens, np.int32), work.placement(self._decoder.plan.kinds)
        handed = links.receive(backend, group, len(tokens), self._decoder.spec.hidden_size)
        if handed is not None:
            work.received = backend.digests(handed)
        hidden, stream = self.forward(tokens, layout, handed)
        if (sent := links.send(group, stream)) is not None:
            work.sent = backend.digests(sent)
        work.flags = backend.download(stream.flags)
        if self.with_digests:
            # Not of the rows that were sent, whose padding depends on the number of ranks.
            own = backend.digests(hidden if sent is None else stream.residual)
            work.checks = [own, backend.download(stream.checksums)]
        return hidden

    def _launch_sampler(self, work: StepWork, hidden: Array) -> None:
        backend, sequences, chunks = self._backend, work.sequences, work.chunks
        work.stand_in_for_failed_draws()
        # Flagged rows go through as well: ranks that disagree on a flag must still make the same
        # collective calls, or they would hang instead of being caught.
        for begin in range(0, len(work.wanted), self.piece):
            piece = work.wanted[begin : begin + self.piece]
            whole = len(piece) == len(hidden)
            rows = hidden if whole else hidden[backend.upload(work.rows_of(piece))]
            batch = sample_batch([(sequences[at], chunks[at], p) for at, p in piece], self._width)
            work.pieces.append((piece, *self.sample(rows, batch)))
