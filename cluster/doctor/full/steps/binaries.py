"""Every binary that serves the large models, against its formula at their shapes."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from lockstep.cluster.doctor.full.case import Context, Result
from lockstep.kernels.checks.audit import AuditedBackend
from lockstep.kernels.checks.findings import Finding, same_bits
from lockstep.kernels.checks.sampler import check_sampler
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.interface import Array, Layout
from lockstep.workers.loading.synthetic import LLAMA_8B, LLAMA_70B, MadeUpWeights
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import ModelSpec
from lockstep.workers.model.weights import load_weights

SHARDS = {"Llama-3.1-8B": (LLAMA_8B, 1), "a TP 8 shard of Llama-3.1-70B": (LLAMA_70B, 8)}

Step: TypeAlias = Sequence[tuple[int, int]]
"""For each sequence, the tokens that are in the cache already and those that are new."""

_LONGEST = 131072


def _decoding(requests: int) -> Step:
    return [(nth * 61 % 400, 1) for nth in range(requests)]


# Every tile, slices shared out and not, and attention split and whole.
_STEPS: list[Step] = [
    [(9000, 1)],
    [(0, 1), (63, 2), (255, 3), (256, 1), (4095, 4)],
    *map(_decoding, (16, 17, 128, 129, 256)),
    [(700, 1), (0, 299)],
    [(100, 600)],
    [(2000, 1500), (0, 500), *_decoding(48)],
]
SMALL_STEPS: list[Step] = [[(300, 1), (0, 2)], [(60, 17)], [(0, 130)]]


class _OneOfMany:
    """A rank whose peers add nothing to a sum."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = size - 1, size

    def all_reduce(self, values: Array) -> None:
        pass

    def all_gather(self, values: Array) -> Array:
        return torch.stack([values] * self.size)


def one_layer(backend: GpuBackend, spec: ModelSpec, ranks: int) -> Decoder:
    """The last rank's part of it."""
    shard = Shard(spec := replace(spec, layers=spec.layers[:1]), ranks - 1, ranks)
    weights = load_weights(MadeUpWeights(spec), shard, backend)
    return Decoder(shard, weights, backend, _OneOfMany(ranks), _LONGEST)


def _lay_out(rng: np.random.Generator, step: Step, size: int) -> tuple[Layout, int]:
    """In scattered blocks, with tables as wide as a graph's. Returns the count of blocks too."""
    counts = [-(-(old + new) // size) for old, new in step]
    blocks = np.split(rng.permutation(sum(counts)), np.cumsum(counts)[:-1])
    tables = np.array([np.pad(own, (0, _LONGEST // size - len(own))) for own in blocks])
    owner = np.repeat(np.arange(len(step)), [new for _, new in step])
    positions = np.concatenate([np.arange(old, old + new) for old, new in step])
    slots = tables[owner, positions // size] * size + positions % size
    starts = np.cumsum([0, *(new for _, new in step)])
    return Layout(*(v.astype(np.int32) for v in (starts, positions, slots, tables))), sum(counts)


def _digests(decoder: Decoder, tokens: NDArray[np.int32], layout: Layout) -> NDArray[Any]:
    hidden, _ = decoder.forward(decoder.inputs(tokens, layout))
    logits = decoder.logits(hidden[:256])
    return np.concatenate([decoder.backend.digests(rows) for rows in (hidden, logits)])


def audit_steps(spec: ModelSpec, ranks: int, steps: Sequence[Step]) -> Iterator[Result]:
    backend, rng = GpuBackend(Gpu(0)), np.random.default_rng(0)
    decoder, audited, pairs = one_layer(backend, spec, ranks), AuditedBackend(backend), []
    width = -(-spec.vocab_size // ranks)
    torch.manual_seed(0)
    for step in steps:
        layout, blocks = _lay_out(rng, step, backend.block_size)
        decoder.allocate(blocks)
        cache: Any = decoder.caches[0]
        cache.normal_(0, 1.6)
        tokens = rng.integers((ranks - 1) * width, spec.vocab_size, len(layout.slots), np.int32)
        decoder.backend = audited
        got = _digests(decoder, tokens, layout)
        decoder.backend = backend.plain()
        pairs.append((got, _digests(decoder, tokens, layout)))
    yield from audited.findings()
    yield Finding("references", not (left := audited.unjudged()), f"{left} values had none")
    yield same_bits("every tile against the one for all", *pairs)


def serve(name: str, context: Context) -> Iterator[Result]:
    spec, ranks = SHARDS[name]
    if context.mode == "rehearsal":  # Only the size of a head stays.
        sizes = {"vocab_size": 64 * ranks, "hidden_size": 64, "intermediate_size": 128 * ranks}
        spec = replace(spec, **sizes, heads=2 * ranks, kv_heads=ranks)
    return audit_steps(spec, ranks, context.size(_STEPS, SMALL_STEPS))


def sample(context: Context) -> Iterator[Result]:
    """At Llama 3's vocabulary, Gemma 3's, and one that nothing divides."""
    backend = GpuBackend(Gpu(0))
    for width, rows in context.size([(128256, 64), (262208, 8), (32003, 32)], [(128256, 4)]):
        yield check_sampler(backend, width, rows)
