"""The forward pass of every family on one rank: the embedding, each block, and the logits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.interface import Array, Backend, Layout, Stream
from lockstep.kernels.rotary import Angles
from lockstep.workers.collectives import Group, TorchGroup, empty_beside
from lockstep.workers.model.blocks.block import Block, Rows
from lockstep.workers.model.cache.placement import Placement, spread
from lockstep.workers.model.cache.plan import CachePlan
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.weights import Weights
from lockstep.workers.pipeline import handover_width, unpacked
from lockstep.workers.wire import MOST_SUMS, NarrowWire

_NARROW_ROWS = 16
"""With fewer, a collective's latency outweighs its bytes, even at 1 Gbit/s."""


@dataclass(slots=True)
class Inputs:
    """A step's rows."""

    table_rows: Array  # token ids, counted from the start of this rank's vocabulary
    angles: list[Array]  # one for each of the model's rotary tables
    layouts: list[Layout]
    tokens: Array | None = None  # whole ids, if each layer has an embedding
    handed: Array | None = None  # the rows that the stage before handed over
    embedded: Array | None = None  # `Decoder.embed` fills this in, if there are `tokens`

    @property
    def arrays(self) -> list[Array]:
        ids = [self.table_rows] if self.tokens is None else [self.table_rows, self.tokens]
        each = ((own.starts, own.positions, own.slots, own.tables) for own in self.layouts)
        return [*ids, *self.angles, *chain(*each)]

    def like(self, arrays: Iterable[Array], handed: Array | None = None) -> "Inputs":
        """With other `arrays`, such as their copies on a device."""
        each = iter(arrays)
        rows, tokens = next(each), None if self.tokens is None else next(each)
        angles = [next(each) for _ in self.angles]
        layouts = [Layout(*islice(each, 4)) for _ in self.layouts]
        return Inputs(rows, angles, layouts, tokens, handed)


class _Scattered:
    """The reduce-scatter form: a rank adds to and normalises only its own rows of the stream."""

    def __init__(self, group: TorchGroup, stream: Stream) -> None:
        self._group, self._stream, self._rows = group, stream, len(stream.flags)
        self.reduce_scatter, own = group.reduce_scatter, group.own_rows(self._rows)
        self._own = Stream(stream.residual[own], stream.flags[own], stream.checksums[own])

    def add_norm(self, rows: Rows, sums: Array, by: Block, norm: Array, eps: float) -> Array:
        """`sums` are of this rank's rows."""
        added = sums, by.bias, by.post_norm, by.joining(rows)
        x = rows.backend.add_norm(self._own, norm, eps, *added)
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
        tables = dict.fromkeys((own.rope, own.head_dim or spec.head_dim) for own in spec.layers)
        self._angles = {table: Angles(*table, max_length) for table in tables}
        self.plan = CachePlan(spec, shard.rank, shard.ranks, shard.layers, max_length)
        self.caches: list[Array | None] = []  # of each block
        self.scatter_rows: int | None = None
        """Steps of at least this many rows take the reduce-scatter form, in a `TorchGroup`."""
        self.wire: NarrowWire | None = None
        # A narrow step may have to run again, and a recurrent state has moved on by then.
        repeatable = backend.arithmetic == 2 and not spec.delta
        if isinstance(group, TorchGroup) and group.size > 1 and repeatable:
            self.wire = NarrowWire(group, backend, len(weights.blocks))
        self.narrow_rows = _NARROW_ROWS
        """Steps of at least this many rows take the `wire`, and end with a wait for the device."""
        self.before_wait: Callable[[], None] | None = None

    def allocate(self, pages: int) -> None:
        if self.wire:
            self.wire.forget()
        layers = [block.cache_of for block in self.weights.blocks]
        self.caches = self.plan.allocate(self.backend, pages, layers)

    def inputs(
        self, tokens: NDArray[np.int32], layout: Layout | Placement, handed: Array | None = None
    ) -> Inputs:
        """Move a step's rows from the host to the device."""
        on_host = self.host_inputs(tokens, layout)
        return on_host.like(map(self.backend.upload, on_host.arrays), handed)

    def blank_handover(self, rows: int) -> NDArray[np.int32] | None:
        """For a trial of this stage alone. The first stage needs none."""
        width = handover_width(self.spec.hidden_size, self.group.size)
        return None if self.shard.first else np.zeros((rows, width), np.int32)

    def placed(self, layout: Layout | Placement) -> Placement:
        return spread(self.plan.kinds, layout) if isinstance(layout, Layout) else layout

    def host_inputs(self, tokens: NDArray[np.int32], layout: Layout | Placement) -> Inputs:
        placement = self.placed(layout)
        return Inputs(
            tokens - np.int32(self.shard.vocab_start),
            [angles.at(placement.positions) for angles in self._angles.values()],
            placement.layouts,
            tokens if self.spec.layer_embedding_size else None,
        )

    def forward(self, inputs: Inputs) -> tuple[Array, Stream]:
        """The final hidden rows, normalised, and the stream that they came from."""
        return self.layers(inputs, self.embed(inputs))

    def embed(self, inputs: Inputs) -> Stream:
        if self.shard.embeds:
            backend, scale = self.backend, self.spec.embedding_scale
            stream = backend.embed(self.weights.embedding, inputs.table_rows, scale)
            # One rank holds each token and the others give zeros, so summing the bits is exact.
            self.group.all_reduce(backend.as_int64(stream.residual))
            if inputs.tokens is not None:
                inputs.embedded = _copy(stream.residual)
        return stream if inputs.handed is None else unpacked(inputs.handed, self.spec.hidden_size)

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
        layouts, layout_of = inputs.layouts, self.plan.layout_of
        rows = Rows(backend, stream, layouts[-1], angles, inputs.tokens, inputs.embedded)
        scattered = self._scattered(stream) if self.scatter_rows else None
        x = backend.add_norm(stream, blocks[0].norm, eps)
        # A stage that hands its stream on has no use for the last norm, so any weight will do.
        last_norm = self.weights.final_norm if self.shard.last else blocks[0].norm
        next_norms = [block.norm for block in blocks[1:]] + [last_norm]
        for nth, (block, cache, norm) in enumerate(
            zip(blocks, self.caches, next_norms, strict=True)
        ):
            rows.layout = layouts[-1 if block.cache_of is None else layout_of[block.cache_of]]
            sums = block.forward(rows, x, cache)
            if scattered:
                sums = wire.reduce_scatter(sums, nth) if wire else scattered.reduce_scatter(sums)
                x = scattered.add_norm(rows, sums, block, norm, eps)
                continue
            if wire:
                wire.all_reduce(sums, nth)
            else:
                self.group.all_reduce(sums)
            added = sums, block.bias, block.post_norm, block.joining(rows)
            x = backend.add_norm(stream, norm, eps, *added)
        return x, scattered.gathered(not self.shard.last) if scattered else stream

    def _scattered(self, stream: Stream) -> "_Scattered | None":
        group, rows = self.group, len(stream.flags)
        if self.spec.has_side_experts:
            return None  # They read every row's residual.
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
