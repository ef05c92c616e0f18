"""Maps a file of weights, and lists its tensors. Nothing is read until it is used."""

import json
import math
import mmap
import os
import re
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lockstep.kernels.interface import Stored
from lockstep.workers.loading.source import LFS_POINTER
from lockstep.workers.model.spec import ModelError

FLOATS = ("BF16", "F16", "F32")
# By safetensors' names: how numpy holds it, and what torch calls it.
_TYPES: dict[str, tuple[np.dtype[Any], str]] = {
    "BF16": (np.dtype("<u2"), "bfloat16"),
    "F16": (np.dtype("<f2"), "float16"),
    "F32": (np.dtype("<f4"), "float32"),
    "F8_E4M3": (np.dtype("u1"), "float8_e4m3fn"),
    "F8_E8M0": (np.dtype("u1"), "float8_e8m0fnu"),
    "U8": (np.dtype("u1"), "uint8"),
    "I8": (np.dtype("i1"), "int8"),
    "I32": (np.dtype("<i4"), "int32"),
    "I64": (np.dtype("<i8"), "int64"),
}
_FROM_TORCH = {f"torch.{name}": kind for kind, (_, name) in _TYPES.items()}
_LARGEST_HEADER = 100 << 20
_OTHER_MODELS = (
    "vision_tower|multi_modal_projector|visual|vision_embedder|embed_vision"
    "|audio_tower|embed_audio|mtp"
)
UNUSED = re.compile(rf"(model\.)?({_OTHER_MODELS})\.|.*\.rotary_emb\.inv_freq$")


class Entry(NamedTuple):
    """A tensor as it is stored."""

    path: Path
    name: str
    kind: str  # of its elements, as safetensors names it
    values: Stored

    def error(self, what: str) -> ModelError:
        return ModelError(f"{self.path}: {self.name} {what}")

    def uncalled_for(self) -> ModelError:
        return ModelError(f"{self.path} has {self.name}, which config.json does not call for")

    def repeated(self) -> ModelError:
        return ModelError(f"{self.path} has {self.name}, which the checkpoint already has")


def wrong_type(path: Path, name: str, kind: object) -> ModelError:
    return ModelError(
        f"{path}: {name} is {kind}; Lockstep reads bfloat16, float16 and float32, and the "
        "quantised types that config.json's quantization_config calls for"
    )


class WeightFile:
    """A file that is held open, so that all that is said of it is true of the bytes that are read.

    Its path may be given to another file at any time.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.stat = os.fstat(self.descriptor)

    def check_unchanged(self) -> None:
        then, now = self.stat, os.fstat(self.descriptor)
        written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        # A copy can put the modification time back, but not the change time. That also moves when
        # the file is renamed or replaced, which leaves its bytes alone.
        if not written and now.st_ctime_ns != then.st_ctime_ns:
            with suppress(OSError):
                written = os.path.samestat(now, self.path.stat())
        if written:
            raise ModelError(f"{self.path} was changed while it was being loaded; start again")


def safetensors_entries(file: WeightFile) -> Iterator[Entry]:
    """The safetensors library gives numpy no bf16 and no views, and names no damaged tensor."""
    path, data_at = file.path, 8 + int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    if data_at > min(file.stat.st_size, _LARGEST_HEADER):
        raise ModelError(f"{path} is not a safetensors file, or is cut off in its header")
    memory = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
    try:
        entries: list[Any] = sorted(
            (*entry["data_offsets"], name, str(entry["dtype"]), tuple(entry["shape"]))
            for name, entry in json.loads(memory[8:data_at]).items()
            if name != "__metadata__"
        )
        if any(type(n) is not int or n < 0 for b, e, _, _, s in entries for n in (b, e, *s)):
            raise ValueError("an offset or size is not a natural number")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{path} has a damaged safetensors header ({error})") from None
    used = 0
    for begin, end, name, kind, shape in entries:
        if data_at + end > len(memory):
            raise ModelError(
                f"{path} is truncated: {name} ends at byte {data_at + end}, "
                f"and the file has {len(memory)}"
            )
        if begin < used:
            raise ModelError(f"{path}: {name} overlaps another tensor")
        used = end
        if UNUSED.match(name):
            continue
        if kind not in _TYPES:
            raise wrong_type(path, name, kind)
        held, _ = _TYPES[kind]
        if end - begin != math.prod(shape) * held.itemsize:
            raise ModelError(f"{path}: {name} has {end - begin} bytes for {kind} {list(shape)}")
        yield Entry(path, name, kind, np.ndarray(shape, held, memory, data_at + begin))


def held_as(kind: str) -> np.dtype[Any]:
    return _TYPES[kind][0]


def _pickled(file: WeightFile) -> Iterator[Entry]:
    import torch

    path, held = file.path, f"/proc/self/fd/{file.descriptor}"  # torch maps only what has a path
    try:
        tensors = torch.load(held, "cpu", weights_only=True, mmap=zipfile.is_zipfile(held)).items()
    except Exception as error:  # A damaged pickle can raise anything.
        raise ModelError(
            f"{path} is damaged, or holds more than tensors and would run code "
            f"({type(error).__name__})"
        ) from error
    for name, tensor in tensors:
        if UNUSED.match(str(name)):
            continue
        kind = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        if (own := _FROM_TORCH.get(str(kind))) is None:
            raise wrong_type(path, name, kind)
        plain = tensor.detach().contiguous().view(getattr(torch, _TYPES[own][0].name))
        yield Entry(path, str(name), own, plain.numpy())


def open_file(path: Path) -> tuple[WeightFile, list[Entry]]:
    try:
        file = WeightFile(path)
        if os.pread(file.descriptor, len(LFS_POINTER), 0) == LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
        read = safetensors_entries if path.suffix == ".safetensors" else _pickled
        return file, list(read(file))
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
