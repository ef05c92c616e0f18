"""A file that holds an update's tensors for as long as ranks may need them.

It has no name, so it goes with its process, and no trainer can overwrite it. Ranks on its host
open it through /proc. The tensors come first, and then their table and the table's size.
"""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import msgspec
import numpy as np

from lockstep.kernels import bf16
from lockstep.kernels.grid import TOO_LARGE
from lockstep.scheduler.messages import Staged
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.files import FLOATS, Entry, held_as
from lockstep.workers.model.spec import ModelError, ModelSpec

UPDATE = Path("the update")
"""What messages call it."""

_ALIGNMENT = 64
_PIECE = 1 << 18  # values, which stay in a core's cache from their check until they are written
_Table: TypeAlias = list[tuple[str, str, tuple[int, ...], int]]

# For each type, the bits of the least size that is refused.
_REFUSED = {
    "BF16": int(bf16.narrow(np.array([TOO_LARGE], np.float32))[0]),
    "F16": 0x7C00,
    "F32": int(np.float32(TOO_LARGE).view(np.uint32)),
    "F8_E4M3": 0x7F,
}


def _pieces(entry: Entry) -> Iterator[memoryview]:
    words = entry.values.reshape(-1).view(f"u{entry.values.itemsize}")
    for at in range(0, len(words), _PIECE):
        piece = words[at : at + _PIECE]
        if entry.kind in _REFUSED and (piece << 1).max() >> 1 >= _REFUSED[entry.kind]:
            huge = ", or is 2^40 or more" * (entry.kind in FLOATS)
            raise entry.error(f"has a value that is not finite{huge}")
        yield piece.data


def _stamp(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


def _mapped(descriptor: int, spec: ModelSpec) -> Checkpoint:
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    size = int.from_bytes(memory[-8:], "little")
    entries = [
        Entry(UPDATE, name, kind, np.ndarray(shape, held_as(kind), memory, offset))
        for name, kind, shape, offset in msgspec.msgpack.decode(memory[-8 - size : -8], type=_Table)
    ]
    return Checkpoint([UPDATE], spec, entries)


def open_here(staged: Staged, spec: ModelSpec) -> Checkpoint | None:
    """`None` if the file is on another host, or out of this process's reach."""
    with suppress(OSError):
        if _stamp((path := Path(staged.path)).stat()) == staged.stamp:
            with path.open("rb") as file:
                return _mapped(file.fileno(), spec)
    return None


class StagingFile:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._table: _Table = []
        with self._writing():
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelError(
                f"the update cannot be kept in {self._folder}: {error.strerror}; set "
                "weight_staging_dir to a folder with room for two copies of the weights"
            ) from None

    def add(self, entry: Entry) -> None:
        """Refuses values that would fail every request."""
        with self._writing():
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            self._table.append((entry.name, entry.kind, entry.values.shape, self._file.tell()))
            self._file.writelines(_pieces(entry))

    def seal(self) -> None:
        table = msgspec.msgpack.encode(self._table)
        with self._writing():
            self._file.write(table + len(table).to_bytes(8, "little"))
            self._file.flush()

    def read(self, spec: ModelSpec) -> Checkpoint:
        return _mapped(self._file.fileno(), spec)

    def staged(self, digest: str) -> Staged:
        descriptor = self._file.fileno()
        return Staged(digest, f"/proc/{os.getpid()}/fd/{descriptor}", _stamp(os.fstat(descriptor)))

    def close(self) -> None:
        with suppress(OSError):  # What could not be written is of no more use.
            self._file.close()
