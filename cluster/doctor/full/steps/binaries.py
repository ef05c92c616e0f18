"""Every binary that serves the large models, against the reference at their shapes."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from lockstep.cluster.doctor.full.case import Context, Result
from lockstep.kernels.checks.audit import Audited
from lockstep.kernels.checks.findings import Finding, failures, same_bits
from lockstep.kernels.checks.inputs import blank_stream
from lockstep.kernels.checks.sampler import check_sampler
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.grid import BLOCK
from lockstep.kernels.interface import Array, AttentionShape, Backend, Layout
from lockstep.workers.loading.synthetic import LLAMA_8B, LLAMA_70B, MadeUpWeights
from lockstep.workers.model.blocks.attention import AttentionShard
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import ModelSpec
from lockstep.workers.model.weights import load_weights

SHARDS = {"Llama-3.1-8B": (LLAMA_8B, 1), "a TP 8 shard of Llama-3.1-70B": (LLAMA_70B, 8)}

Step: TypeAlias = Sequence[tuple[int, int]]
"""For each sequence, the tokens that are in the cache already and those that are new."""

_LONGEST = 131072
_LOGITS = 129  # rows, enough for the largest tile


def decoding(requests: int) -> Step:
    return [(nth * 61 % 150, 1) for nth in range(requests)]


# Every tile, slices shared out and not, and attention split and whole.
_STEPS: list[Step] = [
    [(9000, 1)],
    [(0, 1), (63, 2), (255, 3), (256, 1), (4095, 4)],
    *map(decoding, (16, 17, 128, 129, 256)),
    [(700, 1), (0, 299)],
    [(100, 600)],
    [(2000, 200), *[(0, 300)] * 6, *decoding(48)],
]
SMALL_STEPS: list[Step] = [[(515, 1), (0, 2)], [(56, 17)], [(0, 129)]]


class _OneOfMany:
    """A rank whose peers add nothing to a sum."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = size - 1, size

    def all_reduce(self, values: Array) -> None:
        pass

    def all_gather(self, values: Array) -> Array:
        return torch.stack([values] * self.size)


def one_layer(
    backend: Backend, spec: ModelSpec, ranks: int, whole_experts: bool = False
) -> Decoder:
    """The last rank's part of it. A model that mixes kinds of layer keeps one of each."""
    layers = tuple(dict.fromkeys(spec.layers)) if spec.has_mixed_cells else spec.layers[:1]
    shard = Shard(spec := replace(spec, layers=layers), ranks - 1, ranks, None, whole_experts)
    weights = load_weights(MadeUpWeights(spec), shard, backend)
    return Decoder(shard, weights, backend, _OneOfMany(ranks), _LONGEST)


def _lay_out(rng: np.random.Generator, step: Step, shared: int) -> tuple[Layout, NDArray[Any]]:
    """In scattered blocks, with tables as wide as a graph's.

    A context's whole blocks are among the first `shared`, so that few must be filled. Also returns
    the slots of the rest of the contexts.
    """
    counts = list(map(_own_blocks, step))
    own = np.split(shared + rng.permutation(sum(counts)), np.cumsum(counts)[:-1])
    tables, rest = np.zeros((len(step), _LONGEST // BLOCK), np.int32), []
    for table, (old, _), blocks in zip(tables, step, own, strict=True):
        whole = old // BLOCK
        table[:whole], table[whole : whole + len(blocks)] = rng.integers(shared, size=whole), blocks
        rest.append(blocks[0] * BLOCK + np.arange(old % BLOCK))
    owner = np.repeat(np.arange(len(step)), [new for _, new in step])
    positions = np.concatenate([np.arange(old, old + new) for old, new in step])
    slots = tables[owner, positions // BLOCK] * BLOCK + positions % BLOCK
    starts = np.cumsum([0, *(new for _, new in step)])
    arrays = (v.astype(np.int32) for v in (starts, positions, slots, tables))
    return Layout(*arrays), np.concatenate(rest)


def _own_blocks(sequence: tuple[int, int]) -> int:
    old, new = sequence
    return -(-(old % BLOCK + new) // BLOCK)


def _fill(decoder: Decoder, rng: np.random.Generator, slots: NDArray[Any]) -> None:
    """Write random keys and values."""
    if not len(slots):
        return
    backend, size, group = decoder.backend, decoder.spec.head_dim, decoder.group
    up, kv_heads = (
        backend.upload,
        len(AttentionShard(decoder.spec, group.rank, group.size).kv_heads),
    )
    gains = up(np.ones((1 + kv_heads, size // 2), np.float32))
    backend.rotate_and_cache(
        up(rng.standard_normal((len(slots), (1 + 2 * kv_heads) * size), np.float32)),
        up(np.ones((len(slots), size), np.float32)),
        decoder.caches[0],
        Layout(*(up(np.array(v, np.int32)) for v in ([0, len(slots)], slots, slots, [[0]]))),
        blank_stream(backend, len(slots)),
        AttentionShape(up(np.zeros(1, np.int32)), size, 1.0, 0.0, 0, gains),
        *(None, None, 0.0),
    )


def _digests(decoder: Decoder, tokens: NDArray[np.int32], layout: Layout) -> NDArray[Any]:
    hidden, _ = decoder.forward(decoder.inputs(tokens, layout))
    logits = decoder.logits(hidden[:_LOGITS])
    return np.concatenate([decoder.backend.digests(rows) for rows in (hidden, logits)])


def audit_steps(
    spec: ModelSpec,
    ranks: int,
    steps: Sequence[Step],
    shared: int = 1,
    dry: bool = False,
    whole_experts: bool = False,
) -> Iterator[Result]:
    """Every value of every kernel's result. The float32 fallback is then held to the same bits."""
    backend, rng = GpuBackend(Gpu(0)), np.random.default_rng(0)
    audited = Audited(backend)
    decoder = one_layer(backend if dry else audited, spec, ranks, whole_experts)
    decoder.allocate(shared + max(sum(map(_own_blocks, step)) for step in steps))
    _fill(decoder, rng, np.arange(shared * BLOCK))
    first, pairs = decoder.shard.vocab_start, []
    for step in steps:
        layout, rest = _lay_out(rng, step, shared)
        tokens = rng.integers(first, spec.vocab_size, len(layout.slots), np.int32)
        decoder.backend, backend.tensor_cores = backend if dry else audited, True
        _fill(decoder, rng, rest)
        wanted, findings = _digests(decoder, tokens, layout), audited.findings()
        detail = failures(findings) or f"{len(findings)} kinds of result have the reference's bits"
        name = f"{len(tokens)} rows of {len(step)} sequences"
        yield Finding(name, bool(findings) and not failures(findings), detail)
        decoder.backend, backend.tensor_cores = backend, False
        pairs.append((_digests(decoder, tokens, layout), wanted))
    yield same_bits("float32 against the tensor cores", *pairs)


def serve(name: str, context: Context) -> Iterator[Result]:
    spec, ranks = SHARDS[name]
    if context.mode == "rehearsal":  # Only the size of a head stays.
        sizes = {"vocab_size": 64 * ranks, "hidden_size": 64, "intermediate_size": 128 * ranks}
        spec = replace(spec, **sizes, heads=2 * ranks, kv_heads=ranks)
    steps, shared = context.size((_STEPS, 61), (SMALL_STEPS, 1))
    return audit_steps(spec, ranks, steps, shared, context.mode == "dry")


def sample(context: Context) -> Iterator[Result]:
    """At Llama 3's vocabulary, Gemma 3's, and one that nothing divides."""
    backend = GpuBackend(Gpu(0))
    for width, rows in context.size([(128256, 64), (262208, 8), (32003, 32)], [(128256, 4)]):
        yield check_sampler(backend, width, rows)
