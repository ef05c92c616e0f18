"""Codes of 4 or 8 bits, out of the words that hold them. Only the words asked for are read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE = 64


def cut(places: range) -> slice:
    return slice(places.start, places.stop, places.step)


def _words_of(places: range, each: int) -> tuple[slice, slice]:
    """The words that hold these places, and the places among what those words hold."""
    first = places.start // each
    among = slice(places.start - first * each, places.stop - first * each, places.step)
    return slice(first, -(-places.stop // each)), among


def _turned(values: NDArray[Any]) -> NDArray[Any]:
    """A transposed copy. Rows a power of two apart would share a cache set, so space them first."""
    rows, columns = values.shape
    spaced = np.empty((rows, columns + _CACHE_LINE // values.itemsize), values.dtype)[:, :columns]
    spaced[...] = values
    return spaced.T.copy()


def low_first(words: NDArray[Any], bits: int, places: range, added: int = 0) -> NDArray[np.uint8]:
    """Along each row, whose words begin with their lowest bits. `added` goes to each word first."""
    own, among = _words_of(places, 8 * words.itemsize // bits)
    held = words[:, own]
    held = np.ascontiguousarray(held) if held.strides[1] == held.itemsize else _turned(held.T)
    codes = (held + held.dtype.type(added) if added else held).view(np.uint8)
    if bits == 8:
        return codes[:, among]
    pairs = codes.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)[:, among]


def awq_order(words: NDArray[Any], rows: range) -> NDArray[np.uint8]:
    """`[n, outputs / 8]` words, to `[rows, n]`. A word has the even outputs and then the odd."""
    own, among = _words_of(rows, 8)
    pairs = _turned(words[:, own].view(np.uint8)).reshape(-1, 4, len(words))
    codes = np.empty((len(pairs), 8, len(words)), np.uint8)
    for nth, low in enumerate((0, 4, 1, 5)):
        np.bitwise_and(pairs[:, nth], 15, out=codes[:, low])
        np.right_shift(pairs[:, nth], 4, out=codes[:, low + 2])
    return codes.reshape(-1, len(words))[among]


def signed(codes: NDArray[np.uint8], bits: int) -> NDArray[np.int8]:
    """They are stored with half their range added."""
    return (codes - np.uint8(1 << bits - 1)).view(np.int8)
