"""Receives a trainer's NCCL broadcasts, in a process of its own.

NCCL waits for ever for a peer that has died, and only a process can be ended in that wait. It is
run as `python -m lockstep.cluster.weights.receiver SOCKET`.
"""

import math
import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct

from lockstep.cluster.weights import nccl
from lockstep.workers.model.spec import ModelError

_PIECE = 16 << 20
_Size = Annotated[int, Meta(ge=0, lt=1 << 31)]


class InitInfo(Struct, kw_only=True):
    """vLLM's fields."""

    rank_offset: _Size
    world_size: _Size
    master_address: str | None = None
    master_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: bytes | None = None
    packed: bool = False
    packed_buffer_size_bytes: int = nccl.PACKED_BYTES

    def __post_init__(self) -> None:
        by_store = self.master_address is not None and self.master_port is not None
        if by_store == bool(self.nccl_unique_id_b64):
            raise ValueError("give master_address and master_port, or else nccl_unique_id_b64")
        if not by_store and len(self.nccl_unique_id_b64 or b"") != nccl.ID_BYTES:
            raise ValueError(f"nccl_unique_id_b64 must hold {nccl.ID_BYTES} bytes")
        if not 0 < self.rank_offset < self.world_size:
            raise ValueError("rank_offset must be at least 1, and under world_size")


class UpdateInfo(Struct):
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[_Size]]
    # Earlier versions of vLLM say here how the tensors are packed.
    packed: bool | None = None
    packed_buffer_size_bytes: int | None = None

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")
        for name in self.dtype_names:
            if not isinstance(vars(torch).get(name), torch.dtype):
                raise ValueError(f"{name!r:.50} is not the name of a type of torch")


def _read(name: str, value: object, kind: type) -> Any:
    try:
        return msgspec.convert(value, kind, from_attributes=True)
    except msgspec.ValidationError as error:
        raise ValueError(f"in {name}, {error}") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


class Receiver:
    """The engine's one member of the group. After a failure it has left."""

    def __init__(self, init_info: object, seconds: float) -> None:
        self._info: InitInfo = _read("init_info", init_info, InitInfo)
        self._seconds = seconds
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        self._channel = Connection(ours.detach())
        self.close = weakref.finalize(self, _end, process)
        self._send((self._info, seconds))
        self._receive("join the trainer's group")

    def _send(self, order: object) -> None:
        if not self.close.alive:
            raise ModelError("the trainer's group was lost; call init_weight_transfer_engine again")
        self._channel.send_bytes(msgspec.msgpack.encode(order))

    def _receive(self, task: str) -> bytes:
        """The process says what went wrong, or nothing, before each piece."""
        cause = f"nothing came within weight_transfer_timeout ({self._seconds:g} s)"
        try:
            if self._channel.poll(self._seconds):
                if not (error := self._channel.recv_bytes()):
                    return self._channel.recv_bytes()
                cause = error.decode()
        except (EOFError, OSError):
            cause = "the receiving process died"
        self.close()
        raise ModelError(f"could not {task}: {cause}")

    def tensors(self, update_info: object, most_bytes: int) -> Iterator[tuple[str, torch.Tensor]]:
        """The trainer waits until all have been taken."""
        info: UpdateInfo = _read("update_info", update_info, UpdateInfo)
        kinds = [getattr(torch, name) for name in info.dtype_names]
        sizes = [math.prod(shape) * k.itemsize for shape, k in zip(info.shapes, kinds, strict=True)]
        if sum(sizes) > most_bytes:
            raise ModelError(
                f"the update has {sum(sizes)} bytes, far more than this model's weights"
            )
        packed = self._info.packed if info.packed is None else info.packed
        most = info.packed_buffer_size_bytes or self._info.packed_buffer_size_bytes
        self._send(list(nccl.in_packs(sizes, int, most if packed else -1)))
        for name, kind, shape, size in zip(info.names, kinds, info.shapes, sizes, strict=True):
            values = torch.empty(shape, dtype=kind)
            room = values.view(-1).view(torch.uint8).numpy().data
            for at in range(0, size, _PIECE):
                room[at : at + _PIECE] = self._receive(f"receive {name!r:.200}")
            yield name, values


def _exit_with_owner(channel: Connection) -> None:
    watch = select.poll()
    watch.register(channel, select.POLLHUP)
    watch.poll()
    os._exit(0)


def _pieces(channel: Connection) -> Iterator[Any]:
    info, seconds = msgspec.msgpack.decode(channel.recv_bytes(), type=tuple[InitInfo, float])
    if not torch.cuda.device_count():
        raise ValueError("NCCL needs a GPU on the engine's host; send the weights in another way")
    unique_id = info.nccl_unique_id_b64 or nccl.id_from_store(
        info.master_address or "", info.master_port or 0, info.world_size, seconds
    )
    group = nccl.Communicator(unique_id, info.rank_offset, info.world_size, 0)
    yield b""
    while True:
        for sizes in msgspec.msgpack.decode(channel.recv_bytes(), type=list[list[int]]):
            pack = torch.empty(sum(sizes), dtype=torch.uint8, device=group.gpu.where)
            group.broadcast(pack, 0)
            for tensor in pack.split(sizes):
                yield from (piece.cpu().numpy() for piece in tensor.split(_PIECE) if len(piece))
            pack = tensor = torch.empty(0)
            group.gpu.release_unused()


def main() -> None:
    channel = Connection(int(sys.argv[1]))
    threading.Thread(target=_exit_with_owner, args=[channel], daemon=True).start()
    try:
        for piece in _pieces(channel):
            channel.send_bytes(b"")
            channel.send_bytes(piece)
    except EOFError:
        pass
    except Exception as error:
        channel.send_bytes((str(error) or type(error).__name__).splitlines()[0].encode())


if __name__ == "__main__":
    main()
