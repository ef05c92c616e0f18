"""The forms that send fewer bytes against those that send everything, on a rank's own device."""

import numpy as np

from lockstep.kernels.checks.findings import Finding, same_bits
from lockstep.kernels.checks.inputs import bf16_values, made_up
from lockstep.kernels.checks.speed import nucleus_batch
from lockstep.kernels.interface import TAIL, Backend
from lockstep.kernels.narrow import Packing
from lockstep.workers.collectives import TorchGroup
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.startup.probe import Probe, Trace
from lockstep.workers.step.gpu_runner import GpuRunner
from lockstep.workers.wire import NarrowWire


def _check_narrow_sums(backend: Backend, group: TorchGroup, hidden: int) -> list[Finding]:
    """A model may have no large part, so these are made up. They fill one side buffer exactly."""
    size, width = group.size, hidden + TAIL
    rows, wire = size**2 + 1, NarrowWire(group, backend, 1)
    packing = Packing(rows, width, group.rank, size, size)
    parts = (made_up("sums", rows, width).astype(np.float64) * 2 * packing.limit).astype(np.int64)
    parts[0, : packing.room] = (np.arange(packing.room) * 2 - 5) * ((1 << 40) + 1 + group.rank)
    wanted = backend.download(group.reduce_scatter(backend.upload(parts.copy())))
    wire.begin()
    got = backend.download(wire.reduce_scatter(backend.upload(parts.copy()), 0))
    complete = wire.complete()
    parts[0, -1] = packing.limit + (group.rank == 0)
    wire.begin()
    wire.reduce_scatter(backend.upload(parts), 0)
    completes = np.array([complete, wire.complete()])
    return [
        same_bits("32-bit sums", (got, wanted)),
        same_bits("32-bit sums: a full side buffer", (completes, np.array([True, False]))),
    ]


def _check_shared_rows(decoder: Decoder, runner: GpuRunner) -> list[Finding]:
    if runner.share_rows is None or not decoder.shard.last:
        return []
    rows, usual = decoder.group.size + 1, runner.share_rows
    hidden = decoder.backend.upload(bf16_values("hidden", rows, decoder.spec.hidden_size))
    batch, results = nucleus_batch(rows, decoder.spec.vocab_size), []
    batch.rows["alternatives"][1] = 2
    for least in (1, None):
        runner.share_rows = least
        samples, digests = runner.sample(hidden, batch)
        results.append((samples.tokens, samples.logprobs, samples.top_tokens, digests))
    runner.share_rows = usual
    return [same_bits("rows shared out to samplers", *zip(*results, strict=True))]


def check_wire(decoder: Decoder, runner: GpuRunner, probe: Probe, wanted: Trace) -> list[Finding]:
    """`wanted` is the probe's trace in 64 bits. All ranks must call this together."""
    if decoder.wire is None:
        return _check_shared_rows(decoder, runner)
    assert isinstance(decoder.group, TorchGroup)
    usual, decoder.narrow_rows = decoder.narrow_rows, 1
    narrow = probe.trace(runner.eager)
    decoder.narrow_rows = usual
    return [
        same_bits("model: 32-bit sums", (narrow, wanted)),
        *_check_narrow_sums(decoder.backend, decoder.group, decoder.spec.hidden_size),
        *_check_shared_rows(decoder, runner),
    ]
