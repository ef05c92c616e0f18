"""Sorts a step's pairs by expert, and cuts each expert's pairs into tiles.

A **pair** is a row and one of its choices, numbered `row * choices + choice`. Every size here is
for the worst routing, so nothing waits for the device and a graph serves any routes.
"""

from dataclasses import dataclass

import torch
import triton.language as tl

from lockstep.kernels.gpu.functions import inline, kernel, launch

_BLOCK = tl.constexpr(2048)  # pairs looked at in one go


@dataclass(frozen=True, slots=True)
class Sorted:
    height: int  # the most pairs in a tile
    order: torch.Tensor  # the pairs whose experts are held, by expert
    count: torch.Tensor  # [1]: how many those are
    tiles: torch.Tensor  # [tiles, 3]: see `read_tile`


@inline
def read_tile(tiles: tl.tensor, nth: tl.tensor) -> tl.tensor:
    """Its expert among those held, its start in `order`, and the end of that expert's pairs.

    A tile that starts at that end or later is empty.
    """
    at = tiles + 3 * nth
    return tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2)


@inline
def _most_tiles(experts: tl.tensor, pairs: tl.tensor, height: tl.tensor) -> tl.tensor:
    """However the pairs fall to the experts. One more expert adds at least the tiles it needs."""
    return (pairs + (height - 1) * tl.minimum(experts, pairs)) // height


@kernel("pairs first tile_count height")
def _sort(
    ids: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    tile_count: tl.tensor,
    height: tl.tensor,
) -> None:
    """A program takes one expert. It leaves room for the most tiles that those before could have,
    and so needs nothing from their programs."""
    nth, within = tl.program_id(0), tl.arange(0, _BLOCK)
    earlier, own = tl.zeros((_BLOCK,), tl.int32), tl.zeros((_BLOCK,), tl.int32)
    for base in range(0, pairs, _BLOCK):
        held = tl.load(ids + base + within, base + within < pairs, -1) - first
        earlier += ((held >= 0) & (held < nth)).to(tl.int32)
        own += (held == nth).to(tl.int32)
    begin = tl.sum(earlier)
    end, last = begin + tl.sum(own), nth == tl.num_programs(0) - 1
    tl.store(count, end, last)

    first_tile = _most_tiles(nth, begin, height)
    end_tile = tl.where(last, tile_count, _most_tiles(nth + 1, end, height))
    for base in range(first_tile, end_tile, _BLOCK):
        tile = base + within
        tl.store(tiles + 3 * tile, nth, tile < end_tile)
        tl.store(tiles + 3 * tile + 1, begin + (tile - first_tile) * height, tile < end_tile)
        tl.store(tiles + 3 * tile + 2, end, tile < end_tile)

    for base in range(0, tl.where(begin < end, pairs, 0), _BLOCK):
        pair = base + within
        mine = tl.load(ids + pair, pair < pairs, -1) == first + nth
        places = begin + tl.cumsum(mine.to(tl.int32), 0)
        tl.store(order + places - 1, pair, mine)
        begin = tl.max(places)


def sort(ids: torch.Tensor, held: range, most: int, height: int) -> Sorted:
    """At most `most` pairs choose a `held` expert, and a tile takes `height` pairs."""
    tile_count = (most + (height - 1) * min(len(held), most)) // height
    found = Sorted(height, ids.new_empty(most), ids.new_empty(1), ids.new_empty((tile_count, 3)))
    launch(
        _sort,
        (len(held),),
        *(ids, found.order, found.count, found.tiles),
        *(ids.numel(), held.start, tile_count, height),
        num_warps=8,
    )
    return found
