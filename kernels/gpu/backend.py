"""The GPU backend: torch tensors around the Triton kernels."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.kernels.gpu import attention, matmul, rowwise, sampler
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.matmul import GpuMatrix, Tile
from lockstep.kernels.gpu.transfers import Downloads, Staging
from lockstep.kernels.interface import Activation, Array, AttentionShape, Layout, Stored, Stream
from lockstep.kernels.sampling import SampleBatch, Samples

KERNELS_VERSION = 1
"""Raise it with any change that may reach a bit: it is part of the fingerprint."""

_LOAD_ELEMENTS = 16 << 20  # weights on their way to the device at a time


class GpuBackend:
    block_size: int = attention.BLOCK.value

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.device_class = f"cuda-sm{gpu.architecture}-t{triton.__version__}-k{KERNELS_VERSION}"
        self.one_tile = False
        """Run every step through the same compiled code, on a GPU where tiles round differently."""
        self.downloads = Downloads(gpu)
        self._constants: Any = WeakIdKeyDictionary()

    def plain(self) -> "GpuBackend":
        """The same device with `one_tile`, whose bits define the device class."""
        plain = copy.copy(self)
        plain.one_tile = True
        return plain

    def free_memory(self) -> int:
        return self.gpu.memory()[0]

    def upload(self, values: NDArray[Any]) -> Array:
        return Staging(self.gpu, [values]).send()[0]

    def download(self, values: Array) -> NDArray[Any]:
        return self.downloads.get(values)

    def _constant(self, values: torch.Tensor) -> list[int]:
        """An array of the model's that shapes a launch. Only its first use waits for the device."""
        known: list[int] | None = self._constants.get(values)
        if known is None:
            known = self._constants[values] = values.tolist()
        return known

    def _tile(self, x: torch.Tensor) -> Tile:
        return matmul.MEDIUM if self.one_tile else matmul.tile_for(len(x))

    def matrix(
        self, parts: Sequence[Stored], bias: NDArray[np.float32] | None = None, outputs: int = 0
    ) -> GpuMatrix:
        outputs, inputs = max(outputs, sum(map(len, parts))), parts[0].shape[1]
        weights = torch.zeros((outputs, inputs), dtype=torch.bfloat16, device=self.gpu.where)
        row, step = 0, max(1, _LOAD_ELEMENTS // inputs)
        for piece in (part[at : at + step] for part in parts for at in range(0, len(part), step)):
            values = torch.from_numpy(np.array(piece, order="C")).to(self.gpu.where)
            if piece.dtype == np.uint16:
                values = values.view(torch.bfloat16)
            values = values.float()
            weights[row : row + len(piece)] = values.masked_fill_(values.abs() < 2.0**-50, 0)
            row += len(piece)
        if bias is None:
            return GpuMatrix(weights, None, outputs)
        return GpuMatrix(weights, self.upload(np.pad(bias, (0, outputs - len(bias)))), outputs)

    def gated_matrix(
        self, gate: Stored, up: Stored, bias: NDArray[np.float32] | None = None
    ) -> GpuMatrix:
        both = self.matrix([gate, up], bias)
        return GpuMatrix(both.weights, both.bias, len(gate))

    def cache(self, blocks: int, heads: int, head_dim: int) -> Array:
        shape = (blocks, heads, 2, self.block_size, head_dim)
        return torch.empty(shape, dtype=torch.bfloat16, device=self.gpu.where)

    def embed(self, table: GpuMatrix, rows: Array, scale: float) -> Stream:
        return rowwise.embed(table.weights, rows, float(scale))

    def as_int64(self, values: Array) -> Array:
        return values.view(torch.int64)

    def matmul(self, x: Array, matrix: GpuMatrix, softcap: float = 0.0) -> Array:
        return matmul.matmul(self.gpu, self._tile(x), x, matrix, float(softcap))

    def gated_matmul(self, x: Array, matrix: GpuMatrix, activation: Activation) -> Array:
        return matmul.matmul(self.gpu, self._tile(x), x, matrix, activation=activation)

    def exact_matmul(self, x: Array, matrix: GpuMatrix, borders: Array, stream: Stream) -> Array:
        return matmul.exact_matmul(
            self.gpu, self._tile(x), x, matrix, borders, self._constant(borders), stream.flags
        )

    def add_norm(
        self,
        stream: Stream,
        weight: Array,
        eps: float,
        sums: Array | None = None,
        bias: Array | None = None,
        post_norm: Array | None = None,
    ) -> Array:
        return rowwise.add_norm(stream, weight, float(eps), sums, bias, post_norm)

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
        return rowwise.rotate_and_cache(
            qkv, angles, cache, layout, stream.flags, shape, norms, float(eps)
        )

    def attention(
        self, queries: Array, cache: Array, layout: Layout, shape: AttentionShape
    ) -> Array:
        group = max(Counter(self._constant(shape.head_map)).values())
        return attention.attention(
            self.gpu, queries, cache, layout, shape, group, not self.one_tile
        )

    def join_columns(self, shards: Array, width: int) -> Array:
        return shards.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def sample(self, logits: Array, batch: SampleBatch) -> Samples:
        arrays: list[NDArray[Any]] = [batch.rows, batch.edits, batch.bans, batch.masks]
        words = [np.frombuffer(array.tobytes() or bytes(4), np.int32) for array in arrays]
        most = int(batch.rows["alternatives"].max(initial=0))
        out = self.download(sampler.sample(logits, Staging(self.gpu, words).send(), most))
        floats = out.view(np.float32)
        return Samples(
            out[:, 0], floats[:, 1], out[:, 2], out[:, 3 : 3 + most], floats[:, 3 + most :]
        )

    def digests(self, rows: Array) -> NDArray[np.uint64]:
        return self.download(rowwise.digests(rows)).view(np.uint64)
