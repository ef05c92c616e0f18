"""Maps a checkpoint's files and holds them to the spec. Nothing is read until it is used."""

import json
import logging
import math
import mmap
import os
import re
import time
import weakref
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from lockstep.kernels import bf16
from lockstep.kernels.grid import TOO_LARGE
from lockstep.kernels.interface import Stored
from lockstep.workers.loading.layouts import Layouts, as_stored
from lockstep.workers.loading.source import LFS_POINTER
from lockstep.workers.model.blocks.attention import SINKS
from lockstep.workers.model.blocks.block import Part
from lockstep.workers.model.blocks.experts import CORRECTION
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import ModelError, ModelSpec

logger = logging.getLogger("lockstep")

_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}
_LARGEST_HEADER = 100 << 20
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_COMPARED_ROWS = 1024
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.rotary_emb\.inv_freq$")


def _wrong_type(path: Path, name: str, kind: object) -> ModelError:
    return ModelError(f"{path}: {name} is {kind}; Lockstep reads bfloat16, float16 and float32")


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


def _safetensors(file: WeightFile) -> Iterator[tuple[str, Stored]]:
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
        if _UNUSED.match(name):
            continue
        if kind not in _TYPES:
            raise _wrong_type(path, name, kind)
        if end - begin != math.prod(shape) * _TYPES[kind].itemsize:
            raise ModelError(f"{path}: {name} has {end - begin} bytes for {kind} {list(shape)}")
        yield name, np.ndarray(shape, _TYPES[kind], memory, data_at + begin)


def _pickled(file: WeightFile) -> Iterator[tuple[str, Stored]]:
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
        if _UNUSED.match(str(name)):
            continue
        kind = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        if kind not in (torch.bfloat16, torch.float16, torch.float32):
            raise _wrong_type(path, name, kind)
        plain = tensor.detach().contiguous()
        yield str(name), (plain.view(torch.uint16) if kind == torch.bfloat16 else plain).numpy()


def _open(path: Path) -> tuple[WeightFile, list[tuple[str, Stored]]]:
    try:
        file = WeightFile(path)
        if os.pread(file.descriptor, len(LFS_POINTER), 0) == LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
        return file, list(_safetensors(file) if path.suffix == ".safetensors" else _pickled(file))
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def _same_in_bf16(one: Stored, other: Stored) -> bool:
    """By their bits, so that a NaN equals itself whatever type it is stored in."""
    for at in range(0, len(one), _COMPARED_ROWS):
        a, b = one[at : at + _COMPARED_ROWS], other[at : at + _COMPARED_ROWS]
        stored_alike = a.dtype == b.dtype and a.tobytes() == b.tobytes()
        if not (stored_alike or np.array_equal(bf16.narrow(a), bf16.narrow(b))):
            return False
    return True


def _checked_views(
    path: Path, stored_name: str, tensor: Stored, layouts: Layouts, wanted: Mapping[str, Part]
) -> dict[str, Stored]:
    def check_shape(shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise ModelError(
                f"{path}: {stored_name} has shape {list(tensor.shape)}, "
                f"and config.json calls for {list(shape)}"
            )

    if fused := layouts.fused_shape(stored_name):
        check_shape(fused)
    views = layouts.views(stored_name, tensor)
    for name in views:
        if (part := wanted.get(_EMBEDDING if name == _HEAD else name)) is None:
            raise ModelError(f"{path} has {stored_name}, which config.json does not call for")
        if not fused:
            check_shape(part.shape)
        # No kernel flags a row for these, so a NaN would go unnoticed.
        if (
            name.endswith((SINKS, CORRECTION))
            and not abs(bf16.as_float32(tensor)).max() < TOO_LARGE
        ):
            raise ModelError(f"{path}: {stored_name} has a value that is not finite, or is huge")
    return views


class Checkpoint:
    """Exactly the tensors that the spec needs, or a `ModelError` that names file and tensor."""

    def __init__(self, files: Sequence[Path], spec: ModelSpec) -> None:
        self.spec, self.opened = spec, time.time()
        opened = [_open(path) for path in files]
        self.files = [file for file, _ in opened]
        self.tensors: dict[str, Stored] = {}
        self._spare_head: Stored | None = None
        wanted = Shard(spec).parts()
        stored_names: dict[str, str] = {}
        layouts = Layouts(spec, (name for _, tensors in opened for name, _ in tensors))
        for file, tensors in opened:
            for stored_name, tensor in tensors:
                if not layouts.is_unused(stored_name):
                    views = _checked_views(file.path, stored_name, tensor, layouts, wanted)
                    if any(name in self.tensors for name in views):
                        raise ModelError(
                            f"{file.path} has {stored_name}, which the checkpoint already has"
                        )
                    self.tensors |= views
                    stored_names |= dict.fromkeys(views, stored_name)
        # Of two tied tensors, a checkpoint may keep either or both.
        head = self.tensors.pop(_HEAD, None) if spec.tied_embeddings else None
        if head is not None and self.tensors.setdefault(_EMBEDDING, head) is not head:
            self._spare_head = head
        if missing := [name for name in wanted if name not in self.tensors]:
            missing = as_stored(missing, stored_names)
            where = files[0] if len(files) == 1 else f"{files[0]} and the files beside it"
            more = f", with {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ModelError(f"{missing[0]} is missing from {where}{more}")

    def untie_if_head_differs(self) -> None:
        """As in transformers, a stored head that is not the embeddings overrules the config."""
        head = self._spare_head
        if head is not None and not _same_in_bf16(head, self.tensors[_EMBEDDING]):
            logger.warning(
                "the config ties lm_head to the embeddings, but the stored lm_head differs from "
                "them, so it is used"
            )
            self.spec, self.tensors[_HEAD] = replace(self.spec, tied_embeddings=False), head

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    @property
    def rounded_types(self) -> list[str]:
        """The types, other than bf16, in which the weights that get rounded are stored."""
        kinds = {t.dtype for name, t in self.tensors.items() if not name.endswith(CORRECTION)}
        return sorted(kind.name for kind in kinds if kind.kind == "f")
