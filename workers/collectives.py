"""How the ranks of a group sum and gather. Sums are integers, so no order can change them.

Rank 0 opens a rendezvous, its address reaches the others by any means, and all of them join.
"""

import mmap
import os
import socket
from datetime import timedelta
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from lockstep.kernels.host import pages
from lockstep.kernels.interface import Array


class Group(Protocol):
    rank: int
    size: int

    def all_reduce(self, values: Array) -> None:
        """Replace int64 `values` with their sum over the ranks. `TorchGroup` takes int32 too."""

    def all_gather(self, values: Array) -> Array:
        """Every rank's `values`, along a new first axis. It lasts until the next gather."""


class Alone:
    rank, size = 0, 1

    def all_reduce(self, values: Array) -> None:
        pass

    def all_gather(self, values: Array) -> Array:
        return values[None]


class MemoryAddress(Struct, frozen=True):
    """Memory without a name: it goes when its last process does, however that ends."""

    pid: int
    descriptor: int


class SharedMemoryGroup:
    """Ranks on one host."""

    @staticmethod
    def open(size: int) -> MemoryAddress:
        from lockstep import _cpu

        descriptor = os.memfd_create("lockstep-exchange")
        os.ftruncate(descriptor, _cpu.Exchange.bytes_needed(size))
        return MemoryAddress(os.getpid(), descriptor)

    def __init__(self, address: MemoryAddress, rank: int, size: int, spin: bool) -> None:
        """`spin` says that every rank has a core of its own to wait on."""
        from lockstep import _cpu

        self.rank, self.size = rank, size
        descriptor = os.open(f"/proc/{address.pid}/fd/{address.descriptor}", os.O_RDWR)
        try:
            memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        finally:
            os.close(descriptor)
        self._exchange = _cpu.Exchange(memory, rank, size, spin)
        self._gathered = pages(0)

    def all_reduce(self, values: Array) -> None:
        self._exchange.all_reduce(values)

    def all_gather(self, values: Array) -> Array:
        """In memory, the ranks' rows lie side by side, so joining their columns copies nothing."""
        if len(self._gathered) < self.size * values.nbytes:
            self._gathered = pages(2 * self.size * values.nbytes)
        shape = (len(values), self.size, *values.shape[1:])
        gathered = np.ndarray(shape, values.dtype, self._gathered.data)
        self._exchange.all_gather(values, gathered)
        return gathered.swapaxes(0, 1)

    def abandon(self) -> None:
        """Make every rank's wait, now or later, raise `ConnectionError`."""
        self._exchange.abandon()


class StoreAddress(Struct, frozen=True):
    host: str
    port: int
    descriptor: int  # of the listening socket, in rank 0's process


class TorchGroup:
    """Ranks on any hosts, through NCCL if they have GPUs and Gloo if not.

    It takes numpy's arrays or torch's, and keeps no state outside itself.
    """

    @staticmethod
    def open(host: str) -> StoreAddress:
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        return StoreAddress(host, listener.getsockname()[1], listener.detach())

    def __init__(
        self, address: StoreAddress, rank: int, size: int, own_host: str, gpu: int | None = None
    ) -> None:
        import torch

        dist: Any = torch.distributed
        self.rank, self.size = rank, size
        self._torch, self._gpu = torch, gpu
        store = dist.TCPStore(
            address.host,
            address.port,
            size,
            is_master=rank == 0,
            timeout=timedelta(minutes=5),
            wait_for_workers=False,
            master_listen_fd=address.descriptor if rank == 0 else None,
        )
        if gpu is None:
            gloo = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=own_host)]
            self._group = gloo(store, rank, size, options)
        else:
            torch.cuda.set_device(gpu)
            options = dist.ProcessGroupNCCL.Options()
            # The driver finds a lost rank. This must outlast the slowest rank's load.
            options._timeout = timedelta(hours=1)
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        kinds = dist.distributed_c10d
        self._reduce, self._gather = kinds.AllreduceOptions(), kinds.AllgatherOptions()
        self._scatter, self._exchange = kinds.ReduceScatterOptions(), kinds.AllToAllOptions()
        # NCCL then runs on the kernels' own stream, with no events between the two.
        for kind in (self._reduce, self._gather, self._scatter, self._exchange):
            kind.asyncOp = False

    def connect(self) -> None:
        """Run each kind of collective once, since NCCL only connects when it is first used."""
        torch, where = self._torch, None
        if self._gpu is not None:
            from lockstep.kernels.gpu.device import Gpu

            where = Gpu(self._gpu).where
        ones = torch.ones(self.size, dtype=torch.int64, device=where)
        gathered, own = self.all_gather(ones), self.reduce_scatter(ones)
        exchanged = self.all_to_all(ones)
        self.all_reduce(ones)
        # Reading the results waits for the GPU.
        sums = [*ones.tolist(), *own.tolist(), *gathered.sum(0).tolist(), int(exchanged.sum())]
        if set(sums) != {self.size}:
            raise ConnectionError(f"{self.size} ranks each added 1, and got {sums}")

    def all_reduce(self, values: Array) -> None:
        finish(self._group.allreduce([self._torch.as_tensor(values)], self._reduce))

    def all_gather(self, values: Array) -> Array:
        gathered = empty_beside(values, self.size, *values.shape)
        finish(self._group._allgather_base(*map(self._bytes, (gathered, values)), self._gather))
        return gathered

    def all_to_all(self, values: Array) -> Array:
        """Send `values[r]` to rank `r`. Returns what each rank sent to this one."""
        received = empty_beside(values, *values.shape)
        both = map(self._bytes, (received, values))
        finish(self._group.alltoall_base(*both, [], [], self._exchange))
        return received

    def send(self, values: Array) -> Any:
        """To the other of two ranks. Leave `values` as they are until the result is finished."""
        return self._group.send([self._torch.as_tensor(values)], 1 - self.rank, 0)

    def receive(self, into: Array) -> Any:
        """From the other of two ranks, once the result is finished. With NCCL, the device waits."""
        return self._group.recv([self._torch.as_tensor(into)], 1 - self.rank, 0)

    def own_rows(self, rows: int) -> slice:
        """The rows that `reduce_scatter` leaves with this rank. The last ranks' may be fewer."""
        share = -(-rows // self.size)
        return slice(min(self.rank * share, rows), min((self.rank + 1) * share, rows))

    def reduce_scatter(self, values: Array) -> Array:
        """This rank's rows of the sum of integer `values`."""
        share, own = -(-len(values) // self.size), self.own_rows(len(values))
        sums = empty_beside(values, share, *values.shape[1:])
        tensors = map(self._torch.as_tensor, (sums, _padded(values, share * self.size)))
        finish(self._group._reduce_scatter_base(*tensors, self._scatter))
        return sums[: own.stop - own.start]

    def gather_rows(self, own: Array, rows: int) -> Array:
        """All `rows`, from each rank's own."""
        gathered = self.all_gather(_padded(own, -(-rows // self.size)))
        return gathered.reshape(-1, *own.shape[1:])[:rows]

    def _bytes(self, values: Array) -> Array:
        """Neither library has every type, and a gather needs none."""
        return self._torch.as_tensor(values).view(-1).view(self._torch.uint8)


def finish(work: Any) -> None:
    if work is not None:
        work.wait()


def empty_beside(like: Array, *shape: int) -> Array:
    return np.empty(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_empty(shape)


def _padded(values: Array, rows: int) -> Array:
    if len(values) == rows:
        return values
    padded = empty_beside(values, rows, *values.shape[1:])
    padded[: len(values)], padded[len(values) :] = values, 0
    return padded
