"""Reads JSON records from a file as people save it, without holding the file in memory.

It may be JSON Lines, one array, or indented objects one after another; in UTF-8, UTF-16 or UTF-32;
with any line endings; plain or gzipped. A record that is broken costs only itself.
"""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TextIO

LONGEST_RECORD = 64 << 20
"""In characters."""

_PIECE = 1 << 18
_BLANK = " \t\n\r\f\0\x1a\ufeff"  # Joined files leave a BOM within, and `copy` a Ctrl-Z.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"PAR1": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer",
}
_CUT_SHORT = "is never closed; the file may be cut short"
_SURROGATE = re.compile("[\ud800-\udfff]")
_GAP = re.compile(f"[,{_BLANK}]+")
# A string (never past its line's end, so a missing quote does not swallow the file) or a mark.
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+(?:"|\\?(?=\n)|\\?\Z)|[\[\]{},]')


class FileError(ValueError):
    """The file as a whole cannot be read."""


class RecordError(ValueError):
    """One record cannot be read. `code` is for programs."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RecordError("invalid_json", f"the key {key!r:.60} is given twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


class Record(NamedTuple):
    line: int  # on which it starts, from 1
    text: str  # empty if it is past LONGEST_RECORD

    @property
    def undecodable(self) -> bool:
        return not self.text.isascii() and bool(_SURROGATE.search(self.text))

    def value(self) -> Any:
        """Raises `RecordError`. Its words are not Python's, which change between versions."""
        if not self.text:
            raise RecordError("row_too_large", f"it has more than {LONGEST_RECORD} characters")
        if self.undecodable:
            raise RecordError(
                "invalid_encoding", "it has bytes that are not Unicode text; save the file as UTF-8"
            )
        try:
            return _DECODER.decode(self.text)
        except json.JSONDecodeError as error:
            cause = _syntax_fault(self.text, error)
        except RecursionError:
            cause = "it is nested too deeply"
        except RecordError:
            raise
        except ValueError:
            cause = "a number has too many digits"
        raise RecordError("invalid_json", f"it is not valid JSON: {cause}")


def _syntax_fault(text: str, error: json.JSONDecodeError) -> str:
    at = error.pos
    if at >= len(text) or error.msg.startswith("Unterminated"):
        return "it ends before its last string or bracket is closed"
    if text[at] in "]}" and (before := text[:at].rstrip()).endswith(","):
        at = len(before) - 1  # where Python 3.13 and later point
    if error.msg.startswith("Invalid \\"):
        return "a backslash starts no valid escape; write it twice"
    return f"unexpected {text[at]!r} at character {at + 1}"


def _lines(text: TextIO) -> Iterator[Record]:
    read = partial(text.readline, LONGEST_RECORD + 1)
    for number, line in enumerate(iter(read, ""), 1):
        if len(line) > LONGEST_RECORD and not line.endswith("\n"):
            while (rest := read()) and not rest.endswith("\n"):
                pass
            yield Record(number, "")
        elif line := line.strip(_BLANK):
            yield Record(number, line)


def _end_of_broken(text: str, start: int) -> int | None:
    """Where a record that is not JSON ends, by its brackets. `None` if `text` does not tell."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if (mark := token[0][0]) == '"':
            continue
        if text[start] not in "[{":  # It is stray text, which the next bracket or comma ends.
            return token.start()
        if (depth := depth + (mark in "[{") - (mark in "]}")) == 0:
            return token.end()
    return None


def _end_of_record(text: str, start: int) -> int | None:
    if text[start] in "[{":
        with suppress(ValueError, RecursionError):
            return _DECODER.raw_decode(text, start)[1]
    return _end_of_broken(text, start)


def _values(file: TextIO) -> Iterator[Record]:
    """Outermost objects, and the elements of outermost arrays."""
    text, at, line = "", 0, 1  # `line` is that of `text[at]`
    array_line = 0  # where the open outermost array starts
    while True:
        mark = text[at : at + 1]
        end: int | None = at + 1
        if mark == "[" and not array_line:
            array_line = line
        elif mark == "]" and array_line:
            array_line = 0
        elif mark in ("]", "}"):
            raise FileError(f"line {line} has a {mark!r} that closes nothing")
        elif gap := _GAP.match(text, at):
            end = gap.end()
        elif end := _end_of_record(text, at) if mark else None:
            yield Record(line, text[at:end].rstrip(_BLANK))
        if end:
            at, line = end, line + text.count("\n", at, end)
            continue
        if (held := len(text) - at) > LONGEST_RECORD:
            raise FileError(f"what starts on line {line} has more than {LONGEST_RECORD} characters")
        if not (more := file.read(max(_PIECE, min(held, LONGEST_RECORD - held)))):
            break
        text, at = text[at:] + more, 0
    if mark in ("[", "{"):
        raise FileError(f"what starts on line {line} {_CUT_SHORT}")
    if array_line:
        raise FileError(f"the array on line {array_line} {_CUT_SHORT}")
    if mark:
        yield Record(line, text[at:].rstrip(_BLANK))


def _is_json_lines(head: str) -> bool:
    head = head.lstrip(_BLANK)
    first, _, rest = head.partition("\n")
    if not re.match(r'\[\s*[{"\]]|\{\s*\n\s*"|\{\s*".*[,\[{]\s*\n\s+"', head):
        return True
    try:  # A first row may be an array by mistake.
        Record(1, first).value()
    except RecordError:
        return False
    return bool(rest.strip(_BLANK))


def _start_of(file: Any, size: int) -> Any:
    start = file.read(size)
    file.seek(0)
    return start


def read_records(file: Any) -> Iterator[Record]:
    """From a binary file that can seek. Raises `FileError` where no later record can be trusted."""
    try:
        if _start_of(file, 2) == b"\x1f\x8b":
            file = gzip.GzipFile(fileobj=file)
        head = _start_of(file, 32)
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise FileError(f"it is {kind}; give JSON Lines, plain or gzipped")
        encoding = json.detect_encoding(head)
        # A byte that is wrong becomes a surrogate, so that only its own record fails.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with io.TextIOWrapper(file, encoding, errors) as text:
            yield from (_lines if _is_json_lines(_start_of(text, _PIECE)) else _values)(text)
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise FileError(f"it starts as {encoding.upper()} and does not go on so: {cause}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FileError(f"its gzip data is damaged or cut short: {error}") from None
