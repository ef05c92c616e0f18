"""A rank's part of exact sums as 32-bit words, which a collective can add with no loss.

A word is at most 1 / ranks of what int32 holds, so the ranks' total cannot wrap. A larger part
leaves its low bits in its word, and its index and high bits go into a side buffer: extra rows, in
which each rank has a zone that the others leave zero. One collective thus carries both.

CPU ranks run this file. `gpu/narrow.py` has the same functions for GPUs.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LOW_BITS = 24
"""Of a large part. The rest fit in a word, since a rank's slices add up to less than 2^55."""

_ROWS_PER_SIDE_ROW = 32


@dataclass(frozen=True)
class Packing:
    """The words are `pieces` pieces, each of `share` rows of sums and then its side buffer."""

    rows: int
    width: int  # with the tail
    rank: int
    ranks: int
    pieces: int  # one for an all-reduce, and one for each rank of a reduce-scatter

    @property
    def share(self) -> int:
        return -(-self.rows // self.pieces)

    @property
    def side_rows(self) -> int:
        return -(-self.share // _ROWS_PER_SIDE_ROW)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.pieces, self.share + self.side_rows, self.width

    @property
    def room(self) -> int:
        """How many large parts one rank can put in a piece."""
        return self.side_rows * self.width // (2 * self.ranks)

    @property
    def limit(self) -> int:
        return (2**31 - 1) // self.ranks


def narrow(
    sums: NDArray[np.int64], packing: Packing, counts: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Adds each piece's number of large parts to `counts`. Those beyond its room are lost."""
    words = np.empty(packing.shape, np.int32)
    share, room, limit = packing.share, packing.room, packing.limit
    for nth, piece in enumerate(words.reshape(packing.pieces, -1)):
        parts = sums[nth * share : (nth + 1) * share].reshape(-1)
        piece[: len(parts)], piece[len(parts) :] = parts, 0
        large = np.flatnonzero((parts > limit) | (parts < -limit))
        counts[nth] += len(large)
        piece[large] &= (1 << LOW_BITS) - 1
        large = large[:room]
        zone = piece[share * packing.width + 2 * room * packing.rank :][: 2 * len(large)]
        zone[::2], zone[1::2] = large, parts[large] >> LOW_BITS
    return words.reshape(-1, packing.width)


def widen(piece: NDArray[np.int32], packing: Packing, sums: NDArray[np.int64]) -> None:
    """Fill `sums` from the first rows of a piece that the ranks have added up."""
    sums[...] = piece[: len(sums)]
    entries = piece[packing.share :].reshape(-1)[: 2 * packing.room * packing.ranks].reshape(-1, 2)
    index, high = entries[entries[:, 1] != 0].astype(np.int64).T
    np.add.at(sums.reshape(-1), index, high << LOW_BITS)
