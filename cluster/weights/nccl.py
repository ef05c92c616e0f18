"""A NCCL group of a trainer and engines, outside torch.distributed, as vLLM's trainers make one."""

import ctypes
import io
import os
import pickle
import pickletools
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch

from lockstep.kernels.gpu.device import Gpu

ID_BYTES = 128
PACKED_BYTES = 1 << 30
_ID_KEY = "broadcast_from/0/0"
_UINT8, _FLOAT32, _SUM = 1, 7, 0
_T = TypeVar("_T")


class _Id(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * ID_BYTES)]


def _call(name: str, *arguments: object) -> None:
    """torch has loaded the library already."""
    library = ctypes.CDLL(os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2")
    if status := getattr(library, name)(*arguments):
        library.ncclGetErrorString.restype = ctypes.c_char_p
        raise RuntimeError(f"{name} failed: {library.ncclGetErrorString(status).decode()}")


class Communicator:
    """Its work goes on the device's default stream."""

    def __init__(self, unique_id: bytes, rank: int, size: int, gpu: int) -> None:
        self.gpu, self._handle = Gpu(gpu), ctypes.c_void_p()
        own = _Id.from_buffer_copy(unique_id)
        _call("ncclCommInitRank", ctypes.byref(self._handle), size, own, rank)
        # Every member of such a group starts with this.
        zero = torch.zeros(1, device=self.gpu.where)
        self._collective("ncclAllReduce", zero, 1, _FLOAT32, _SUM)

    def _collective(self, name: str, tensor: torch.Tensor, count: int, *options: int) -> None:
        place = ctypes.c_void_p(tensor.data_ptr())
        with self.gpu.current():
            self.gpu.synchronize()
            _call(name, place, place, ctypes.c_size_t(count), *options, self._handle, None)
            self.gpu.synchronize()

    def broadcast(self, tensor: torch.Tensor, src: int, stream: object = None) -> None:
        self._collective("ncclBroadcast", tensor, tensor.nbytes, _UINT8, src)

    def destroy(self) -> None:
        if self._handle:
            _call("ncclCommAbort", self._handle)
            self._handle = ctypes.c_void_p()


def _store(host: str, port: int, size: int, is_master: bool, seconds: float) -> Any:
    distributed: Any = torch.distributed
    timeout = timedelta(seconds=seconds)
    return distributed.TCPStore(host, port, size, is_master, timeout, use_libuv=False)


def id_from_store(host: str, port: int, size: int, seconds: float) -> bytes:
    """vLLM pickles it. The pickle is only parsed here, and nothing in it runs."""
    stored = _store(host, port, size, False, seconds).get(_ID_KEY)
    for _, value, _ in pickletools.genops(io.BytesIO(stored)):
        if isinstance(value, bytes) and len(value) == ID_BYTES:
            return value
    raise ValueError(f"the store at {host}:{port} holds no NCCL id")


def in_packs(items: Iterable[_T], size_of: Callable[[_T], int], most: float) -> Iterator[list[_T]]:
    """A pack is sent in one broadcast. It ends with the item that takes it past `most` bytes."""
    pack: list[_T] = []
    size = 0
    for item in items:
        pack.append(item)
        if (size := size + size_of(item)) > most:
            yield pack
            pack, size = [], 0
    if pack:
        yield pack


def trainer_init(init_info: Any, rank: int = 0) -> Communicator:
    """The trainer's end, on its current GPU. It returns once the engines have joined."""
    info = init_info if isinstance(init_info, Mapping) else vars(init_info)
    unique_id = _Id()
    _call("ncclGetUniqueId", ctypes.byref(unique_id))
    store = _store(info["master_address"], info["master_port"], info["world_size"], True, 300)
    store.set(_ID_KEY, pickle.dumps(bytes(unique_id)))
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return Communicator(bytes(unique_id), rank, info["world_size"], gpu)


def packed_nccl_broadcast_producer(
    iterator: Iterable[tuple[str, torch.Tensor]],
    group: Communicator,
    src: int,
    post_iter_func: Callable[[tuple[str, torch.Tensor]], torch.Tensor],
    buffer_size_bytes: float = PACKED_BYTES,
    num_buffers: int = 2,
) -> None:
    flat = (post_iter_func(pair).contiguous().view(-1).view(torch.uint8) for pair in iterator)
    for pack in in_packs(flat, len, buffer_size_bytes):
        group.broadcast(torch.cat(pack), src)
