"""Sets a process up for cases that run without a GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

from lockstep.cluster.doctor.full.case import Context
from lockstep.kernels.gpu.simulated import dry_run, stand_in
from lockstep.kernels.interface import Backend
from lockstep.workers import worker
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.weights import Tensors, Weights, load_weights
from lockstep.workers.startup import gpu_start

REHEARSED_GPUS = 2


def start_rehearsal() -> None:
    stand_in.install(REHEARSED_GPUS)


def _one_block_of_each_kind(checkpoint: Tensors, shard: Shard, backend: Backend) -> Weights:
    """The others would launch the same binaries."""
    weights = load_weights(checkpoint, shard, backend)
    pairs = zip(shard.blocks, weights.blocks, strict=True)
    kinds = {(type(own), own.spec.head_dim, own.spec.kv_heads): block for (_, own), block in pairs}
    return replace(weights, blocks=list(kinds.values()))


def start_dry_run(chip: dry_run.Chip) -> None:
    dry_run.install(chip)
    # Every result is zero, which must not keep a rank from starting.
    mock.patch.object(gpu_start, "failures", return_value="").start()
    mock.patch.object(worker, "load_weights", _one_block_of_each_kind).start()


@contextmanager
def without_start_up_check() -> Iterator[None]:
    with (
        mock.patch.object(gpu_start, "check_kernels", return_value=[]),
        mock.patch.object(gpu_start.GpuStart, "_keep_promise"),
        mock.patch.object(gpu_start.GpuStart, "_peak", return_value=0),
    ):
        yield


def later_start(context: Context) -> AbstractContextManager[None]:
    """The check at start is slow under the interpreter, so a rehearsal runs only the first."""
    return without_start_up_check() if context.mode == "rehearsal" else nullcontext()
