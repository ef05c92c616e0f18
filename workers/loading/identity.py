"""What a rank's bits depend on, and the fingerprint that names it."""

import functools
import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from lockstep.kernels import bf16, host
from lockstep.kernels.interface import Linear, Stored
from lockstep.kernels.quantised import Quantised
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.model.blocks import UNROUNDED
from lockstep.workers.model.spec import ModelSpec

_CLOCK_TICK = 2.0
"""In seconds. A file that is younger may be written again without a change to its times."""

_PIECE = 1 << 18
"""Values that are rounded at a time: few enough to stay in a core's cache until they are hashed."""

_LEAST, _MOST = bf16.narrow(np.array([2.0**-50, np.inf], np.float32)) << 1
"""Rounding leaves a bf16 alone if its bits, shifted past the sign, lie between these."""


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value, order="sorted")).hexdigest()


@functools.cache
def grammar_engine() -> str:
    try:
        return f"llguidance {metadata.version('llguidance')}"
    except metadata.PackageNotFoundError:
        return "none"


class Identity(msgspec.Struct, frozen=True):
    arithmetic: int
    device_class: str
    config: str
    weights: str
    # Digests of what the rank computed at start. They catch a device that has the right class's
    # name and other bits, and are not part of the fingerprint.
    kernel_result: str = ""  # by itself, from fixed inputs
    model_result: str = ""  # with its group, from a fixed sequence; in arithmetic 2 only
    # A driver computes its masks on the host of a rank. Nor is this part of the fingerprint.
    grammar_engine: str = msgspec.field(default_factory=grammar_engine)

    def fingerprint(self, vocabulary: int) -> str:
        """`vocabulary` is how many ids the tokenizer has, since no other is ever drawn."""
        parts = self.arithmetic, self.device_class, self.config, self.weights
        return f"ls{self.arithmetic}-{self.device_class}-{_digest([*parts, vocabulary])[:24]}"


def _without_defaults(value: object) -> object:
    """So that a field added later leaves an old model's fingerprint as it was."""
    if isinstance(value, msgspec.Struct):
        return {
            field.name: _without_defaults(own)
            for field in msgspec.structs.fields(value)
            if (own := getattr(value, field.name)) != field.default
        }
    return list(map(_without_defaults, value)) if isinstance(value, tuple) else value


def config_digest(spec: ModelSpec) -> str:
    """The formats of a checkpoint's own matrices are in the digest of its weights."""
    return _digest(_without_defaults(msgspec.structs.replace(spec, schemes=None)))


def cache_folder() -> Path:
    if chosen := os.environ.get("LOCKSTEP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lockstep")


def _narrowed(values: Stored) -> NDArray[np.uint16]:
    """`bf16.narrow`, but quick for what is bf16 already, where hardly any value changes."""
    if values.dtype != np.uint16:
        return bf16.narrow(values)
    sizes = values + values
    if sizes.min() >= _LEAST and sizes.max() <= _MOST:
        return values
    changed = np.flatnonzero(((sizes < _LEAST) & (values != 0)) | (sizes > _MOST))
    result = values.copy()
    result[changed] = bf16.narrow(values[changed])
    return result


def _as_stored(tensor: Stored) -> object:
    return tensor.dtype.str, tensor.shape, hashlib.sha256(tensor.data).digest()


def _as_rounded(tensor: Stored) -> object:
    """What `_as_stored` gives for the tensor in bf16."""
    # A view with gaps is copied a few rows at a time.
    rows, running = tensor.reshape(-1) if tensor.flags.c_contiguous else tensor, hashlib.sha256()
    step = max(_PIECE * len(rows) // rows.size, 1)
    for at in range(0, len(rows), step):
        running.update(_narrowed(rows[at : at + step].ravel()).data)
    return "<u2", tensor.shape, running.digest()


def _as_unpacked(matrix: Quantised) -> object:
    """The same for every layout of the same codes, scales and zeros."""
    running = [hashlib.sha256() for _ in range(3)]
    for _, piece in matrix.pieces():
        for own, values in zip(running, (piece.codes, piece.scales, piece.zeros), strict=True):
            own.update(b"" if values is None else np.ascontiguousarray(values).data)
    order = None if piece.order is None else piece.order.tobytes()
    content = [own.digest() for own in running]
    return _without_defaults(matrix.format), matrix.shape, content, piece.factor, order


def hash_tensors(tensors: dict[str, Linear], arithmetic: int) -> str:
    def describe(name: str) -> object:
        if isinstance(tensor := tensors[name], Quantised):
            return _as_unpacked(tensor)
        if name.endswith(UNROUNDED):
            return _as_stored(bf16.as_float32(tensor))
        return _as_stored(tensor) if arithmetic == 1 else _as_rounded(tensor)

    with ThreadPoolExecutor(host.cores()) as pool:
        return _digest(dict(zip(tensors, pool.map(describe, tensors), strict=True)))


def digests_as_resaved(tensors: Mapping[str, Any]) -> Iterator[str]:
    """What arithmetic 1 would hash, had they been saved in bf16, float32 or float16.

    A type is left out if it would change a weight that the kernels see.
    """

    def resaved(tensor: Stored, kind: type) -> object:
        wide = bf16.as_float32(tensor)
        if kind is np.uint16:
            cut = (wide.view(np.uint32) >> 16).astype(np.uint16)
            return _as_stored(np.where(bf16.widen(cut) == wide, cut, bf16.narrow(wide)))
        with np.errstate(over="ignore"):
            own: Stored = wide.astype(kind)
        same = kind is np.float32 or np.array_equal(bf16.narrow(own), bf16.narrow(wide))
        return _as_stored(own) if same else None

    for kind in (np.uint16, np.float32, np.float16):
        described = {name: resaved(tensor, kind) for name, tensor in tensors.items()}
        if None not in described.values():
            yield _digest(described)


def weights_digest(checkpoint: Checkpoint, arithmetic: int) -> str:
    """A hash of the tensors, whatever files they lie in. A host computes it once.

    Arithmetic 1 hashes them as they are stored, and arithmetic 2 as they are rounded to bf16.
    Call it after loading them: it refuses files that were written to since they were opened.
    """

    def computed() -> str:
        digest = hash_tensors(checkpoint.tensors, arithmetic)
        checkpoint.check_unchanged()
        return digest

    stats = [file.stat for file in checkpoint.files]
    # The change time too, since a copy can keep the modification time of what it overwrote.
    files = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    paths = [os.fsencode(file.path.absolute()) for file in checkpoint.files]
    folder = "weights" if arithmetic == 1 else "rounded-weights"
    # The config says what a quantised file's bytes mean.
    meaning = [checkpoint.spec.schemes] * checkpoint.spec.is_stored_quantised
    entry = cache_folder() / folder / _digest([paths, files, sorted(checkpoint.tensors), *meaning])
    digest = ""
    if all(abs(checkpoint.opened - s.st_ctime) > _CLOCK_TICK for s in stats):
        with suppress(OSError):  # The cache only saves time.
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_suffix(".lock")):
                if entry.exists() and len(kept := entry.read_bytes()) == 32:
                    checkpoint.check_unchanged()
                    return kept.hex()
                entry.write_bytes(bytes.fromhex(digest := computed()))
    return digest or computed()
