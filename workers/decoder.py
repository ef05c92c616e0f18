"""The forward pass of every family, on one rank."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.interface import Array, AttentionShape, Backend, Layout, Stream
from lockstep.kernels.rotary import Angles
from lockstep.workers.collectives import Group, TorchGroup
from lockstep.workers.sharding import Shard
from lockstep.workers.weights import Projection, Weights


@dataclass(slots=True)
class Inputs:
    """A step's rows, on the device."""

    table_rows: Array  # token ids, counted from the start of this rank's vocabulary
    angles: list[Array]  # one for each of the model's rotary tables
    layout: Layout

    @staticmethod
    def of(arrays: list[Array]) -> "Inputs":
        """From `Decoder.host_inputs`, once they are on the device."""
        return Inputs(arrays[0], arrays[1:-4], Layout(*arrays[-4:]))


class _Scattered:
    """The reduce-scatter form: a rank adds to and normalises only its own rows of the stream."""

    def __init__(self, group: TorchGroup, stream: Stream) -> None:
        self._group, self._stream, self._rows = group, stream, len(stream.flags)
        own = group.own_rows(self._rows)
        self._own = Stream(stream.residual[own], stream.flags[own], stream.checksums[own])

    def add_norm(
        self, backend: Backend, sums: Array, by: Projection, norm: Array, eps: float
    ) -> Array:
        sums = self._group.reduce_scatter(sums)
        x = backend.add_norm(self._own, norm, eps, sums, by.bias, by.post_norm)
        return self._group.gather_rows(x, self._rows)

    def gathered(self) -> Stream:
        """With every row's flag and checksum. Only this rank's rows of the residual are current."""
        gather, own, rows = self._group.gather_rows, self._own, self._rows
        return Stream(self._stream.residual, gather(own.flags, rows), gather(own.checksums, rows))


class Decoder:
    def __init__(
        self, shard: Shard, weights: Weights, backend: Backend, group: Group, max_length: int
    ) -> None:
        self.spec = spec = shard.spec
        self.backend, self.group = backend, group
        self._shard, self._weights = shard, weights
        ropes = list(dict.fromkeys(layer.rope for layer in spec.layers))
        self._angles = [Angles(rope, spec.head_dim, max_length) for rope in ropes]
        self._rope_of = [ropes.index(layer.rope) for layer in spec.layers]
        head_map = backend.upload(np.array(shard.head_map, np.int32))
        self._shapes = [
            AttentionShape(head_map, spec.head_dim, spec.score_scale, spec.score_cap, layer.window)
            for layer in spec.layers
        ]
        self.caches: list[Array] = []
        self.scatter_rows: int | None = None
        """Steps of at least this many rows take the reduce-scatter form, in a `TorchGroup`."""

    def allocate(self, blocks: int) -> None:
        heads, size = len(self._shard.kv_heads), self.spec.head_dim
        self.caches = [self.backend.cache(blocks, heads, size) for _ in self.spec.layers]

    def inputs(self, tokens: NDArray[np.int32], layout: Layout) -> Inputs:
        """Move a step's rows from the host to the device."""
        return Inputs.of(list(map(self.backend.upload, self.host_inputs(tokens, layout))))

    def host_inputs(self, tokens: NDArray[np.int32], layout: Layout) -> list[NDArray[Any]]:
        return [
            tokens - np.int32(self._shard.vocab_start),
            *[angles.at(layout.positions) for angles in self._angles],
            *(layout.starts, layout.positions, layout.slots, layout.tables),
        ]

    def forward(self, inputs: Inputs) -> tuple[Array, Stream]:
        """The final hidden rows, normalised, and the stream that they came from."""
        return self.layers(inputs, self.embed(inputs))

    def embed(self, inputs: Inputs) -> Stream:
        backend, scale = self.backend, self.spec.embedding_scale
        stream = backend.embed(self._weights.embedding, inputs.table_rows, scale)
        # One rank holds each token and the others give zeros, so summing the bits is exact.
        self.group.all_reduce(backend.as_int64(stream.residual))
        return stream

    def layers(self, inputs: Inputs, stream: Stream) -> tuple[Array, Stream]:
        """Only kernels and collectives may touch an array here, since this may be recorded."""
        backend, spec, layers = self.backend, self.spec, self._weights.layers
        layout, eps = inputs.layout, spec.norm_eps
        scattered = self._scattered(stream) if self.scatter_rows else None

        def project(x: Array, by: Projection, next_norm: Array) -> Array:
            sums = backend.exact_matmul(x, by.matrix, by.borders, stream)
            if scattered:
                return scattered.add_norm(backend, sums, by, next_norm, eps)
            self.group.all_reduce(sums)
            return backend.add_norm(stream, next_norm, eps, sums, by.bias, by.post_norm)

        x = backend.add_norm(stream, layers[0].attention_norm, eps)
        next_norms = [layer.attention_norm for layer in layers[1:]] + [self._weights.final_norm]
        for layer, cache, shape, rope, next_norm in zip(
            layers, self.caches, self._shapes, self._rope_of, next_norms, strict=True
        ):
            qkv, angles = backend.matmul(x, layer.qkv), inputs.angles[rope]
            queries = backend.rotate_and_cache(
                qkv, angles, cache, layout, stream, shape, layer.query_norm, layer.key_norm, eps
            )
            x = project(
                backend.attention(queries, cache, layout, shape), layer.output, layer.mlp_norm
            )
            x = project(
                backend.gated_matmul(x, layer.gate_up, spec.activation), layer.down, next_norm
            )
        return x, scattered.gathered() if scattered else stream

    def _scattered(self, stream: Stream) -> "_Scattered | None":
        group, rows = self.group, len(stream.flags)
        # From size^2 rows on, every rank has some.
        if isinstance(group, TorchGroup) and rows >= max(self.scatter_rows or 0, group.size**2):
            return _Scattered(group, stream) if group.size > 1 else None
        return None

    def logits(self, hidden: Array) -> Array:
        """Every token's logit for each row, on every rank."""
        own = self.backend.matmul(hidden, self._weights.lm_head, self.spec.logit_cap)
        if self.group.size == 1:
            return own
        return self.backend.join_columns(self.group.all_gather(own), self.spec.vocab_size)
