"""Ranks in processes of their own on this host, without Ray."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from lockstep.kernels import host
from lockstep.workers.collectives import Group, SharedMemoryGroup, TorchGroup
from lockstep.workers.model.spec import ModelError
from lockstep.workers.startup.sizing import DoesNotFitError
from lockstep.workers.worker import Seat

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int
    on_gpu: bool
    addresses: Any  # a queue, on which rank 0 tells the others where to meet

    def seat(self) -> Seat:
        threads = max(1, host.cores() // self.ranks)
        return Seat(threads, self.ranks, self.rank if self.on_gpu else None)

    def backend(self, arithmetic: int = 2) -> Any:
        """Untested, unlike a worker's, so that the doctor can say what is wrong with it."""
        if self.on_gpu:
            from lockstep.kernels.gpu.backend import GpuBackend
            from lockstep.kernels.gpu.device import Gpu

            return GpuBackend(Gpu(self.rank))
        from lockstep.kernels.cpu.backend import CpuBackend

        return CpuBackend(self.seat().threads, arithmetic=arithmetic)

    def join(self) -> Group:
        """As the engine's ranks would on one host, but that one GPU goes through NCCL too."""
        if self.rank == 0:
            address: Any = (
                TorchGroup.open(_LOOPBACK) if self.on_gpu else SharedMemoryGroup.open(self.ranks)
            )
            for _ in range(self.ranks - 1):
                self.addresses.put(address)
        else:
            address = self.addresses.get()
        if not self.on_gpu:
            return SharedMemoryGroup(address, self.rank, self.ranks, spin=False)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
        return TorchGroup(address, self.rank, self.ranks, _LOOPBACK, self.rank)


class RankFailedError(Exception):
    """A rank crashed, raised or hung. The message has its traceback, if there is one."""


def _child(
    pipe: Connection, work: Callable[..., Iterator[Any]], place: Place, *arguments: object
) -> None:
    try:
        for result in work(place, *arguments):
            pipe.send(("result", result))
        pipe.send(("done", None))
    except ModelError as error:
        pipe.send(("refused", (isinstance(error, DoesNotFitError), str(error))))
    except Exception as error:
        pipe.send(("failed", f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))
    wait([pipe])  # Peers may still need this process. The parent ends it, or has itself ended.


def in_processes(
    ranks: int,
    on_gpu: bool,
    patience: float,
    work: Callable[..., Iterator[Any]],
    *arguments: object,
) -> list[list[Any]]:
    """What `work` yields on each rank. Each has `patience` seconds for its first result."""
    context = multiprocessing.get_context("spawn")
    addresses = context.SimpleQueue()
    results: list[list[Any]] = [[] for _ in range(ranks)]
    waiting: dict[Any, int] = {}
    children, pipes = [], []
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            place = Place(rank, ranks, on_gpu, addresses)
            child = context.Process(target=_child, args=(theirs, work, place, *arguments))
            child.start()
            theirs.close()
            children.append(child)
            pipes.append(ours)
            waiting[ours] = rank
        while waiting:
            silent = [rank for rank in waiting.values() if not results[rank]]
            ready: Any = wait(list(waiting), patience if silent else None)
            if not ready:
                raise RankFailedError(f"ranks {silent} gave no sign in {patience:g} s")
            rank = waiting[ready[0]]
            try:
                kind, value = ready[0].recv()
            except EOFError:
                children[rank].join()
                kind, value = "failed", f"it ended with code {children[rank].exitcode}"
            if kind == "failed":
                raise RankFailedError(f"rank {rank} of {ranks}: {value}")
            if kind == "refused":
                raise (DoesNotFitError if value[0] else ModelError)(value[1])
            if kind == "done":
                del waiting[ready[0]]
            else:
                results[rank].append(value)
        return results
    finally:
        for child in children:
            child.kill()
            child.join()
