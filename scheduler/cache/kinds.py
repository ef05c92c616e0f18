"""The kinds of cache that a model's layers have, and how many pages of each a request takes."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

_MOST_BLOCKS = 1 << 31


class Kind(NamedTuple):
    """The cache of the layers that keep the same thing. A model lists its recurrent kind first."""

    pages: int = 1  # for a block of positions, or for a state
    # The positions that a token sees; 0 for all. It is never 1: a hit would then need no page, and
    # could skip a position that overflows.
    window: int = 0
    recurrent: bool = False

    @property
    def name(self) -> str:
        return "recurrent" if self.recurrent else "window" if self.window else "full"

    def first_seen(self, position: int) -> int:
        return max(position - self.window + 1, 0) if self.window else 0


def pages_of_block(kinds: Sequence[Kind]) -> int:
    return sum(kind.pages for kind in kinds if not kind.recurrent)


def pages_of_state(kinds: Sequence[Kind]) -> int:
    return kinds[0].pages if kinds[0].recurrent else 0


def pages_for(kinds: Sequence[Kind], size: int, positions: int, chunk: int | None = None) -> int:
    """The most that a request holds on its way there, if it takes at most `chunk` rows at a time.

    It has room for two states, since it may start from a shared one. Blocks have `size` positions.
    """
    pages, blocks = 2 * pages_of_state(kinds), -(-positions // size)
    for kind in kinds:
        if kind.window and chunk:
            pages += kind.pages * min(blocks, -(-(kind.window + chunk - 2) // size) + 1)
        elif not kind.recurrent:
            pages += kind.pages * blocks
    return pages


def positions_in(kinds: Sequence[Kind], size: int, pages: int, chunk: int | None = None) -> int:
    """The longest request that has room in so many pages."""
    lengths = range(size, _MOST_BLOCKS * size, size)
    return size * bisect_right(lengths, pages, key=lambda n: pages_for(kinds, size, n, chunk))
