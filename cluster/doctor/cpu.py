"""Arithmetic 2 on this host's CPU, for a GPU to be compared with."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

from msgspec.structs import replace

from lockstep.kernels import host
from lockstep.kernels.reference.backend import ReferenceBackend
from lockstep.workers import worker
from lockstep.workers.collectives import Alone
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import ModelSpec
from lockstep.workers.startup.sizing import WORKING_MEMORY, in_units
from lockstep.workers.worker import Seat, Worker, WorkerSetup

SMALL_MODEL = 1 << 30
"""Bytes of weights that the numpy reference can run in about a minute."""


def has_extension() -> bool:
    return find_spec("lockstep._cpu") is not None


def cpu_name() -> str:
    return "the CPU's kernels" if has_extension() else "the numpy reference"


def why_not_on_cpu(spec: ModelSpec) -> str | None:
    size = Shard(spec).weight_bytes
    if size > SMALL_MODEL and not has_extension():
        why = "need Lockstep's CPU extension, which is not installed"
    elif size + 4 * WORKING_MEMORY > host.free_memory():
        why = "do not fit in this host's memory"
    else:
        return None
    return f"NOT compared with the CPU: {in_units(size)} of weights {why}."


@contextmanager
def cpu_ranks() -> Iterator[None]:
    """Without the extension, an eager CPU rank that starts in here gets the numpy reference."""
    if has_extension():
        yield
        return
    with mock.patch.object(worker, "open_backend", lambda *_: ReferenceBackend()):
        yield


def cpu_worker(setup: WorkerSetup) -> Worker:
    with cpu_ranks():
        return Worker(replace(setup, device="cpu", enforce_eager=True), Alone(), Seat(host.cores()))
