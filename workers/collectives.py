"""How the ranks of a group sum and gather. Sums are int64, so no order can change them.

Rank 0 opens a rendezvous, its address reaches the others by any means, and all of them join.
"""

import mmap
import os
import socket
from datetime import timedelta
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from lockstep.kernels.interface import Array


class Group(Protocol):
    rank: int
    size: int

    def all_reduce(self, values: Array) -> None:
        """Replace int64 `values` with their sum over the ranks."""

    def all_gather(self, values: Array) -> Array:
        """Every rank's `values`, along a new first axis."""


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

    def all_reduce(self, values: Array) -> None:
        self._exchange.all_reduce(values)

    def all_gather(self, values: Array) -> Array:
        gathered = np.empty((self.size, *values.shape), values.dtype)
        self._exchange.all_gather(values, gathered)
        return gathered

    def abandon(self) -> None:
        """Make every rank's wait, now or later, raise `ConnectionError`."""
        self._exchange.abandon()


class StoreAddress(Struct, frozen=True):
    host: str
    port: int
    descriptor: int  # of the listening socket, in rank 0's process


class TorchGroup:
    """Ranks on any hosts, through torch.distributed. It keeps no state outside itself."""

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
        self._torch = torch
        store = dist.TCPStore(
            address.host,
            address.port,
            size,
            is_master=rank == 0,
            timeout=timedelta(minutes=5),
            wait_for_workers=False,
            master_listen_fd=address.descriptor if rank == 0 else None,
        )
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=own_host)]
        self._group = gloo(store, rank, size, options)

    def all_reduce(self, values: Array) -> None:
        self._group.allreduce([self._torch.as_tensor(values)]).wait()

    def all_gather(self, values: Array) -> Array:
        gathered = np.empty((self.size, *values.shape), values.dtype)
        parts = list(self._torch.as_tensor(gathered))
        self._group.allgather([parts], [self._torch.as_tensor(values)]).wait()
        return gathered
