"""Mixtures of experts: their kernels at the shapes of large models, and their speed."""

from collections.abc import Iterator
from dataclasses import replace as changed
from typing import Any

import numpy as np
from msgspec.structs import replace

from lockstep.cluster.doctor.full.case import Context, Measurement, Result
from lockstep.cluster.doctor.full.steps.binaries import Step, audit_steps, decoding
from lockstep.kernels.checks.extras import EXTRAS, check_extras
from lockstep.kernels.checks.gpu_ceiling import measure_ceiling
from lockstep.kernels.checks.inputs import blank_stream, made_up
from lockstep.kernels.checks.speed import Ceiling, filler, paged_layout
from lockstep.kernels.experts import ExpertWeights
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.workers.loading.synthetic import GPT_OSS_120B, MIXTRAL_8X7B, QWEN3_30B
from lockstep.workers.model.blocks.experts import ExpertsShard
from lockstep.workers.model.spec import ModelSpec

MODELS = {"Qwen3-30B-A3B": QWEN3_30B, "Mixtral-8x7B": MIXTRAL_8X7B, "gpt-oss-120b": GPT_OSS_120B}

SHARDS = {
    "a TP 2 shard of Qwen3-30B-A3B": (QWEN3_30B, 2, False),
    "a TP 8 shard of Mixtral-8x7B": (MIXTRAL_8X7B, 8, False),
    "an eighth of gpt-oss-120b's experts": (GPT_OSS_120B, 8, True),
}
"""They have the whole models' binaries for experts, and the reference loads them much sooner."""

_VOCABULARY = 8192  # The dense models' cases have real ones.
_PROMPT = 43


def known_answers(context: Context) -> Iterator[Result]:
    """A rank that fails these with its tensor cores falls back. Here that counts as a failure."""
    backend = GpuBackend(Gpu(0))
    yield from check_extras(backend, context.size((*backend.tile_rows, 2048), ()), EXTRAS)
    backend.tensor_cores = False
    for found in check_extras(backend, context.size(backend.tile_rows, ()), EXTRAS):
        yield changed(found, name=f"in float32: {found.name}")


def _shrunk(spec: ModelSpec, ranks: int, whole: bool) -> ModelSpec:
    """The size of a head stays, and the kinds of router and activation."""
    assert spec.mixture is not None
    router = replace(spec.mixture.router, experts=8)
    mixture = replace(spec.mixture, router=router, inner_size=24 if whole else 128 * ranks)
    sizes = {"vocab_size": 64 * ranks, "hidden_size": 32, "heads": ranks, "kv_heads": ranks}
    return replace(spec, mixture=mixture, **sizes)


def _steps(spec: ModelSpec) -> list[Step]:
    """Attention split and whole, and as many rows as take the experts to each larger tile."""
    assert spec.mixture is not None
    router, (_, *larger) = spec.mixture.router, GpuBackend.tile_rows
    rows = [least * router.experts // (2 * router.chosen) for least in larger]
    return [[(9000, 1)], decoding(16), *([(70, _PROMPT)] * -(-n // _PROMPT) for n in rows)]


def serve(name: str, context: Context) -> Iterator[Result]:
    spec, ranks, whole = SHARDS[name]
    spec = context.size(replace(spec, vocab_size=_VOCABULARY), _shrunk(spec, ranks, whole))
    rehearsed: list[Step] = [[(515, 1), (0, 2)]]
    steps, shared = context.size((_steps(spec), 61), (rehearsed, 1))
    return audit_steps(spec, ranks, steps, shared, context.mode == "dry", whole)


def _timed(
    backend: GpuBackend, ceiling: Ceiling, spec: ModelSpec, batches: list[int], turns: int
) -> Iterator[Measurement]:
    """The routes change at each of `turns`, so that no expert's weights stay in L2."""
    shard, hidden = ExpertsShard(spec), spec.hidden_size
    router, matrix = shard.mixture.router, filler(shard.mixture.inner_size, hidden)
    across, down = [matrix] * router.experts, [matrix.reshape(hidden, -1)] * router.experts
    activation = shard.mixture.clamp or spec.activation
    weights = ExpertWeights(0, shard.borders, across, across, down, activation)
    if spec.mlp_bias:
        first, second = (made_up("bias", router.experts, n) for n in (2 * len(matrix), hidden))
        weights = changed(weights, gate_up_bias=first, down_bias=second)
    held = [backend.experts(weights)]

    def seconds(rows: int, logits: Any) -> float:
        x, stream = backend.upload(filler(rows, hidden)), blank_stream(backend, rows)
        layout, given = paged_layout(backend, rows, 1, 1), list(map(backend.upload, logits))

        def blocks() -> None:
            for own in given:
                backend.expert_sums(
                    x, held, backend.route(own, router, None, stream, layout), stream
                )

        return backend.gpu.seconds(blocks) / turns

    for rows in batches:
        logits = made_up("logits", turns, rows, router.experts)
        chosen = np.argsort(-logits, kind="stable")[..., : router.chosen]
        moved = 3 * matrix.nbytes * sum(len(np.unique(ids)) for ids in chosen) // turns
        taken = seconds(rows, logits)
        share, limit = ceiling.share(moved, 6 * matrix.size * rows * router.chosen, taken)
        yield Measurement(f"batch {rows}", taken, share, f"the ceiling of {limit}")


def speed(context: Context) -> Iterator[Result]:
    """Routing and all experts of one layer on one GPU, with routes that are spread evenly."""
    backend, options = GpuBackend(Gpu(0)), context.speed
    backend.tensor_cores = not options.float32
    ceiling = measure_ceiling(backend.gpu, context.size(8192, 64))
    batches, turns = context.size(([*options.batches, options.context], 4), ([1], 1))
    for name, spec in MODELS.items():
        own = context.size(spec, _shrunk(spec, 1, True))
        for timing in _timed(backend, ceiling, own, batches, turns):
            yield changed(timing, name=f"{name}'s experts, {timing.name}")
        backend.gpu.release_unused()
