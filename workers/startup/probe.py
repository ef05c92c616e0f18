"""Sends one made-up sequence through a loaded model in different ways, and compares the bits."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.checks.findings import Finding, same_bits
from lockstep.kernels.checks.known_answer import made_up
from lockstep.kernels.interface import Array, Layout, Stream
from lockstep.workers.model.decoder import Decoder

Forward: TypeAlias = Callable[[NDArray[np.int32], Layout], tuple[Array, Stream]]
Trace: TypeAlias = NDArray[np.uint64]

_NEIGHBOURS = (7, 1)  # tokens of the sequences before and after


class Probe:
    """It overwrites the cache's first `blocks`. All ranks must make the same calls."""

    def __init__(self, decoder: Decoder, length: int) -> None:
        self._decoder, self._length = decoder, length
        self._own = -(-length // decoder.backend.block_size)
        self.blocks = self._own + len(_NEIGHBOURS)
        spread = (made_up("tokens", length).astype(np.float64) + 0.5) * decoder.spec.vocab_size
        self._tokens = spread.astype(np.int32)
        self._turn = 0

    def _layout(self, spans: list[tuple[range, NDArray[np.int64]]]) -> Layout:
        size = self._decoder.backend.block_size
        slots = [table[at // size] * size + at % size for span, table in spans for at in span]
        starts = np.cumsum([0, *(len(span) for span, _ in spans)])
        positions = [at for span, _ in spans for at in span]
        tables = [table for _, table in spans]
        return Layout(*(np.array(v, np.int32) for v in (starts, positions, slots, tables)))

    def trace(self, forward: Forward, cuts: Sequence[int] = (), company: bool = False) -> Trace:
        """A word for each position's hidden row, one for its residual's checksum and flag, and one
        for the last logits. A negative cut counts from the end."""
        backend, length, words = self._decoder.backend, self._length, []
        # Other blocks each time, so that what an earlier trace wrote cannot stand in for a write.
        self._turn += 1
        blocks = np.roll(np.arange(self.blocks), self._turn)
        others = [
            (range(min(count, length)), np.full(self._own, block))
            for count, block in zip(_NEIGHBOURS, blocks[self._own :], strict=True)
            if company
        ]
        first = len(others[0][0]) if company else 0
        for begin, end in pairwise(sorted({0, length, *(cut % length for cut in cuts)})):
            layout = self._layout(
                [*others[:1], (range(begin, end), blocks[: self._own]), *others[1:]]
            )
            hidden, stream = forward(self._tokens[layout.positions], layout)
            own = slice(first, first + end - begin)
            state = np.stack([backend.download(v) for v in (stream.checksums, stream.flags)], 1)
            state = state.astype(np.uint32).view(np.uint64)[own, 0]
            words.append(np.stack([backend.digests(hidden)[own], state], 1).ravel())
        last = backend.upload(np.array([own.stop - 1], np.int32))
        return np.concatenate([*words, backend.digests(self._decoder.logits(hidden[last]))])

    def compare(self, wanted: Trace, eager: Forward, graphs: Forward | None) -> list[Finding]:
        traces = {
            "batch": self.trace(eager, company=True),
            "chunk": self.trace(eager, (5, 22, 92)),
            "prefill against decode": self.trace(eager, (-3, -2, -1)),
        }
        if graphs:
            traces["graph against eager"] = self.trace(graphs, (1, -25, -5, -2, -1))
        return [same_bits(f"model: {name}", (got, wanted)) for name, got in traces.items()]
