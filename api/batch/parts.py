"""Finished rows, kept in the order in which they finish and given back in the input's.

They are saved in parts that are written once and never appended to, which any storage can do, and
which keeps the rows behind a slow one out of memory. docs/batch.md describes the format.
"""

import hashlib
import heapq
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lockstep.api.batch.storage import Location, StorageError

logger = logging.getLogger("lockstep")

_PART_BYTES = 4 << 20
_MERGE_BYTES = 16 << 20
"""Putting rows in order holds about this much. Past it, a part is read again when it is due."""


class Result(NamedTuple):
    row: int  # its place among the input's rows, from 1
    failed: bool
    content: bytes  # its line of the output


class Parts:
    def __init__(self, folder: Location, job: str, rows: int, check: Callable[[], None]) -> None:
        """Finds what `job` has saved. `check` is called before each write, and may forbid it."""
        self._folder, self._job, self._rows, self._check = folder, job, rows, check
        self._have = bytearray(rows // 8 + 1)
        self.done = self.failed = 0
        self._saved: list[tuple[int, str]] = []  # each part's first row, and its name
        self._unsaved: list[Result] = []
        self._unsaved_bytes = 0
        for name in folder.children():
            if name.startswith("draft-"):  # It may be most of an output, on a disk that is full.
                folder.plus(f"/{name}").remove()
            elif not name.startswith("part-"):
                continue
            elif results := self._load(name):
                self._saved.append((results[0].row, name))
                for result in results:
                    self._count(result)
            else:
                logger.warning("%s/%s is not whole; its rows will be done again", folder, name)
                folder.plus(f"/{name}").remove()
        self._started = self._last_save = time.monotonic()

    def __contains__(self, row: int) -> bool:
        return bool(self._have[row // 8] >> row % 8 & 1)

    def _count(self, result: Result) -> None:
        if result.row not in self:
            self._have[result.row // 8] |= 1 << result.row % 8
            self.done, self.failed = self.done + 1, self.failed + result.failed

    def _digest(self, content: bytes) -> str:
        return hashlib.sha256(self._job.encode() + content).hexdigest()[:32]

    def _load(self, name: str) -> list[Result]:
        """Nothing if it is torn, damaged or another job's."""
        content = self._folder.plus(f"/{name}").read() or b""
        if not name.endswith(self._digest(content)):
            return []
        fields = (line.split(b" ", 2) for line in content.splitlines(keepends=True))
        return [Result(int(row), status == b"failed", line) for row, status, line in fields]

    def add(self, result: Result) -> None:
        self._unsaved.append(result)
        self._unsaved_bytes += len(result.content)
        self._count(result)
        if self._unsaved_bytes >= _PART_BYTES:
            self.save()

    def save_if_due(self) -> None:
        """A kill loses a twentieth of the run at most, and a long job makes few parts."""
        now = time.monotonic()
        if now - self._last_save >= min(max((now - self._started) / 20, 0.25), 30):
            self.save()

    def save(self) -> None:
        self._check()
        if not self._unsaved:
            return
        self._unsaved.sort()
        content = b"".join(
            b"%d %b %b" % (row, b"failed" if failed else b"ok", line)
            for row, failed, line in self._unsaved
        )
        first = self._unsaved[0].row
        name = f"part-{first:09}-{self._digest(content)}"
        self._folder.plus(f"/{name}").write(content)
        self._saved.append((first, name))
        self._unsaved, self._unsaved_bytes, self._last_save = [], 0, time.monotonic()

    def in_order(self) -> Iterator[bytes]:
        """Every row's line, once all are saved."""
        due = sorted(self._saved)  # a heap, by the first row of each that is not in `ready`
        ready: dict[int, bytes] = {}
        held = 0
        for row in range(1, self._rows + 1):
            while due and due[0][0] <= row:
                _, name = heapq.heappop(due)
                for result in self._load(name):
                    if result.row < row or result.row in ready:
                        continue
                    # A slow row's part is due long before the rest of what it holds.
                    if held > _MERGE_BYTES and result.row > row and result.row - 1 not in ready:
                        heapq.heappush(due, (result.row, name))
                        break
                    ready[result.row] = result.content
                    held += len(result.content)
            if row not in ready:
                raise StorageError(f"row {row} has gone from {self._folder}")
            held -= len(ready[row])
            yield ready.pop(row)


def remove_parts(folder: Location) -> None:
    """And what a write that was cut short has left."""
    for name in folder.children():
        if name.startswith(("part-", "draft-")):
            folder.plus(f"/{name}").remove()
