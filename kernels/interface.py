"""What a backend computes. docs/arithmetic.md defines every rounding.

Each kernel gives a row the same bits whatever other rows are in the call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.delta import DeltaWeights, States
from lockstep.kernels.experts import ExpertWeights, Router, Routes
from lockstep.kernels.quantised import Quantised
from lockstep.kernels.sampling import SampleBatch, Samples

ANY_DEVICE = "any"
"""The one device class of arithmetic 2."""

TAIL = 16
"""Integers after each row of exact sums. The first is nonzero if the row is flagged."""

Array: TypeAlias = Any
"""An array on the backend's device. Callers may slice it and index its rows, and nothing else."""

Matrix: TypeAlias = Any
"""Weights and their bias, in whatever layout the backend likes."""

Experts: TypeAlias = Any
"""`ExpertWeights`, in whatever layout the backend likes."""

Stored: TypeAlias = NDArray[Any]
"""A view of a checkpoint's tensor: float32, float16, or bf16 as uint16."""

Linear: TypeAlias = Stored | Quantised
"""`[outputs, inputs]` weights. Only arithmetic 2 takes quantised ones, which stay quantised."""

Activation: TypeAlias = Literal["silu", "gelu_tanh"]
Gating: TypeAlias = Literal["sigmoid", "silu", "gelu_tanh"]


@dataclass(slots=True)
class Stream:
    """What the rows of a step carry through the layers."""

    residual: Array  # float32 [rows, hidden]
    flags: Array  # int32 [rows]: nonzero once the row has overflowed
    checksums: Array  # 32 bits [rows]: every value the residual has had, for the rank check


@dataclass(slots=True)
class Layout:
    """Where the rows of a step lie in their sequences and in the cache. All int32.

    For a recurrent layer, `positions` count from the sequence's first row of this step. `tables`
    then has for each row the pages of the state that its sequence starts from, and `slots` those
    that are to hold the state after the row. Both are `[rows, pages]`, and -1 where there is none.
    """

    starts: Array  # [sequences + 1]: sequence i is rows starts[i]:starts[i + 1]
    positions: Array  # [rows]
    slots: Array  # [rows]: block * block_size + offset. On a GPU, -1 marks a row of padding
    tables: Array  # [sequences, blocks]


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """One layer's attention on one rank."""

    head_map: Array  # int32 [heads]: the cache's head for each query head
    head_dim: int
    scale: float  # of the scores, in arithmetic 1
    softcap: float  # 0 for none. In arithmetic 2 it is in doublings, as the scores are
    window: int  # 0 for none
    # In arithmetic 2, float32 [heads + cache's heads, head_dim / 2]: what each pair of the queries
    # and then of the keys is multiplied by, once it is turned. It includes the scores' scale.
    gains: Array | None = None
    # In arithmetic 2, float32 [heads, 2]: the maximum and the denominator that the merging of a
    # head's segments starts from, if the head has a sink.
    sinks: Array | None = None
    value_norm: bool = False  # Each value head is normalised, without a weight.
    reads_only: bool = False  # The rows have only queries: another layer has filled the cache.
    shares_pages: bool = False  # with caches of other shapes, which may leave any bits in them


@dataclass(frozen=True, slots=True)
class Joining:
    """How a block's result joins the stream, if it is not simply added. Arithmetic 1 lacks it."""

    # float32 [rows, hidden]. Alone, it takes the result in place of the stream. With an outer norm,
    # the stream gets the norm of this plus the result.
    side: Array | None = None
    outer_norm: Array | None = None
    scale: Array | None = None  # float32 [1]: the residual is multiplied by it afterwards


@dataclass(frozen=True, slots=True)
class WideNorms:
    """Norms that run across all of a layer's query heads, and across all of its key heads."""

    query_weight: Array  # float32, for every head of the model
    key_weight: Array
    queries: range  # the columns of each that this rank keeps
    keys: range


class Backend(Protocol):
    """The kernels of one device. One thread uses it at a time.

    Within a step, a kernel's result lasts only until that kernel is called again: the CPU backend
    writes each kernel's results to the same memory. Use it, or copy it, before then.
    """

    arithmetic: int
    device_class: str
    block_size: int

    def free_memory(self) -> int:
        """Bytes that this rank could still take."""

    def upload(self, values: NDArray[Any]) -> Array: ...

    def download(self, values: Array) -> NDArray[Any]: ...

    def matrix(
        self, parts: Sequence[Linear], bias: NDArray[np.float32] | None = None, outputs: int = 0
    ) -> Matrix:
        """Stack `[outputs, inputs]` weights, rounded to bf16, and pad them to `outputs` rows.

        Arithmetic 2 also puts each row on the grids of `group_borders([0, inputs])`.
        """

    def gated_matrix(
        self, gate: Linear, up: Linear, bias: NDArray[np.float32] | None = None
    ) -> Matrix:
        """As `matrix`, for `gated_matmul`. The bias is the gate's, then the up projection's."""

    def projection(self, weights: Linear, borders: Sequence[int]) -> Matrix:
        """As `matrix`, for `exact_matmul`. `borders` are its slices', among the whole model's
        inputs: `weights` has the columns from the first border to the last."""

    def experts(self, weights: ExpertWeights) -> Experts:
        """As `gated_matrix` and `projection` for each of them. Only arithmetic 2 has experts."""

    def cache(self, blocks: int, heads: int, head_dim: int) -> Array:
        """One layer's keys and values. What an unwritten slot holds has no effect."""

    def pool(self, pages: int, words: int) -> Array:
        """float32 `[pages, words]`, for the caches of all layers."""

    def cache_words(self, heads: int, head_dim: int) -> int:
        """What one block of a layer takes of a page. It is a multiple of 16."""

    def cache_in(self, columns: Array, heads: int, head_dim: int) -> Array:
        """As `cache`, in that many columns of a pool. Each page is a block."""

    def embed(self, table: Matrix, rows: Array, scale: float) -> Stream:
        """Start a stream from `table[rows] * scale`. A row outside the table gives zero bits."""

    def as_int64(self, values: Array) -> Array:
        """The same memory, as the integers that a collective sums."""

    def matmul(self, x: Array, matrix: Matrix, softcap: float = 0.0, beside: bool = False) -> Array:
        """Rows that `add_norm` gave, to float32 rows. `beside` makes it another kernel."""

    def gated_matmul(self, x: Array, matrix: Matrix, activation: Activation) -> Array:
        """Rows that `add_norm` gave, to the bf16 rows `activation(gate) * up`."""

    def exact_matmul(self, x: Array, matrix: Matrix, stream: Stream) -> Array:
        """Any bf16 rows to the sum of a `projection`'s slices, as int64 `[rows, n + TAIL]`."""

    def route(
        self,
        logits: Array,
        router: Router,
        correction: Array | None,
        stream: Stream,
        layout: Layout,
        factors: Array | None = None,
    ) -> Routes:
        """`correction` is finite float32, which sigmoid scoring adds to each score to choose by.
        `factors` has one for each expert's weight.

        A row with a logit that is not finite is flagged, and its logits count as zeros.
        """

    def expert_sums(
        self, x: Array, held: Sequence[Experts], routes: Routes, stream: Stream
    ) -> Array:
        """Rows that `add_norm` gave, to sums like those of `exact_matmul`.

        They are of every slice that is `held` of each row's experts. Only those weights are read.
        `held` is not empty.
        """

    def norm_across_heads(self, qkv: Array, norms: WideNorms, eps: float) -> Array:
        """Rows of all queries, all keys and this rank's values, to what `rotate_and_cache` takes:
        this rank's queries and keys, normalised, and then those values."""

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
        """Add `post_norm(sums + bias)` and its flags to the stream, and return its norm as bf16.

        In arithmetic 2 the result is on its grids, and without a `weight` it is not normalised.
        """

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
        """Write the rows' keys and values to the cache, and return their bf16 queries."""

    def attention(
        self, queries: Array, cache: Array, layout: Layout, shape: AttentionShape
    ) -> Array:
        """bf16 queries to bf16 results, over each row's visible positions."""

    def delta_rule(
        self, mixed: Array, gates: Array, weights: DeltaWeights, states: States, layout: Layout
    ) -> Array:
        """float32 rows to the bf16 results of Gated DeltaNet's value heads, normalised and gated.

        For each key head, `mixed` has its `inputs`, and `gates` its values' `b` and then their `a`.
        Only a sequence's last write may go to the pages that it starts from.
        """

    def gated(
        self,
        gates: Array,
        values: Array,
        first: int,
        activation: Gating,
        added: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        """The bf16 rows `activation(gates) * (values + added * scale)`.

        `values` is bf16, and only its columns from `first` on count. The others are float32.
        """

    def join_columns(self, shards: Array, width: int) -> Array:
        """Turn `[ranks, rows, columns]` into the first `width` columns of `[rows, ...]`."""

    def sample(self, logits: Array, batch: SampleBatch) -> Samples: ...

    def digests(self, rows: Array) -> NDArray[np.uint64]:
        """A digest of each row's bits, which ranks of one backend can compare."""
