"""The GPU backend: torch tensors around the Triton kernels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.kernels.delta import DeltaWeights, States
from lockstep.kernels.experts import ExpertWeights, Router, Routes
from lockstep.kernels.gpu import attention, matmul, projection, rowwise, sampler, tiles
from lockstep.kernels.gpu.cache import cache_words, new_pool, rotate_and_cache
from lockstep.kernels.gpu.delta import delta_rule
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.experts import expert_sums
from lockstep.kernels.gpu.experts.routing import GpuRoutes, route
from lockstep.kernels.gpu.experts.weights import GpuExperts
from lockstep.kernels.gpu.formats.loading import load_weights
from lockstep.kernels.gpu.grids import Groups
from lockstep.kernels.gpu.matmul import GpuMatrix
from lockstep.kernels.gpu.projection import GpuProjection
from lockstep.kernels.gpu.transfers import Downloads, Staging
from lockstep.kernels.grid import BLOCK
from lockstep.kernels.interface import (
    ANY_DEVICE,
    Activation,
    Array,
    AttentionShape,
    Gating,
    Joining,
    Layout,
    Linear,
    Stream,
    WideNorms,
)
from lockstep.kernels.sampling import SampleBatch, Samples


class GpuBackend:
    arithmetic = 2
    device_class = ANY_DEVICE
    block_size = BLOCK
    tile_rows: tuple[int, ...] = tiles.FIRST_ROWS

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.tensor_cores = True
        """Without them, dots are float32 FMAs: slower, with the same bits, weights and cache."""
        self.downloads = Downloads(gpu)
        self._sharing: Any = WeakIdKeyDictionary()

    def free_memory(self) -> int:
        return self.gpu.memory()[0]

    def release_unused(self) -> None:
        self.gpu.release_unused()

    def upload(self, values: NDArray[Any]) -> Array:
        return Staging(self.gpu, [values]).send()[0]

    def download(self, values: Array) -> NDArray[Any]:
        return self.downloads.get(values)

    def matrix(
        self, parts: Sequence[Linear], bias: NDArray[np.float32] | None = None, outputs: int = 0
    ) -> GpuMatrix:
        outputs = max(outputs, sum(map(len, parts)))
        weights = load_weights(self.gpu, parts, outputs, Groups(self.gpu, [0, parts[0].shape[1]]))
        if bias is None:
            return GpuMatrix(weights, None, outputs)
        return GpuMatrix(weights, self.upload(np.pad(bias, (0, outputs - len(bias)))), outputs)

    def gated_matrix(
        self, gate: Linear, up: Linear, bias: NDArray[np.float32] | None = None
    ) -> GpuMatrix:
        both = self.matrix([gate, up], bias)
        return GpuMatrix(both.weights, both.bias, len(gate))

    def projection(self, weights: Linear, borders: Sequence[int]) -> GpuProjection:
        return GpuProjection(self.gpu, weights, borders)

    def experts(self, weights: ExpertWeights) -> GpuExperts:
        return GpuExperts(self.gpu, weights)

    def cache(self, blocks: int, heads: int, head_dim: int) -> Array:
        return self.cache_in(self.pool(blocks, cache_words(heads, head_dim)), heads, head_dim)

    def pool(self, pages: int, words: int) -> Array:
        return new_pool(self.gpu, pages, words)

    def cache_words(self, heads: int, head_dim: int) -> int:
        return cache_words(heads, head_dim)

    def cache_in(self, columns: Array, heads: int, head_dim: int) -> Array:
        return columns.view(torch.bfloat16).unflatten(1, (heads, -1))

    def embed(self, table: GpuMatrix, rows: Array, scale: float) -> Stream:
        return rowwise.embed(table.weights, rows, float(scale))

    def as_int64(self, values: Array) -> Array:
        return values.view(torch.int64)

    def matmul(
        self, x: Array, matrix: GpuMatrix, softcap: float = 0.0, beside: bool = False
    ) -> Array:
        return matmul.matmul(self.gpu, self.tensor_cores, x, matrix, float(softcap))

    def gated_matmul(self, x: Array, matrix: GpuMatrix, activation: Activation) -> Array:
        return matmul.matmul(self.gpu, self.tensor_cores, x, matrix, activation=activation)

    def exact_matmul(self, x: Array, matrix: GpuProjection, stream: Stream) -> Array:
        return projection.exact_matmul(self.gpu, self.tensor_cores, x, matrix, stream.flags)

    def route(
        self,
        logits: Array,
        router: Router,
        correction: Array | None,
        stream: Stream,
        layout: Layout,
        factors: Array | None = None,
    ) -> GpuRoutes:
        return route(logits, router, correction, stream.flags, layout.slots, factors)

    def expert_sums(
        self, x: Array, held: Sequence[GpuExperts], routes: Routes, stream: Stream
    ) -> Array:
        assert isinstance(routes, GpuRoutes)
        return expert_sums(self.gpu, self.tensor_cores, x, held, routes, stream.flags)

    def norm_across_heads(self, qkv: Array, norms: WideNorms, eps: float) -> Array:
        return rowwise.norm_across_heads(qkv, norms, float(eps))

    def add_norm(
        self,
        stream: Stream,
        weight: Array | None,
        eps: float,
        sums: Array | None = None,
        bias: Array | None = None,
        post_norm: Array | None = None,
        joining: Joining | None = None,
    ) -> Array:
        return rowwise.add_norm(
            stream, weight, float(eps), sums, bias, post_norm, joining or Joining()
        )

    def rotate_and_cache(
        self,
        qkv: Array,
        angles: Array,
        cache: Array,
        layout: Layout,
        stream: Stream,
        shape: AttentionShape,
        query_norm: Array | None,
        key_norm: Array | None,
        eps: float,
    ) -> Array:
        norms = query_norm, key_norm
        return rotate_and_cache(qkv, angles, cache, layout, stream.flags, shape, norms, float(eps))

    def attention(
        self, queries: Array, cache: Array, layout: Layout, shape: AttentionShape
    ) -> Array:
        group = self._sharing.get(shape.head_map)
        if group is None:  # Only a layer's first call waits for the device.
            group = self._sharing[shape.head_map] = max(Counter(shape.head_map.tolist()).values())
        return attention.attention(
            self.gpu, queries, cache, layout, shape, group, self.tensor_cores
        )

    def delta_rule(
        self, mixed: Array, gates: Array, weights: DeltaWeights, states: States, layout: Layout
    ) -> Array:
        return delta_rule(mixed, gates, weights, states, layout)

    def gated(
        self,
        gates: Array,
        values: Array,
        first: int,
        activation: Gating,
        added: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        return rowwise.gated(gates, values, first, activation, added, float(scale))

    def join_columns(self, shards: Array, width: int) -> Array:
        return shards.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def sample_words(self, logits: Array, batch: SampleBatch, most: int) -> Array:
        """On the device, what `Samples.of_words` takes, with room for `most` alternatives."""
        arrays: list[NDArray[Any]] = [batch.rows, batch.edits, batch.bans, batch.masks]
        words = [np.frombuffer(array.tobytes() or bytes(4), np.int32) for array in arrays]
        return sampler.sample(logits, Staging(self.gpu, words).send(), most)

    def sample(self, logits: Array, batch: SampleBatch) -> Samples:
        words = self.sample_words(logits, batch, batch.most_alternatives)
        return Samples.of_words(self.download(words), words)

    def digests(self, rows: Array) -> NDArray[np.uint64]:
        return self.download(rowwise.digests(rows)).view(np.uint64)
