"""Holds a checkpoint's tensors to the spec. Nothing is read until it is used."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from lockstep.kernels import bf16
from lockstep.kernels.grid import TOO_LARGE
from lockstep.kernels.interface import Linear
from lockstep.kernels.quantised import Quantised
from lockstep.workers.loading.files import FLOATS, Entry, open_file, wrong_type
from lockstep.workers.loading.layouts import Layouts, as_stored
from lockstep.workers.loading.quantised import Modules, quantised_views, settled, sort_out
from lockstep.workers.model.blocks import UNROUNDED
from lockstep.workers.model.blocks.attention import SINKS
from lockstep.workers.model.blocks.block import Part
from lockstep.workers.model.blocks.experts import CORRECTION
from lockstep.workers.model.sharding import LAYER_SCALAR, Shard
from lockstep.workers.model.spec import ModelError, ModelSpec

logger = logging.getLogger("lockstep")

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_COMPARED_ROWS = 1024


def _same_in_bf16(one: Linear, other: Linear) -> bool:
    """By their bits, so that a NaN equals itself whatever type it is stored in."""
    if isinstance(one, Quantised) or isinstance(other, Quantised):
        return False
    for at in range(0, len(one), _COMPARED_ROWS):
        a, b = one[at : at + _COMPARED_ROWS], other[at : at + _COMPARED_ROWS]
        stored_alike = a.dtype == b.dtype and a.tobytes() == b.tobytes()
        if not (stored_alike or np.array_equal(bf16.narrow(a), bf16.narrow(b))):
            return False
    return True


def tensors_allowed(spec: ModelSpec) -> dict[str, Part]:
    wanted = Shard(spec).parts()
    return {_HEAD: wanted[_EMBEDDING]} | wanted


def checked_views(entry: Entry, layouts: Layouts, wanted: Mapping[str, Part]) -> dict[str, Linear]:
    tensor = entry.values

    def check_shape(shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise entry.error(
                f"has shape {list(tensor.shape)}, and config.json calls for {list(shape)}"
            )

    if entry.kind not in FLOATS:
        raise wrong_type(entry.path, entry.name, entry.kind)
    if fused := layouts.fused_shape(entry.name):
        check_shape(fused)
    views = layouts.views(entry.name, tensor)
    for name in views:
        if (part := wanted.get(name)) is None:
            raise entry.uncalled_for()
        if not fused:
            check_shape(part.shape)
        # No kernel flags a row for these, so a NaN would go unnoticed.
        if (
            name.endswith((SINKS, *UNROUNDED))
            and not abs(bf16.as_float32(tensor)).max() < TOO_LARGE
        ):
            raise entry.error("has a value that is not finite, or is huge")
    return {**views}


class Checkpoint:
    """Exactly the tensors that the spec needs, or a `ModelError` that names file and tensor."""

    def __init__(
        self, files: Sequence[Path], spec: ModelSpec, entries: Iterable[Entry] | None = None
    ) -> None:
        """If `entries` are given, no file is opened, and `files` only says what to call them."""
        self.spec, self.opened = spec, time.time()
        opened = [open_file(path) for path in files if entries is None]
        self.files = [file for file, _ in opened]
        self.tensors: dict[str, Linear] = {}
        self._spare_head: Linear | None = None
        self.entries = list(chain(entries or (), *(own for _, own in opened)))
        wanted, allowed = Shard(spec).parts(), tensors_allowed(spec)
        self.stored_names = stored_names = self._take(self.entries, allowed)
        # Of two tied tensors, a checkpoint may keep either or both.
        if spec.tied_embeddings and _HEAD in self.tensors and _EMBEDDING not in self.tensors:
            self.tensors[_EMBEDDING] = self.tensors.pop(_HEAD)
            stored_names[_EMBEDDING] = stored_names[_HEAD]
        if missing := [name for name in wanted if name not in self.tensors]:
            missing = as_stored(missing, stored_names)
            where = files[0] if len(files) == 1 else f"{files[0]} and the files beside it"
            more = f", with {len(missing) - 1} more" if len(missing) > 1 else ""
            if entries is not None and missing[0].endswith((CORRECTION, LAYER_SCALAR)):
                more += "; it is a buffer, which state_dict() has and named_parameters() has not"
            raise ModelError(f"{missing[0]} is missing from {where}{more}")
        if spec.is_stored_quantised:
            self.spec = settled(spec, self.tensors, allowed)
        if spec.tied_embeddings:
            self._spare_head = self.tensors.pop(_HEAD, None)

    def _take(self, entries: list[Entry], allowed: Mapping[str, Part]) -> dict[str, str]:
        """Returns what each tensor is stored as."""
        layouts = Layouts(self.spec, (entry.name for entry in entries))
        entries = [entry for entry in entries if not layouts.is_unused(entry.name)]
        modules: Modules = {}
        if self.spec.is_stored_quantised:
            entries, modules = sort_out(entries, layouts, allowed)
        plain = ((entry, checked_views(entry, layouts, allowed)) for entry in entries)
        stored_names: dict[str, str] = {}
        for entry, views in chain(plain, quantised_views(modules, self.spec, layouts, allowed)):
            if any(name in self.tensors for name in views):
                raise entry.repeated()
            self.tensors |= views
            stored_names |= dict.fromkeys(views, entry.name)
        return stored_names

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
        kinds = {
            tensor.dtype
            for name, tensor in self.tensors.items()
            if not (name.endswith(UNROUNDED) or isinstance(tensor, Quantised))
        }
        return sorted(kind.name for kind in kinds if kind.kind == "f")
