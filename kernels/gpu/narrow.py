"""`kernels/narrow.py` on a GPU. The order of a side buffer's entries varies, and changes no sum."""

import torch
import triton.language as tl

from lockstep.kernels.gpu.functions import ceil_div, kernel, launch
from lockstep.kernels.narrow import LOW_BITS, Packing

_LOW_BITS = tl.constexpr(LOW_BITS)
_LOW_MASK = tl.constexpr((1 << LOW_BITS) - 1)
_ELEMENTS = 2048  # that a program takes


@kernel("counts rows share side_rows rank room limit")
def _narrow(
    sums: tl.tensor,
    words: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    share: tl.tensor,
    side_rows: tl.tensor,
    rank: tl.tensor,
    room: tl.tensor,
    limit: tl.tensor,
    WIDTH: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    nth, index = tl.program_id(1), tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    held = tl.minimum(share, rows - nth * share) * WIDTH
    parts = tl.load(sums + nth * share * WIDTH + index, index < held, 0)
    large = tl.abs(parts) > limit
    piece = words + nth * (share + side_rows) * WIDTH
    low = tl.where(large, parts & _LOW_MASK, parts)
    tl.store(piece + index, low.to(tl.int32), index < share * WIDTH)
    count = tl.sum(large.to(tl.int32))
    if count > 0:
        before = tl.atomic_add(counts + nth, count, sem="relaxed")
        place = before + tl.cumsum(large.to(tl.int32)) - 1
        entry, kept = piece + share * WIDTH + 2 * (rank * room + place), large & (place < room)
        tl.store(entry, index, kept)
        tl.store(entry + 1, (parts >> _LOW_BITS).to(tl.int32), kept)


def narrow(sums: torch.Tensor, packing: Packing, counts: torch.Tensor) -> torch.Tensor:
    words = sums.new_empty(packing.shape, dtype=torch.int32)
    words[:, packing.share :].zero_()
    launch(
        _narrow,
        (ceil_div(packing.share * packing.width, _ELEMENTS), packing.pieces),
        *(sums, words, counts, packing.rows, packing.share, packing.side_rows),
        *(packing.rank, packing.room, packing.limit),
        WIDTH=packing.width,
        ELEMENTS=_ELEMENTS,
        num_warps=8,
    )
    return words.view(-1, packing.width)


@kernel("side entries size")
def _add_high_bits(
    side: tl.tensor, sums: tl.tensor, entries: tl.tensor, size: tl.tensor, ELEMENTS: tl.constexpr
) -> None:
    nth = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    index = tl.load(side + 2 * nth, nth < entries, 0)
    high = tl.load(side + 2 * nth + 1, nth < entries, 0).to(tl.int64)
    used = (high != 0) & (index >= 0) & (index < size)
    tl.atomic_add(sums + index, high << _LOW_BITS, used, sem="relaxed")


def widen(piece: torch.Tensor, packing: Packing, sums: torch.Tensor) -> None:
    sums.copy_(piece[: len(sums)])
    entries = packing.room * packing.ranks
    grid = (max(1, ceil_div(entries, _ELEMENTS)),)
    side = piece[packing.share :]
    launch(_add_high_bits, grid, side, sums, entries, sums.numel(), ELEMENTS=_ELEMENTS, num_warps=8)
