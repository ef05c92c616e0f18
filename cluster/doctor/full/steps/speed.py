"""Kernels beside cuBLAS and PyTorch's SDPA, and whole steps of a model of Llama-3.1-8B's shape."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace as changed
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from lockstep.cluster.doctor.full.case import (
    CannotRunError,
    Context,
    Measurement,
    Result,
    SpeedOptions,
)
from lockstep.kernels.checks.gpu_ceiling import measure_ceiling
from lockstep.kernels.checks.inputs import blank_stream
from lockstep.kernels.checks.speed import Ceiling, fill_cache, filler, paged_layout
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.interface import AttentionShape
from lockstep.scheduler.messages import Admission, Chunk, Sampling, Step
from lockstep.workers.collectives import Alone
from lockstep.workers.loading.synthetic import LLAMA_8B, MadeUpWeights
from lockstep.workers.model.blocks.attention import AttentionShard
from lockstep.workers.model.blocks.gated_mlp import GatedMlpShard
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import ModelSpec
from lockstep.workers.model.weights import load_weights
from lockstep.workers.startup.sizing import in_units
from lockstep.workers.step.gpu_runner import GpuRunner
from lockstep.workers.step.graphs import graph_sizes

_COLD_BYTES = 256 << 20  # of weights between two uses of one matrix, so that none stays in L2
_WORKING_BYTES = 2 << 30
_DECODE_GOAL, _PREFILL_GOAL = 0.9, 0.85
_REHEARSED = ModelSpec(64, 64, 64, 2, 1, 16, LLAMA_8B.layers[:1], 1e-5, 0.25)


def _set_up(context: Context) -> tuple[GpuBackend, ModelSpec, SpeedOptions]:
    backend, spec, options = GpuBackend(Gpu(0)), LLAMA_8B, context.speed
    backend.tensor_cores = not options.float32
    if context.mode == "rehearsal":
        spec, options = _REHEARSED, changed(options, batches=(1, 2), context=3, steps=2)
    elif context.mode == "dry":  # More layers or steps would launch the same binaries.
        spec, options = replace(spec, layers=spec.layers[:1]), changed(options, steps=1)
    return backend, spec, options


def _beside(name: str, peer: str, ours: float, theirs: float) -> Measurement:
    return Measurement(name, ours, theirs / ours, peer)


def goal(what: str, share: float, least: float) -> str:
    """A note, since a slow GPU is not a wrong one."""
    verdict = "met" if share >= least else "MISSED"
    return f"the goal of {least:.0%} of {what} is {verdict}: {math.floor(share * 100)}%"


def _each(gpu: Gpu, work: Callable[[Any], object], matrices: Sequence[object]) -> float:
    return gpu.seconds(lambda: [work(matrix) for matrix in matrices]) / len(matrices)


def _matmuls(
    backend: GpuBackend, spec: ModelSpec, batches: Sequence[int], cold: int
) -> Iterator[Result]:
    """cuBLAS chains all of an output's products, so its lead is what exact groups cost at most.

    Ours also do what it leaves out: the activation, or the rows' grids and the slices' integers.
    """
    hidden, inner = spec.hidden_size, spec.intermediate_size
    attended, layer = spec.heads * spec.head_dim, np.zeros((len(batches), 2))
    for name, outputs, inputs, borders in (
        ("qkv", attended + 2 * spec.kv_heads * spec.head_dim, hidden, None),
        ("output", hidden, attended, AttentionShard(spec).borders),
        ("gate and up", inner, hidden, None),
        ("down", hidden, inner, GatedMlpShard(spec).borders),
    ):
        values, gated = filler(outputs, inputs), name == "gate and up"
        load: Callable[[], Any] = partial(backend.matrix, [values])
        if gated:
            load = partial(backend.gated_matrix, values, values)
        elif borders:
            load = partial(backend.projection, values, borders)
        matrices = [load() for _ in range(min(8, -(-cold // values.nbytes)))]
        transposed = [matrix.weights.values.T for matrix in matrices]
        for nth, rows in enumerate(batches):
            x = backend.upload(filler(rows, inputs))
            work: Callable[[Any], object] = partial(backend.matmul, x)
            if gated:
                work = partial(backend.gated_matmul, x, activation=spec.activation)
            elif borders:
                work = partial(backend.exact_matmul, x, stream=blank_stream(backend, rows))
            times = _each(backend.gpu, work, matrices), _each(backend.gpu, x.mm, transposed)
            layer[nth] += times
            yield _beside(f"{name}, batch {rows}", "cuBLAS", *times)
    for rows, (ours, theirs) in zip(batches, layer.tolist(), strict=True):
        yield _beside(f"all four, batch {rows}", "cuBLAS", ours, theirs)
        yield f"at batch {rows}, matmuls by exact groups take {ours / theirs:.2f} of cuBLAS's time"
    ours, theirs = layer[-1]
    yield goal(f"cuBLAS's speed in a prefill of {batches[-1]}", theirs / ours, _PREFILL_GOAL)


def _attention(
    backend: GpuBackend, spec: ModelSpec, batches: Sequence[int], context: int
) -> Iterator[Measurement]:
    size, head_map = (
        spec.head_dim,
        backend.upload(np.array(AttentionShard(spec).head_map, np.int32)),
    )
    gains = backend.upload(np.ones((spec.heads + spec.kv_heads, size // 2), np.float32))
    shape = AttentionShape(head_map, size, 1.0, 0.0, 0, gains)
    random = partial(torch.randn, dtype=torch.bfloat16, device=backend.gpu.where)
    for requests, count in [*((rows, 1) for rows in batches), (1, context)]:
        layout = paged_layout(backend, requests, count, context)
        cache = backend.cache(layout.tables.numel(), spec.kv_heads, size)
        fill_cache(backend, cache, spec.kv_heads, shape, requests, context)
        queries = random(requests * count, spec.heads * size)
        keys, values = random(2, requests, spec.kv_heads, context, size)
        theirs = partial(
            torch.nn.functional.scaled_dot_product_attention,
            *(random(requests, spec.heads, count, size), keys, values),
            is_causal=count > 1,
            enable_gqa=True,
        )
        ours = partial(backend.attention, queries, cache, layout, shape)
        name = f"attention, {requests} x {count} of {context}"
        yield _beside(name, "SDPA", backend.gpu.seconds(ours), backend.gpu.seconds(theirs))


def kernels(context: Context) -> Iterator[Result]:
    backend, spec, options = _set_up(context)
    cold = context.size(_COLD_BYTES, 1)
    yield from _matmuls(backend, spec, [*options.batches, options.context], cold)
    yield from _attention(backend, spec, options.batches, options.context)


def _against(ceiling: Ceiling, name: str, seconds: float, moved: int, work: int) -> Measurement:
    share, limit = ceiling.share(moved, work, seconds)
    return Measurement(name, seconds, share, f"the ceiling of {limit}")


def steps(context: Context) -> Iterator[Result]:
    """By the wall clock: inputs, the graph, logits, the sampler and the copy back."""
    backend, spec, options = _set_up(context)
    ceiling = measure_ceiling(backend.gpu, 2 * spec.hidden_size)
    yield f"the ceilings, by a copy and by cuBLAS: {ceiling}"
    backend.gpu.release_unused()

    shard, prompt_length = Shard(spec), options.context
    length = prompt_length + options.steps
    blocks = -(-length // backend.block_size)
    room = backend.free_memory() - shard.weight_bytes - _WORKING_BYTES
    fit = room // (blocks * backend.block_size * shard.kv_bytes_per_token(2))
    if not (batches := [requests for requests in options.batches if requests <= fit]):
        raise CannotRunError(f"the model does not fit in {in_units(backend.free_memory())}")
    if len(batches) < len(options.batches):
        yield f"this GPU has room for only {fit} requests"
    weights = load_weights(MadeUpWeights(spec), shard, backend)
    decoder = Decoder(shard, weights, backend, Alone(), length)
    runner = GpuRunner(decoder, backend, graph_sizes(max(batches)), length)
    runner.allocate(max(batches) * blocks)

    def timed(admitted: list[Admission], chunks: list[Chunk]) -> float:
        start = time.perf_counter()
        reply = runner.run(Step(0, [], admitted, chunks))
        if failed := [outcome.failure for outcome in reply.outcomes if outcome.failure]:
            raise RuntimeError(f"the made-up model failed: {failed[0]}")
        return time.perf_counter() - start

    # Only rows of the embedding are read, and a prefill takes one row through the LM head.
    table = 2 * spec.vocab_size * spec.hidden_size
    read, pair = shard.weight_bytes - table, 4 * len(spec.layers) * spec.heads * spec.head_dim
    prefills, sampling = [], Sampling(0, options.steps + 1, spec.vocab_size, temperature=0)
    for requests in batches:
        for nth in range(requests):
            prompt = np.random.default_rng(nth).integers(spec.vocab_size, size=prompt_length)
            own = list(range(nth * blocks, (nth + 1) * blocks))
            admission = Admission(nth, prompt.tolist(), prompt_length, sampling)
            prefills.append(timed([admission], [Chunk(nth, 0, prompt_length, 1, own)]))
        seconds = statistics.median(
            timed([], [Chunk(nth, at, 1, 1, []) for nth in range(requests)])
            for at in range(prompt_length, length)
        )
        seen = requests * (prompt_length + length) // 2
        name = f"decode, batch {requests}, {requests / seconds:.0f} tokens/s"
        moved, work = read + seen * shard.kv_bytes_per_token(2), requests * read + seen * pair
        yield _against(ceiling, name, seconds, moved, work)
        if requests == 1:
            share = moved / seconds / ceiling.bytes_per_second
            yield goal("memory bandwidth in decode at batch 1", share, _DECODE_GOAL)
    seconds = statistics.median(prefills)
    name = f"prefill of {prompt_length}, {prompt_length / seconds:.0f} tokens/s"
    work = prompt_length * (read - table) + pair * prompt_length**2 // 2
    yield _against(ceiling, name, seconds, read, work)
