"""Writes JSON in pieces, so that a large response is never in memory whole.

A value may hold an iterator or an array in place of a list.
"""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

_PIECE_BYTES = 128 << 10
_SLICE = 8192  # numbers or strings

encode = msgspec.json.Encoder(enc_hook=list).encode


def parts(value: Any) -> Iterator[bytes]:
    """Short byte strings that add up to `encode(value)`."""
    if isinstance(value, dict) and value:
        for at, (key, item) in enumerate(value.items()):
            yield (b"," if at else b"{") + encode(key) + b":"
            yield from parts(item)
        yield b"}"
    elif isinstance(value, list | array | Iterator):
        yield b"["
        yield from _items(value)
        yield b"]"
    else:
        yield encode(value)


def _items(values: "list[Any] | array[int] | Iterator[Any]") -> Iterator[bytes]:
    if isinstance(values, Iterator):
        for at, item in enumerate(values):
            yield (b"," if at else b"") + encode(item)
    elif values and isinstance(values[0], dict):
        for at, item in enumerate(values):
            yield b"," if at else b""
            yield from parts(item)
    else:
        for at in range(0, len(values), _SLICE):
            yield (b"," if at else b"") + encode(values[at : at + _SLICE])[1:-1]


def events(chunks: Iterable[dict[str, Any]], large: bool, named: bool = False) -> Iterator[bytes]:
    """Server-sent events."""
    for chunk in chunks:
        if named:
            yield b"event: %b\n" % chunk["type"].encode()
        if large:
            yield b"data: "
            yield from parts(chunk)
            yield b"\n\n"
        else:
            yield b"data: %b\n\n" % encode(chunk)


def pieces(short: Iterable[bytes]) -> Iterator[bytes]:
    """Joins byte strings to a size that is worth a write. What precedes an error is not lost."""
    piece = bytearray()
    try:
        for part in short:
            piece += part
            if len(piece) >= _PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
    except Exception:
        if piece:
            yield bytes(piece)
        raise
    if piece:
        yield bytes(piece)
