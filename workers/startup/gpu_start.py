"""What a rank does on a GPU before it serves: it checks the promise and measures its memory."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from lockstep.kernels.checks import worst_cases
from lockstep.kernels.checks.audit import Audited
from lockstep.kernels.checks.extras import Extra
from lockstep.kernels.checks.findings import Finding, failures
from lockstep.kernels.checks.sampler import check_sampler
from lockstep.kernels.checks.speed import nucleus_batch
from lockstep.kernels.checks.start import check_kernels
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.spec import UnfitError
from lockstep.workers.startup.probe import Probe, extras_of
from lockstep.workers.startup.sizing import (
    WORKING_MEMORY,
    DoesNotFitError,
    cache_pages,
    footprint,
    in_units,
)
from lockstep.workers.startup.wire_check import check_wire
from lockstep.workers.step.gpu_runner import GpuRunner
from lockstep.workers.step.graphs import graph_sizes, padding

if TYPE_CHECKING:
    from lockstep.workers.worker import WorkerSetup

logger = logging.getLogger("lockstep")

_PROBE_LENGTH = 300  # for the largest tile and the reduce-scatter form
_PLEASE_REPORT = "Please send us the report of `lockstep doctor --full --out DIR`"


class UnfitGpuError(UnfitError):
    """The kernels are wrong on this GPU, or would break the promise."""


def check_gpu(backend: GpuBackend, extras: Sequence[Extra] = ()) -> list[Finding]:
    """Without tensor cores, every step takes the same tile."""
    return check_kernels(backend, backend.tile_rows if backend.tensor_cores else (1,), extras)


def check_model(
    audited: Audited, decoder: Decoder, runner: GpuRunner, probe: Probe
) -> list[Finding]:
    """The probe in one step, kernel by kernel against the reference, and then in every other way.

    The model must have been loaded through `audited`.
    """
    backend, scatter_rows = runner.backend, decoder.scatter_rows
    decoder.backend, decoder.scatter_rows = audited, None
    try:
        wanted = probe.trace(runner.eager)
    finally:
        decoder.backend, decoder.scatter_rows = backend, scatter_rows
    return [
        *audited.findings(),
        check_sampler(backend, decoder.spec.vocab_size, 4),
        *probe.compare(wanted, runner.eager, runner.forward if runner.graph_sizes else None),
        *check_wire(decoder, runner, probe, wanted),
    ]


def check_head(backend: GpuBackend, size: int) -> list[Finding]:
    """Each size of head has binaries of its own, and the pinned worst cases have only one size."""
    if size == worst_cases.HEAD_DIM:
        return []
    worst_cases.attention_cases(audited := Audited(backend), size)(worst_cases.KINDS)
    return [replace(found, name=f"worst cases: {found.name}") for found in audited.findings()]


def _fall_back(backend: GpuBackend, failed: str) -> None:
    if backend.tensor_cores:
        logger.warning(
            "the %s failed a check with its tensor cores (%s); trying plain float32 arithmetic, "
            "which gives the same answers much more slowly. %s",
            *(backend.gpu.name, failed, _PLEASE_REPORT),
        )
    backend.tensor_cores = False


def _unfit(backend: GpuBackend, failed: str, by_peer: bool = False) -> UnfitGpuError:
    error = UnfitGpuError(
        f"the {backend.gpu.name} would give other bits than it must, even without its tensor "
        f"cores: {failed}. {_PLEASE_REPORT}"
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
        self.loader = Audited(backend, brief=True)
        """Load the model through this, so that its matmuls can be checked."""

    def finish(self, decoder: Decoder) -> tuple[GpuRunner, int]:
        """The runner, and the most pages that fit beside the weights and the largest step."""
        setup = self._setup
        rows = setup.token_budget if setup.graph_rows is None else setup.graph_rows
        sizes = (
            [] if setup.enforce_eager or not rows else graph_sizes(min(rows, setup.token_budget))
        )
        runner = GpuRunner(decoder, self._backend, sizes, setup.max_length)
        probe = Probe(decoder, min(_PROBE_LENGTH, setup.max_length))
        try:
            self._keep_promise(decoder, runner, probe)
            taken = self._peak(decoder, runner)
        except torch.OutOfMemoryError:
            raise DoesNotFitError(
                f"the GPU had {in_units(self._free)} free, and ran out in a trial step of "
                f"{setup.token_budget} tokens; lower max_num_batched_tokens or "
                "max_cudagraph_capture_size, or raise tensor_parallel_size"
            ) from None
        finally:
            runner.release()
        shard = decoder.shard
        place = shard.layers, shard.expert_parallel, setup.device, setup.max_length
        needs = footprint(shard.spec, shard.ranks, 2, *place)
        held = needs.weight_bytes + probe.pages * needs.page_bytes
        # The margin is for the sampler's arguments and split attention, which the trial lacks.
        working = max(0, taken - held) + WORKING_MEMORY
        return runner, cache_pages(
            needs, self.allowed, setup.kv_cache_bytes, 1, setup.room, working
        )

    def _keep_promise(self, decoder: Decoder, runner: GpuRunner, probe: Probe) -> None:
        backend = self._backend

        def check() -> list[Finding]:
            runner.allocate(probe.pages)  # A graph keeps the kernels that it was captured with.
            heads = [each for size in decoder.spec.head_dims for each in check_head(backend, size)]
            return heads + check_model(self.loader, decoder, runner, probe)

        # One rank's fault reaches every rank's sums, so all of them fall back.
        if failed := self._of_any_rank(decoder, check()):
            _fall_back(backend, failed)
            findings = check_gpu(backend, extras_of(decoder.spec)) + check()
            if failed := self._of_any_rank(decoder, findings):
                raise _unfit(backend, failed, by_peer=not failures(findings))

    def _of_any_rank(self, decoder: Decoder, findings: list[Finding]) -> str:
        """What failed. Ranks decide as one, or some would go on to other collectives."""
        failed = failures(findings)
        votes = self._backend.upload(np.array([bool(failed)], np.int64))
        decoder.group.all_reduce(votes)
        return failed or "another rank failed the check" if self._backend.download(votes)[0] else ""

    def _peak(self, decoder: Decoder, runner: GpuRunner) -> int:
        """Everything taken since the start, by graphs, NCCL, code and PyTorch's allocator too.

        Rows of padding choose no expert, but the experts' buffers always fit the worst routing.
        """
        gpu, rows = self._backend.gpu, self._setup.token_budget
        gpu.release_unused()
        blank = decoder.blank_handover(rows)
        handed = None if blank is None else self._backend.upload(blank)
        hidden, _ = runner.eager(*padding(rows, 1, 1), handed)
        # Small pieces compile their tiles.
        for count in (17, 1, runner.piece) if decoder.shard.last else ():
            runner.sample(hidden[:count], nucleus_batch(min(count, rows), decoder.spec.vocab_size))
        return self._free - gpu.memory()[0]


def open_gpu(index: int, extras: Sequence[Extra] = ()) -> GpuBackend:
    """A rank falls back alone here, since that changes no bit and no collective."""
    backend = GpuBackend(Gpu(index))
    if failed := failures(check_gpu(backend, extras)):
        _fall_back(backend, failed)
        if failed := failures(check_gpu(backend, extras)):
            raise _unfit(backend, failed)
    return backend
