"""The CPU backend: numpy arrays around the C++ kernels. bf16 is held as uint16."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from lockstep import _cpu
from lockstep.kernels import host
from lockstep.kernels.cpu.crossover import crossover
from lockstep.kernels.cpu.matrices import CpuMatrix, Packer
from lockstep.kernels.delta import DeltaWeights, States
from lockstep.kernels.experts import ExpertWeights, Router, Routes
from lockstep.kernels.interface import (
    ANY_DEVICE,
    TAIL,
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

_T = TypeVar("_T")

COMPACT_SHARE = 0.8
"""Of a matrix's size in bf16. One that would take more in 12 bits stays as it is."""

_SHARED = "none", "plain", "gated"
_GATINGS = {"silu": 0, "gelu_tanh": 1, "sigmoid": 3}


def instruction_sets(arithmetic: int = 1) -> list[str]:
    """The builds that this processor can run, fastest first."""
    return _cpu.instruction_sets(arithmetic)


def chosen_instruction_set(arithmetic: int = 1) -> str:
    available = instruction_sets(arithmetic)
    name = os.environ.get("LOCKSTEP_ISA") or available[0]
    if name in available:
        return name
    if name not in (every := instruction_sets(2)):
        raise ValueError(f"LOCKSTEP_ISA is {name!r}; this processor has {', '.join(every)}")
    # It is arithmetic 2's alone, so take the next in line.
    return next(other for other in every[every.index(name) :] if other in available)


def wants_compact_weights() -> bool:
    bits = os.environ.get("LOCKSTEP_WEIGHT_BITS") or "12"
    if bits not in ("12", "16"):
        raise ValueError(f"LOCKSTEP_WEIGHT_BITS is {bits!r}; it may be 12 or 16")
    return bits == "12"


def _native(router: Router) -> _cpu.Router:
    return _cpu.Router.checked(
        *(router.experts, router.chosen, router.scoring == "sigmoid", router.renormalised),
        *(router.scale, router.groups, router.kept_groups, _SHARED.index(router.shared)),
    )


class CpuBackend:
    block_size = _cpu.BLOCK

    def __init__(
        self,
        threads: int = 1,
        isa: str | None = None,
        ranks_on_host: int = 1,
        arithmetic: int = 1,
        multiplier_rows: int | None = None,
        compact_share: float | None = None,
    ) -> None:
        """From `multiplier_rows` rows on, arithmetic 2 uses instructions such as AMX's. By default
        that is measured. Neither it nor `compact_share` changes a bit."""
        self.isa = isa or chosen_instruction_set(arithmetic)
        self.arithmetic, self.device_class = arithmetic, "cpu" if arithmetic == 1 else ANY_DEVICE
        self._device = _cpu.Device(self.isa, threads, arithmetic)
        if compact_share is None:
            compact_share = COMPACT_SHARE * (wants_compact_weights() and self.isa != "portable")
        self.multiplier_rows = None
        if self._device.has_multiplier():
            self.multiplier_rows = multiplier_rows or crossover(self.isa, compact_share)
        if self.multiplier_rows:
            self._device.use_multiplier_from(self.multiplier_rows)
        self._ranks_on_host = ranks_on_host
        self.compact_share = compact_share
        self._packer = Packer(self._device, arithmetic, compact_share)
        self._kept: dict[str, NDArray[np.uint8]] = {}
        self._reusing = False

    def release_unused(self) -> None:
        """Lets go of the memory that it would have reused, and that holds earlier matrices."""
        self._packer, self._kept = Packer(self._device, self.arithmetic, self.compact_share), {}

    def faster_in_arithmetic_2(self) -> bool:
        """Whether it has instructions there that prefill and batch faster than those of 1."""
        return self.isa == "avx2" or chosen_instruction_set(2) != self.isa

    @contextmanager
    def reusing_memory(self) -> Iterator[None]:
        """In here, a kernel's result lasts until its next, so it needs no fresh or cold pages."""
        self._reusing = True
        try:
            yield
        finally:
            self._reusing = False

    def _result(self, kernel: str, shape: tuple[int, ...], kind: type) -> Array:
        if not self._reusing:
            return np.empty(shape, kind)
        size = math.prod(shape) * np.dtype(kind).itemsize
        if kernel not in self._kept or size > len(self._kept[kernel]):
            self._kept[kernel] = host.pages(max(2 * size, host.HUGE_PAGE))
        return np.ndarray(shape, kind, self._kept[kernel].data)

    def record(self, work: Callable[[], _T]) -> tuple[Callable[[], None], _T]:
        """Run `work`. Return what repeats its kernel calls on the same arrays, and its result."""
        tape = _cpu.Tape()
        return tape.replay, tape.record(work)

    def free_memory(self) -> int:
        return host.free_memory() // self._ranks_on_host

    def upload(self, values: NDArray[Any]) -> Array:
        return np.ascontiguousarray(values)

    def download(self, values: Array) -> NDArray[Any]:
        return np.asarray(values)

    def matrix(
        self, parts: Sequence[Linear], bias: NDArray[np.float32] | None = None, outputs: int = 0
    ) -> CpuMatrix:
        return self._packer.stacked(parts, [0, parts[0].shape[1]], bias, outputs)

    def gated_matrix(
        self, gate: Linear, up: Linear, bias: NDArray[np.float32] | None = None
    ) -> CpuMatrix:
        return self._packer.gated([gate], [up], bias, len(gate))

    def projection(self, weights: Linear, borders: Sequence[int]) -> CpuMatrix:
        return self._packer.stacked([weights], borders)

    def experts(self, weights: ExpertWeights) -> _cpu.Experts:
        return self._packer.experts(weights)

    def cache(self, blocks: int, heads: int, head_dim: int) -> Array:
        return self.cache_in(self.pool(blocks, self.cache_words(heads, head_dim)), heads, head_dim)

    def pool(self, pages: int, words: int) -> Array:
        return host.pages(4 * pages * words).view(np.float32).reshape(pages, words)

    def cache_words(self, heads: int, head_dim: int) -> int:
        return heads * _cpu.page_size(head_dim, self.arithmetic) // 2

    def cache_in(self, columns: Array, heads: int, head_dim: int) -> Array:
        return columns.view(np.uint16).reshape(len(columns), heads, 2 * columns.shape[1] // heads)

    def embed(self, table: CpuMatrix, rows: Array, scale: float) -> Stream:
        residual = np.empty((len(rows), table.inputs), np.float32)
        self._device.gather(table.native, rows, residual)
        if scale != 1:
            with np.errstate(all="ignore"):
                residual *= np.float32(scale)
        return Stream(residual, np.zeros(len(rows), np.int32), np.zeros(len(rows), np.uint32))

    def as_int64(self, values: Array) -> Array:
        return values.view(np.int64)

    def matmul(
        self, x: Array, matrix: CpuMatrix, softcap: float = 0.0, beside: bool = False
    ) -> Array:
        out = self._result(
            "matmul beside" if beside else "matmul", (len(x), matrix.outputs), np.float32
        )
        self._device.matmul(x, matrix.native, softcap, out)
        return out

    def gated_matmul(self, x: Array, matrix: CpuMatrix, activation: Activation) -> Array:
        out = self._result("gated_matmul", (len(x), matrix.outputs), np.uint16)
        self._device.gated_matmul(x, matrix.native, activation == "gelu_tanh", out)
        return out

    def exact_matmul(self, x: Array, matrix: CpuMatrix, stream: Stream) -> Array:
        sums = self._result("exact_matmul", (len(x), matrix.outputs + TAIL), np.int64)
        self._device.exact_matmul(x, matrix.native, matrix.slices, stream.flags, sums)
        return sums

    def route(
        self,
        logits: Array,
        router: Router,
        correction: Array | None,
        stream: Stream,
        layout: Layout,
        factors: Array | None = None,
    ) -> Routes:
        shape = len(logits), router.choices
        experts = self._result("route's experts", shape, np.int32)
        weights = self._result("route's weights", shape, np.float32)
        self._device.route(
            logits, _native(router), correction, stream.flags, experts, weights, factors
        )
        return Routes(experts, weights)

    def expert_sums(
        self, x: Array, held: Sequence[_cpu.Experts], routes: Routes, stream: Stream
    ) -> Array:
        sums = self._result("expert_sums", (len(x), x.shape[1] + TAIL), np.int64)
        for nth, experts in enumerate(held):
            self._device.expert_sums(
                x, experts, routes.experts, routes.weights, stream.flags, nth > 0, sums
            )
        return sums

    def norm_across_heads(self, qkv: Array, norms: WideNorms, eps: float) -> Array:
        values = qkv.shape[1] - len(norms.query_weight) - len(norms.key_weight)
        width = len(norms.queries) + len(norms.keys) + values
        out = self._result("norm_across_heads", (len(qkv), width), np.float32)
        self._device.norm_across_heads(
            *(qkv, norms.query_weight, norms.queries.start, len(norms.queries)),
            *(norms.key_weight, norms.keys.start, len(norms.keys), eps, out),
        )
        return out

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
        joined = (joining.side, joining.outer_norm, joining.scale) if joining else ()
        out = self._result("add_norm", stream.residual.shape, np.uint16)
        self._device.add_norm(
            *(stream.residual, stream.flags, stream.checksums),
            *(sums, bias, post_norm, weight, eps, out, *joined),
        )
        return out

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
        queries = self._result(
            "rotate_and_cache", (len(qkv), len(shape.head_map) * shape.head_dim), np.uint16
        )
        self._device.rotate_and_cache(
            qkv,
            angles,
            shape.gains,
            layout.slots,
            query_norm,
            key_norm,
            eps,
            cache,
            stream.flags,
            queries,
            shape.reads_only,
            shape.value_norm,
        )
        return queries

    def attention(
        self, queries: Array, cache: Array, layout: Layout, shape: AttentionShape
    ) -> Array:
        out = self._result("attention", queries.shape, np.uint16)
        self._device.attention(
            queries,
            shape.head_map,
            cache,
            layout.starts,
            layout.positions,
            layout.tables,
            shape.scale,
            shape.softcap,
            shape.window,
            shape.sinks,
            out,
        )
        return out

    def delta_rule(
        self, mixed: Array, gates: Array, weights: DeltaWeights, states: States, layout: Layout
    ) -> Array:
        shape = len(mixed), len(weights.rates) * weights.head.value_size
        out = self._result("delta_rule", shape, np.uint16)
        self._device.delta_rule(
            *(mixed, gates, weights.filters, weights.rates, weights.biases, weights.norm),
            *(weights.eps, states.pool, states.first, states.per_page),
            *(layout.starts, layout.tables, layout.slots, out),
        )
        return out

    def gated(
        self,
        gates: Array,
        values: Array,
        first: int,
        activation: Gating,
        added: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        out = self._result("gated", gates.shape, np.uint16)
        self._device.gated(gates, values, first, _GATINGS[activation], added, scale, out)
        return out

    def join_columns(self, shards: Array, width: int) -> Array:
        return np.ascontiguousarray(shards.swapaxes(0, 1).reshape(shards.shape[1], -1)[:, :width])

    def sample(self, logits: Array, batch: SampleBatch) -> Samples:
        rows = len(logits)
        top = (rows, int(batch.rows["alternatives"].max(initial=0)))
        out = Samples(
            np.zeros(rows, np.int32),
            np.zeros(rows, np.float32),
            np.zeros(rows, np.int32),
            np.zeros(top, np.int32),
            np.zeros(top, np.float32),
        )
        self._device.sample(
            logits,
            batch.rows,
            batch.edits,
            batch.bans,
            batch.masks,
            out.tokens,
            out.logprobs,
            out.ranks,
            out.top_tokens,
            out.top_logprobs,
        )
        return out

    def digests(self, rows: Array) -> NDArray[np.uint64]:
        return np.array([xxhash.xxh3_64_intdigest(row) for row in rows], np.uint64)
