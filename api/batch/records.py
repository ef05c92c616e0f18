"""Reads JSON records from a file as people save it, without holding the file in memory.

It may be JSON Lines, one array, or indented objects one after another; in UTF-8, UTF-16 or UTF-32;
with any line endings; plain or gzipped. A record that is broken costs only itself.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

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
_SURROGATE = re.compile("[\ud800-\udfff]")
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


_decode = json.JSONDecoder(object_pairs_hook=_unique_keys).decode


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
            return _decode(self.text)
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


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back. Pipes and HTTP bodies cannot seek."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self.head = self._unread = stream.read(32)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._stream.read(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def _pieces(stream: io.BufferedIOBase) -> Iterator[str]:
    """The text, with `\\n` for every line ending and a surrogate for every byte that is wrong."""
    raw = _Rewound(stream)
    if raw.head.startswith(b"\x1f\x8b"):
        raw = _Rewound(gzip.GzipFile(fileobj=io.BufferedReader(raw, _PIECE)))
    for magic, kind in _OTHER_FORMATS.items():
        if raw.head.startswith(magic):
            raise FileError(f"it is {kind}; give JSON Lines, plain or gzipped")
    # JSON starts in ASCII, so without a BOM the zeros of the first character leave no doubt.
    encoding = json.detect_encoding(raw.head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(io.BufferedReader(raw, _PIECE), encoding, errors)
    try:
        yield from iter(partial(text.read, _PIECE), "")
    except UnicodeError as error:
        name = codecs.lookup(encoding).name.upper()
        cause = getattr(error, "reason", error)
        raise FileError(f"it starts as {name} and does not go on so: {cause}") from None


def _lines(pieces: Iterable[str]) -> Iterator[Record]:
    number, size = 1, 0
    held: list[str] = []
    for piece in chain(pieces, ["\n"]):
        *ends, rest = piece.split("\n")
        for end in ends:
            if size + len(end) > LONGEST_RECORD:
                yield Record(number, "")
            elif text := "".join([*held, end]).strip(_BLANK):
                yield Record(number, text)
            number, held, size = number + 1, [], 0
        size += len(rest)
        held = [] if size > LONGEST_RECORD else [*held, rest]


def _bracketed(pieces: Iterator[str]) -> Iterator[Record]:
    """Outermost objects and the elements of outermost arrays, found by their brackets alone."""
    text, line = "", 1  # what is not yet given out, and the line on which that starts
    start = scanned = depth = 0
    array_line = 0  # where the open outermost array starts

    def cut(end: int, skip: int) -> Iterator[Record]:
        nonlocal line, start
        part = text[start:end]
        if record := part.strip(_BLANK):
            yield Record(line + part.count("\n", 0, part.index(record[0])), record)
        line, start = line + part.count("\n"), end + skip

    for piece in chain(pieces, ["\n"]):
        text, scanned, start = text[start:] + piece, scanned - start, 0
        resume, scanned = scanned, len(text)
        for token in _TOKEN.finditer(text, resume):
            mark, at = text[token.start()], token.start()
            if mark == '"':
                if token.end() == len(text):  # The next piece may have more of it.
                    scanned = at
            elif depth == 0 and mark == "[" and not array_line:
                yield from cut(at, 1)
                array_line = line
            elif depth == 0 and (mark == "," or (mark == "]" and array_line)):
                yield from cut(at, 1)
                array_line = array_line if mark == "," else 0
            elif mark in "[{":
                if depth == 0:
                    yield from cut(at, 0)
                depth += 1
            elif mark != "," and (depth := depth - 1) <= 0:
                if depth < 0:
                    yield from cut(at, 0)
                    raise FileError(f"line {line} has a {mark!r} that closes nothing")
                yield from cut(at + 1, 0)
        if len(text) - start > LONGEST_RECORD:
            raise FileError(f"what starts on line {line} has more than {LONGEST_RECORD} characters")
    if depth:
        first = next(cut(len(text), 0)).line
        raise FileError(f"what starts on line {first} is never closed; the file may be cut short")
    if array_line:
        raise FileError(
            f"the array on line {array_line} is never closed; the file may be cut short"
        )
    yield from cut(len(text), 0)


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


def read_records(stream: io.BufferedIOBase) -> Iterator[Record]:
    """Raises `FileError` where no later record could be trusted."""
    try:
        pieces = _pieces(stream)
        head = next(pieces, "")
        yield from (_lines if _is_json_lines(head) else _bracketed)(chain([head], pieces))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FileError(f"its gzip data is damaged or cut short: {error}") from None
