"""Sends one made-up sequence through a loaded model in different ways, and compares the bits."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from lockstep.kernels.checks.extras import Extra
from lockstep.kernels.checks.findings import Finding, digest_of, one_nan, same_bits
from lockstep.kernels.checks.inputs import made_up
from lockstep.kernels.grid import DOUBLE_HEAD
from lockstep.kernels.interface import Array, Layout, Stream
from lockstep.scheduler.cache.kinds import pages_of_block, pages_of_state
from lockstep.workers.model.cache.placement import Placement, spread
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.spec import ModelSpec
from lockstep.workers.pipeline import Links

Forward: TypeAlias = Callable[[NDArray[np.int32], Placement, Array | None], tuple[Array, Stream]]
Trace: TypeAlias = NDArray[np.uint64]

_NEIGHBOURS = (7, 1)  # tokens of the sequences before and after
_RESULT_LENGTH = 4


def extras_of(spec: ModelSpec) -> list[Extra]:
    """The kernels to check at start, beyond those of every model."""
    used: dict[Extra, object] = {
        "experts": spec.mixture,
        "sinks": spec.sinks,
        "wide norms": spec.wide_qk_norm,
        "delta rule": spec.delta,
        "gates": spec.gated_attention or spec.layer_embedding_size,
        "joinings": spec.layer_scalars,
        "double heads": spec.value_norm or DOUBLE_HEAD in spec.head_dims,
    }
    used |= {scheme.format: True for scheme in (spec.schemes or {}).values()}
    return [extra for extra, feature in used.items() if feature]


def _hashes(rows: NDArray[Any]) -> NDArray[np.uint64]:
    """Unlike `Backend.digests`, these are the same on every device."""
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in one_nan(rows)], np.uint64)


class Probe:
    """It overwrites the cache's first `pages`. All ranks must make the same calls."""

    def __init__(self, decoder: Decoder, length: int) -> None:
        self._decoder, self._length = decoder, length
        self._own = -(-length // decoder.backend.block_size)
        self._blocks, kinds = self._own + len(_NEIGHBOURS), decoder.plan.kinds
        first, states = self._blocks * pages_of_block(kinds), 1 + len(_NEIGHBOURS)
        self.pages = first + states * pages_of_state(kinds)
        self._states = np.arange(first, self.pages, dtype=np.int32).reshape(states, -1)
        ids = (made_up("tokens", length).astype(np.float64) + 0.5) * decoder.spec.vocab_size
        self._tokens = ids.astype(np.int32)
        self._turn = 0

    def _layout(self, spans: list[tuple[range, NDArray[np.int64]]]) -> Placement:
        size = self._decoder.backend.block_size
        slots = [table[at // size] * size + at % size for span, table in spans for at in span]
        starts = np.cumsum([0, *(len(span) for span, _ in spans)])
        positions = [at for span, _ in spans for at in span]
        tables = [table for _, table in spans]
        layout = Layout(*(np.array(v, np.int32) for v in (starts, positions, slots, tables)))
        return spread(self._decoder.plan.kinds, layout, np.roll(self._states, self._turn, 0))

    def _handed(self, layout: Placement) -> Array | None:
        """A later stage of a pipeline is probed alone, on a made-up residual."""
        if (rows := self._decoder.blank_handover(len(layout.positions))) is None:
            return None
        hidden = self._decoder.spec.hidden_size
        residuals = made_up("residual", self._length, hidden)
        rows[:, :hidden] = residuals[layout.positions].view(np.int32)
        return self._decoder.backend.upload(rows)

    def trace(self, forward: Forward, cuts: Sequence[int] = (), company: bool = False) -> Trace:
        """Two words for each position, and two for the last logits. A negative cut counts from the
        end. The first word is of bits that reach the answer, and the second is the rank check's."""
        backend, length, words = self._decoder.backend, self._length, []
        # Other blocks each time, so that what an earlier trace wrote cannot stand in for a write.
        self._turn += 1
        blocks = np.roll(np.arange(self._blocks), self._turn)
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
            hidden, stream = forward(self._tokens[layout.positions], layout, self._handed(layout))
            own = slice(first, first + end - begin)
            checksums, flags = (backend.download(v)[own] for v in (stream.checksums, stream.flags))
            columns = _hashes(backend.download(hidden)[own]), checksums.view(np.uint32), flags != 0
            words.append(np.stack(columns, 1, dtype=np.uint64))
        last, logits = backend.upload(np.array([own.stop - 1], np.int32)), 0
        if self._decoder.shard.last:
            [logits] = _hashes(backend.download(self._decoder.logits(hidden[last])))
        trace = np.concatenate([*words, np.array([[logits, 0, 0]], np.uint64)])
        trace[trace[:, 2].cumsum() > 0, 0] = 0  # A request ends at its first flagged position.
        return trace[:, :2]

    def compare(self, wanted: Trace, eager: Forward, graphs: Forward | None) -> list[Finding]:
        traces = {
            "batch": self.trace(eager, company=True),
            "chunk": self.trace(eager, (5, 22, 92)),
            "prefill against decode": self.trace(eager, (-3, -2, -1)),
        }
        if graphs:
            traces["graph against eager"] = self.trace(graphs, (1, -25, -5, -2, -1))
        return [same_bits(f"model: {name}", (got, wanted)) for name, got in traces.items()]


def answer_bits(trace: Trace) -> Trace:
    """What arithmetic 2 makes the same on every device."""
    return trace[:, 0]


def model_result(decoder: Decoder, max_length: int, links: Links) -> str:
    """A digest of what the whole model, through all stages, makes of a few tokens."""
    probe, backend = Probe(decoder, min(_RESULT_LENGTH, max_length)), decoder.backend

    def forward(tokens: NDArray[np.int32], layout: Placement, _: Array) -> tuple[Array, Stream]:
        handed = links.receive(backend, decoder.group, len(tokens), decoder.spec.hidden_size)
        hidden, stream = decoder.forward(decoder.inputs(tokens, layout, handed))
        links.send(decoder.group, stream)
        return hidden, stream

    caches = decoder.caches
    decoder.allocate(probe.pages)
    digest = bytes.fromhex(digest_of(answer_bits(probe.trace(forward))))
    decoder.caches = caches
    return links.from_last(backend, digest).hex()
