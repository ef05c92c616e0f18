"""Maps a checkpoint's files and holds them to the spec. Nothing is read until it is used."""

import json
import math
import mmap
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.kernels.interface import Stored
from lockstep.workers.sharding import Shard
from lockstep.workers.source import LFS_POINTER
from lockstep.workers.spec import ModelError, ModelSpec

_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}
_LARGEST_HEADER = 100 << 20
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.rotary_emb\.inv_freq$")
_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


def _wrong_type(path: Path, name: str, kind: object) -> ModelError:
    return ModelError(f"{path}: {name} is {kind}; Lockstep reads bfloat16, float16 and float32")


def _safetensors(path: Path) -> Iterator[tuple[str, Stored]]:
    """The safetensors library gives numpy no bf16 and no views, and names no damaged tensor."""
    with path.open("rb") as file:
        data_at = 8 + int.from_bytes(file.read(8), "little")
        if data_at > min(path.stat().st_size, _LARGEST_HEADER):
            raise ModelError(f"{path} is not a safetensors file, or is cut off in its header")
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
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
        if _UNUSED.match(name):
            continue
        if kind not in _TYPES:
            raise _wrong_type(path, name, kind)
        if end - begin != math.prod(shape) * _TYPES[kind].itemsize:
            raise ModelError(f"{path}: {name} has {end - begin} bytes for {kind} {list(shape)}")
        yield name, np.ndarray(shape, _TYPES[kind], memory, data_at + begin)


def _pickled(path: Path) -> Iterator[tuple[str, Stored]]:
    import torch

    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)).items()
    except Exception as error:  # A damaged pickle can raise anything.
        raise ModelError(
            f"{path} is damaged, or holds more than tensors and would run code "
            f"({type(error).__name__})"
        ) from error
    for name, tensor in tensors:
        if _UNUSED.match(str(name)):
            continue
        kind = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        if kind not in (torch.bfloat16, torch.float16, torch.float32):
            raise _wrong_type(path, name, kind)
        plain = tensor.detach().contiguous()
        yield str(name), (plain.view(torch.uint16) if kind == torch.bfloat16 else plain).numpy()


def _tensors(path: Path) -> Iterator[tuple[str, Stored]]:
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
        yield from _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


class Checkpoint:
    """Exactly the tensors that the spec needs, or a `ModelError` that names file and tensor."""

    def __init__(self, files: Sequence[Path], spec: ModelSpec) -> None:
        self.files = list(files)
        self.tensors: dict[str, Stored] = {}
        wanted = Shard(spec).parts()
        for path in files:
            for stored_name, tensor in _tensors(path):
                name = _TEXT_MODEL.sub("", stored_name)
                if name == "lm_head.weight" and spec.tied_embeddings:
                    continue
                if name not in wanted:
                    raise ModelError(
                        f"{path} has {stored_name}, which config.json does not call for"
                    )
                if name in self.tensors:
                    raise ModelError(f"{path} has {stored_name}, which the checkpoint already has")
                if tensor.shape != wanted[name].shape:
                    raise ModelError(
                        f"{path}: {stored_name} has shape {list(tensor.shape)}, "
                        f"and config.json calls for {list(wanted[name].shape)}"
                    )
                self.tensors[name] = tensor
        if missing := [name for name in wanted if name not in self.tensors]:
            where = files[0] if len(files) == 1 else f"{files[0]} and the files beside it"
            more = f", with {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ModelError(f"{missing[0]} is missing from {where}{more}")

    @property
    def rounded_types(self) -> list[str]:
        """The types, other than bf16, in which weights are stored."""
        return sorted({t.dtype.name for t in self.tensors.values() if t.dtype.kind == "f"})
