"""What a rank does on a GPU before it serves: it checks the promise and measures its memory."""

import logging
from typing import TYPE_CHECKING

import numpy as np
import torch

from lockstep.kernels.checks.accuracy import check_accuracy
from lockstep.kernels.checks.audit import AuditedBackend
from lockstep.kernels.checks.findings import Finding, digest_of, failures
from lockstep.kernels.checks.invariance import check_invariance, kernel_result
from lockstep.kernels.checks.sampler import check_sampler
from lockstep.kernels.checks.speed import nucleus_batch
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.spec import UnfitError
from lockstep.workers.startup.probe import Probe, Trace
from lockstep.workers.startup.sizing import (
    WORKING_MEMORY,
    DoesNotFitError,
    cache_blocks,
    footprint,
    in_units,
)
from lockstep.workers.step.gpu_runner import GpuRunner
from lockstep.workers.step.graphs import graph_sizes, padding

if TYPE_CHECKING:
    from lockstep.workers.worker import WorkerSetup

logger = logging.getLogger("lockstep")

_PROBE_LENGTH = 300  # two segments, the largest tile and the reduce-scatter form


class UnfitGpuError(UnfitError):
    """The kernels are wrong on this GPU, or would break the promise."""


def check_model(
    decoder: Decoder, runner: GpuRunner, probe: Probe
) -> tuple[Trace, list[Finding], list[Finding]]:
    """Run the probe in the plainest way: with one tile, all-reduce and no graph.

    Returns its trace, its kernels against their formulas, and every other way against its bits.
    """
    backend, scatter_rows = runner.backend, decoder.scatter_rows
    audited = AuditedBackend(backend.plain(), every_call=False)
    decoder.backend, decoder.scatter_rows = audited, None
    try:
        wanted = probe.trace(runner.eager)
    finally:
        decoder.backend, decoder.scatter_rows = backend, scatter_rows
    formulas = [*audited.findings(), check_sampler(backend, decoder.spec.vocab_size, 4)]
    graphs = runner.forward if runner.graph_sizes else None
    return wanted, formulas, probe.compare(wanted, runner.eager, graphs)


def _unfit(backend: GpuBackend, why: str, by_peer: bool = False) -> UnfitGpuError:
    error = UnfitGpuError(
        f"on the {backend.gpu.name} ({backend.device_class}), {why}. "
        "Please send us the report of `lockstep doctor --full --out DIR`"
    )
    error.by_peer = by_peer
    return error


class GpuStart:
    def __init__(self, setup: "WorkerSetup", backend: GpuBackend) -> None:
        self._setup, self._backend = setup, backend
        backend.gpu.release_unused()  # An earlier engine in this process may have left much.
        self._free, total = backend.gpu.memory()
        share = 1 if setup.kv_cache_bytes else setup.gpu_memory_utilization
        self.allowed = min(self._free, int(total * share))
        """The bytes that this rank may fill."""
        self.results = "", ""
        """Digests of what the kernels and the model computed in the check."""

    def finish(self, decoder: Decoder) -> tuple[GpuRunner, int]:
        """The runner, and the most blocks that fit beside the weights and the largest step."""
        setup = self._setup
        sizes = (
            [] if setup.enforce_eager else graph_sizes(min(setup.max_requests, setup.token_budget))
        )
        runner = GpuRunner(decoder, self._backend, sizes, setup.max_length)
        probe = Probe(decoder, min(_PROBE_LENGTH, setup.max_length))
        try:
            self._keep_promise(decoder, runner, probe)
            taken = self._peak(decoder, runner)
        except torch.OutOfMemoryError:
            raise DoesNotFitError(
                f"the GPU had {in_units(self._free)} free, and ran out in a trial step of "
                f"{setup.token_budget} tokens; lower max_num_batched_tokens or max_num_seqs, or "
                "raise tensor_parallel_size"
            ) from None
        finally:
            runner.release()
        needs, size = footprint(decoder.spec, decoder.group.size, 2), self._backend.block_size
        held = needs.weight_bytes + probe.blocks * size * needs.kv_bytes_per_token
        # The margin is for the sampler's arguments and split attention, which the trial lacks.
        working = max(0, taken - held) + WORKING_MEMORY
        return runner, cache_blocks(
            needs, size, self.allowed, setup.kv_cache_bytes, 1, setup.least_blocks, working
        )

    def _keep_promise(self, decoder: Decoder, runner: GpuRunner, probe: Probe) -> None:
        backend, head_dim = self._backend, decoder.spec.head_dim
        for backend.one_tile in (False, True):
            runner.allocate(probe.blocks)
            kernels = check_invariance(backend, backend.plain(), head_dim)
            trace, formulas, ways = check_model(decoder, runner, probe)
            if wrong := self._of_any_rank(decoder, formulas):
                why = f"kernels disagree with their reference: {wrong}"
                raise _unfit(backend, why, by_peer=not failures(formulas))
            if not (failed := self._of_any_rank(decoder, kernels + ways)):
                self.results = kernel_result(backend.plain(), head_dim), digest_of(trace)
                return
            if not backend.one_tile:
                logger.warning(
                    "on the %s, bits depend on the tile (%s); trying one tile for every step, "
                    "which is slower",
                    *(backend.gpu.name, failed),
                )
        why = f"answers would depend on how a step is run: {failed}"
        raise _unfit(backend, why, by_peer=not failures(kernels + ways))

    def _of_any_rank(self, decoder: Decoder, findings: list[Finding]) -> str:
        """What failed. Ranks decide as one, or some would go on to other collectives."""
        failed = failures(findings)
        votes = self._backend.upload(np.array([bool(failed)], np.int64))
        decoder.group.all_reduce(votes)
        return failed or "another rank failed the check" if self._backend.download(votes)[0] else ""

    def _peak(self, decoder: Decoder, runner: GpuRunner) -> int:
        """Everything taken since the start, by graphs, NCCL, code and PyTorch's allocator too."""
        gpu, rows = self._backend.gpu, self._setup.token_budget
        gpu.release_unused()
        hidden, _ = runner.eager(*padding(rows, 1, 1))
        # Two full pieces, since one lives until the next is made. Small ones compile their tiles.
        for count in (17, 1, runner.piece, runner.piece):
            logits = decoder.logits(hidden[:count])
            self._backend.sample(logits, nucleus_batch(*logits.shape))
        return self._free - gpu.memory()[0]


def open_gpu(index: int) -> GpuBackend:
    backend = GpuBackend(Gpu(index))
    if failed := failures(check_accuracy(backend)):
        raise _unfit(backend, f"kernels disagree with their reference: {failed}")
    return backend
