"""Quantised weights: every kernel that reads them, at a large model's shapes, and their speed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from lockstep.cluster.doctor.full.case import Context, Measurement, Result
from lockstep.kernels.checks.audit import Audited
from lockstep.kernels.checks.extras import FORMATS, check_extras, name_of
from lockstep.kernels.checks.findings import Finding, failures, same_bits
from lockstep.kernels.checks.inputs import made_up, made_up_codes
from lockstep.kernels.checks.speed import filler, paged_layout
from lockstep.kernels.experts import ExpertWeights, Router
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.grid import GROUP
from lockstep.kernels.interface import Array, Backend
from lockstep.kernels.quantised import Format
from lockstep.workers.loading.synthetic import LLAMA_8B
from lockstep.workers.model.blocks.gated_mlp import GatedMlpShard
from lockstep.workers.model.spec import ModelSpec

_REHEARSED = replace(
    LLAMA_8B, hidden_size=32, intermediate_size=32, heads=1, kv_heads=1, head_dim=8
)
_ROUTER = Router(2, 1)


class Layer:
    """The matrices of one rank's layer, and two small experts, all in one format."""

    def __init__(self, backend: Backend, form: Format, spec: ModelSpec, ranks: int = 1) -> None:
        hidden, borders = spec.hidden_size, GatedMlpShard(spec, 0, ranks).borders
        inner, width = borders[-1], (spec.heads + 2 * spec.kv_heads) * spec.head_dim // ranks
        self.backend, self._norm = backend, backend.upload(made_up("norm", hidden) + 1)

        def codes(name: str, outputs: int, inputs: int) -> Any:
            return made_up_codes(name, form, outputs, inputs)

        self._qkv = backend.matrix([codes("qkv", width, hidden)])
        self._gated = backend.gated_matrix(codes("gate", inner, hidden), codes("up", inner, hidden))
        self._down = backend.projection(codes("down", hidden, inner), borders)
        columns = min(inner, 2 * GROUP)
        gate, up = ([codes(name + n, columns, hidden) for n in "01"] for name in ("gate", "up"))
        down, slices = (
            [codes(n, hidden, columns) for n in "01"],
            [*range(0, columns, GROUP), columns],
        )
        self._experts = [backend.experts(ExpertWeights(0, slices, gate, up, down))]

    def run(self, rows: int) -> list[Array]:
        backend = self.backend
        stream = backend.embed(self._qkv, backend.upload(np.arange(rows, dtype=np.int32) % 23), 1.0)
        x = backend.add_norm(stream, self._norm, 1e-5)
        inner = backend.gated_matmul(x, self._gated, "silu")
        logits, layout = made_up("logits", rows, 2), paged_layout(backend, rows, 1, 1)
        routes = backend.route(backend.upload(logits), _ROUTER, None, stream, layout)
        return [
            backend.matmul(x, self._qkv),
            backend.exact_matmul(inner, self._down, stream),
            backend.expert_sums(x, self._experts, routes, stream),
        ]


def serve(form: Format, context: Context) -> Iterator[Result]:
    """The check at start, and then a sample of each matrix's outputs, in every tile."""
    backend, dry = GpuBackend(Gpu(0)), context.mode == "dry"
    steps, spec = context.size(((*backend.tile_rows, 520), LLAMA_8B), ((2,), _REHEARSED))
    yield from check_extras(backend, backend.tile_rows, context.size([form], []))
    audited = Audited(backend, brief=True)
    layer = Layer(backend if dry else audited, form, spec)
    for rows in steps:
        wanted, findings = list(map(backend.download, layer.run(rows))), audited.findings()
        detail = failures(findings) or f"{len(findings)} kinds of result have the reference's bits"
        yield Finding(f"{rows} rows", bool(findings) and not failures(findings), detail)
    layer.backend, backend.tensor_cores = backend, False
    got = map(backend.download, layer.run(steps[-1]))
    yield same_bits("float32 against the tensor cores", *zip(got, wanted, strict=True))


def speed(context: Context) -> Iterator[Result]:
    """A gated matmul of Llama-3.1-70B, which is larger than L2 even in 4 bits."""
    backend, options = GpuBackend(Gpu(0)), context.speed
    backend.tensor_cores = not options.float32
    shape, batches = context.size(
        ((28672, 8192), [*options.batches, options.context]), ((8, 32), [1])
    )
    inputs = [backend.upload(filler(rows, shape[1])) for rows in batches]

    def seconds(weights: Any) -> list[float]:
        matrix = backend.gated_matrix(weights, weights)
        return [
            backend.gpu.seconds(partial(backend.gated_matmul, x, matrix, "silu")) for x in inputs
        ]

    plain = seconds(filler(*shape))
    for form in (form for form in FORMATS if not form.ordered):
        times = zip(batches, seconds(made_up_codes("gate", form, *shape)), plain, strict=True)
        for rows, ours, theirs in times:
            yield Measurement(f"{name_of(form)}, batch {rows}", ours, theirs / ours, "bf16")
