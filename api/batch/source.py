"""A job's input. It is read twice: to know it before anything starts, and to answer it."""

import hashlib
import logging
from collections.abc import Iterator

from lockstep.api.batch.records import FileError, Record, RecordError
from lockstep.api.batch.storage import Location, StorageError

logger = logging.getLogger("lockstep")

_BLOCK = 1 << 20
"""Characters of input that are read, and found unchanged, before any of them is used."""


class Source:
    def __init__(self, location: Location) -> None:
        if location.local and location.kind() == "other":
            raise FileError(
                f"{location} is a pipe or a device, and a job must read its input twice"
            )
        self._location = location
        self._digests: list[str] = []
        self.rows = 0
        broken = first_broken = 0  # rows that are not Unicode
        first: Record | None = None
        has_objects = False
        for block, digest in self._blocks():
            self._digests.append(digest)
            self.rows += len(block)
            first = first or block[0]
            has_objects = has_objects or any(record.text[:1] == "{" for record in block)
            for record in block:
                if record.undecodable:
                    broken, first_broken = broken + 1, first_broken or record.line
        if first is None:
            raise FileError(f"{location} has no rows")
        if not has_objects:
            raise FileError(
                f"{location} has no JSON objects: on line {first.line}, {_fault(first)}"
            )
        if broken:
            where = f"{broken} of its rows, first on line {first_broken}"
            if broken == self.rows:
                raise FileError(f"{location} is not valid Unicode in {where}; save it as UTF-8")
            logger.warning(
                "%s is not valid Unicode in %s; those will fail. If it is in another encoding, "
                "other rows may be misread: save it as UTF-8",
                location,
                where,
            )
        self.digest = self._digests[-1]

    def _blocks(self) -> Iterator[tuple[list[Record], str]]:
        """Rows, with a hash of all so far. How the file is encoded or packed does not reach it."""
        block: list[Record] = []
        size, running = 0, hashlib.sha256()
        for record in self._location.records():
            text = record.text.encode(errors="surrogatepass")
            running.update(b"%d %d %b" % (record.line, len(text), text))
            block.append(record)
            if (size := size + len(text) + 100) >= _BLOCK:
                yield block, running.hexdigest()
                block, size = [], 0
        if block:
            yield block, running.hexdigest()

    def __iter__(self) -> Iterator[Record]:
        blocks = self._blocks()
        for expected in self._digests:
            try:
                block, digest = next(blocks, ([], ""))
            except FileError:
                digest = ""
            if digest != expected:
                raise StorageError(f"{self._location} changed while the job ran; put it back")
            yield from block


def _fault(record: Record) -> str:
    try:
        record.value()
    except RecordError as error:
        return str(error)
    return 'a row must be like {"prompt": "..."}'
