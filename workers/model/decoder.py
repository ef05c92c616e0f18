"""The forward pass of every family on one rank: the embedding, each block, and the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.interface import Array, Backend, Layout, Stream
from lockstep.kernels.rotary import Angles
from lockstep.workers.collectives import Group, TorchGroup, empty_beside
from lockstep.workers.model.blocks.block import Block, Rows
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.weights import Weights
from lockstep.workers.pipeline import handover_width, unpacked
from lockstep.workers.wire import MOST_SUMS, NarrowWire

_NARROW_ROWS = 16
"""With fewer, a collective's latency outweighs its bytes, even at 1 Gbit/s."""


@dataclass(slots=True)
class Inputs:
    """A step's rows, on the device."""

    table_rows: Array  # token ids, counted from the start of this rank's vocabulary
    angles: list[Array]  # one for each of the model's rotary tables
    layout: Layout
    handed: Array | None = None  # the rows that the stage before handed over

    @staticmethod
    def of(arrays: list[Array], handed: Array | None = None) -> "Inputs":
        """From `Decoder.host_inputs`, once they are on the device."""
        return Inputs(arrays[0], arrays[1:-4], Layout(*arrays[-4:]), handed)


class _Scattered:
    """The reduce-scatter form: a rank adds to and normalises only its own rows of the stream."""

    def __init__(self, group: TorchGroup, stream: Stream) -> None:
        self._group, self._stream, self._rows = group, stream, len(stream.flags)
        self.reduce_scatter, own = group.reduce_scatter, group.own_rows(self._rows)
        self._own = Stream(stream.residual[own], stream.flags[own], stream.checksums[own])

    def add_norm(self, backend: Backend, sums: Array, by: Block, norm: Array, eps: float) -> Array:
        """`sums` are of this rank's rows."""
        x = backend.add_norm(self._own, norm, eps, sums, by.bias, by.post_norm)
        return self._group.gather_rows(x, self._rows)

    def gathered(self, with_residual: bool) -> Stream:
        """Every row's flag and checksum. Unless asked for, other ranks' residuals stay stale."""
        gather, own, rows = self._group.gather_rows, self._own, self._rows
        residual = gather(own.residual, rows) if with_residual else self._stream.residual
        return Stream(residual, gather(own.flags, rows), gather(own.checksums, rows))


def _copy(values: Array) -> Array:
    copy = empty_beside(values, *values.shape)
    copy[...] = values
    return copy


class Decoder:
    def __init__(
        self, shard: Shard, weights: Weights, backend: Backend, group: Group, max_length: int
    ) -> None:
        self.spec = spec = shard.spec
        self.backend, self.group = backend, group
        self.shard, self.weights = shard, weights
        ropes = dict.fromkeys(layer.rope for layer in spec.layers)
        self._angles = {rope: Angles(rope, spec.head_dim, max_length) for rope in ropes}
        self.caches: list[Array | None] = []  # of each block
        self.scatter_rows: int | None = None
        """Steps of at least this many rows take the reduce-scatter form, in a `TorchGroup`."""
        self.wire: NarrowWire | None = None
        if isinstance(group, TorchGroup) and group.size > 1 and backend.arithmetic == 2:
            self.wire = NarrowWire(group, backend, len(weights.blocks))
        self.narrow_rows = _NARROW_ROWS
        """Steps of at least this many rows take the `wire`, and end with a wait for the device."""
        self.before_wait: Callable[[], None] | None = None

    def allocate(self, blocks: int) -> None:
        if self.wire:
            self.wire.forget()
        self.caches = [block.new_cache(self.backend, blocks) for block in self.weights.blocks]

    def inputs(
        self, tokens: NDArray[np.int32], layout: Layout, handed: Array | None = None
    ) -> Inputs:
        """Move a step's rows from the host to the device."""
        return Inputs.of(list(map(self.backend.upload, self.host_inputs(tokens, layout))), handed)

    def blank_handover(self, rows: int) -> NDArray[np.int32] | None:
        """For a trial of this stage alone. The first stage needs none."""
        width = handover_width(self.spec.hidden_size, self.group.size)
        return None if self.shard.first else np.zeros((rows, width), np.int32)

    def host_inputs(self, tokens: NDArray[np.int32], layout: Layout) -> list[NDArray[Any]]:
        return [
            tokens - np.int32(self.shard.vocab_start),
            *[angles.at(layout.positions) for angles in self._angles.values()],
            *(layout.starts, layout.positions, layout.slots, layout.tables),
        ]

    def forward(self, inputs: Inputs) -> tuple[Array, Stream]:
        """The final hidden rows, normalised, and the stream that they came from."""
        return self.layers(inputs, self.embed(inputs))

    def embed(self, inputs: Inputs) -> Stream:
        if inputs.handed is not None:
            return unpacked(inputs.handed, self.spec.hidden_size)
        backend, scale = self.backend, self.spec.embedding_scale
        stream = backend.embed(self.weights.embedding, inputs.table_rows, scale)
        # One rank holds each token and the others give zeros, so summing the bits is exact.
        self.group.all_reduce(backend.as_int64(stream.residual))
        return stream

    def layers(self, inputs: Inputs, stream: Stream) -> tuple[Array, Stream]:
        wire, rows = self.wire, len(stream.flags)
        if wire and self.narrow_rows <= rows <= MOST_SUMS // self.spec.hidden_size:
            first_try = Stream(*map(_copy, (stream.residual, stream.flags, stream.checksums)))
            wire.begin()
            results = self._blocks(inputs, first_try, wire)
            if wire.complete(self.before_wait):
                return results
            # Some sums were wrong. The second try overwrites all that they put in the cache.
            del first_try, results
        return self._blocks(inputs, stream, None)

    def _blocks(
        self, inputs: Inputs, stream: Stream, wire: NarrowWire | None
    ) -> tuple[Array, Stream]:
        """Only kernels and collectives may touch an array here, since this may be recorded."""
        backend, blocks, eps = self.backend, self.weights.blocks, self.spec.norm_eps
        angles = dict(zip(self._angles, inputs.angles, strict=True))
        rows = Rows(backend, stream, inputs.layout, angles)
        scattered = self._scattered(stream) if self.scatter_rows else None
        x = backend.add_norm(stream, blocks[0].norm, eps)
        # A stage that hands its stream on has no use for the last norm, so any weight will do.
        last_norm = self.weights.final_norm if self.shard.last else blocks[0].norm
        next_norms = [block.norm for block in blocks[1:]] + [last_norm]
        for nth, (block, cache, norm) in enumerate(
            zip(blocks, self.caches, next_norms, strict=True)
        ):
            sums = block.forward(rows, x, cache)
            if scattered:
                sums = wire.reduce_scatter(sums, nth) if wire else scattered.reduce_scatter(sums)
                x = scattered.add_norm(backend, sums, block, norm, eps)
                continue
            if wire:
                wire.all_reduce(sums, nth)
            else:
                self.group.all_reduce(sums)
            x = backend.add_norm(stream, norm, eps, sums, block.bias, block.post_norm)
        return x, scattered.gathered(not self.shard.last) if scattered else stream

    def _scattered(self, stream: Stream) -> "_Scattered | None":
        group, rows = self.group, len(stream.flags)
        # With at least size^2 rows, reduce-scatter gives every rank a row.
        if isinstance(group, TorchGroup) and rows >= max(self.scatter_rows or 0, group.size**2):
            return _Scattered(group, stream) if group.size > 1 else None
        return None

    def own_logits(self, hidden: Array) -> Array:
        """Of this rank's part of the vocabulary."""
        return self.backend.matmul(hidden, self.weights.lm_head, self.spec.logit_cap)

    def logits(self, hidden: Array) -> Array:
        """Every token's logit for each row, on every rank."""
        own = self.own_logits(hidden)
        if self.group.size == 1:
            return own
        return self.backend.join_columns(self.group.all_gather(own), self.spec.vocab_size)
