"""How attention's programs share a step's work. Each works that out for itself, on the device.

So the grid follows from shapes alone, and a graph serves contexts of any length. It has a program
for each tile, and some spare ones. A sequence whose tiles are long beside the step's other work
gets several **lanes**: programs that take a tile's segments in turn, and leave each one's result
in a **slot** for another kernel to merge.
"""

import triton.language as tl

from lockstep.kernels import grid
from lockstep.kernels.gpu.functions import inline

SEGMENT = tl.constexpr(grid.SEGMENT)
SEARCH = tl.constexpr(128)
"""Sequences or heads looked at in one go."""


@inline
def first_visible(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    return tl.where(window > 0, tl.maximum(position - window + 1, 0), 0)


@inline
def segments_seen(base: tl.tensor, tokens: tl.tensor, window: tl.tensor) -> tl.tensor:
    """By so many tokens from the position `base` on."""
    return (base + tokens - 1) // SEGMENT - first_visible(base, window) // SEGMENT + 1


@inline
def _sizes(
    first: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
) -> tl.tensor:
    """The tokens and the segments of the sequences from `first` on."""
    nth = first + tl.arange(0, SEARCH)
    start = tl.load(starts + nth, nth < sequences, 0)
    tokens = tl.load(starts + nth + 1, nth < sequences, 0) - start
    return tokens, segments_seen(tl.load(positions + start, tokens > 0, 0), tokens, window)


@inline
def assignment(
    program: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    group: tl.tensor,
    spare: tl.tensor,
    slots: tl.tensor,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """The program's sequence, its place among that one's programs, the lanes of each tile, and the
    sequence's first slot. A program that has no work gets the sequence -1."""
    work = 0
    for first in range(0, sequences, SEARCH):
        tokens, segments = _sizes(first, starts, positions, sequences, window)
        work += tl.sum((tokens * group + QUERIES - 1) // QUERIES * segments)
    # With a lane for so many segments, lanes after each tile's first are no more than are spare.
    share = tl.maximum(tl.cdiv(work, tl.maximum(spare, 1)), 1)

    # Lanes count from 1. From 0, Triton's analysis of constants would divide by that and crash.
    sequence, place, own_lanes, first_slot, given, asked = -1, 0, 1, 0, 0, 0
    for first in range(0, sequences, SEARCH):
        tokens, segments = _sizes(first, starts, positions, sequences, window)
        long = (segments > share) & (tokens * segments <= slots)
        wanted = tl.where(long, tokens * segments, 0)
        slots_end = asked + tl.cumsum(wanted, 0)
        lanes = tl.where(long & (slots_end <= slots), (segments + share - 1) // share, 1)
        programs = (tokens * group + QUERIES - 1) // QUERIES * lanes
        end = given + tl.cumsum(programs, 0)
        own = (end - programs <= program) & (program < end)
        sequence += tl.sum(tl.where(own, first + 1 + tl.arange(0, SEARCH), 0))
        place += tl.sum(tl.where(own, program - (end - programs), 0))
        own_lanes += tl.sum(tl.where(own, lanes - 1, 0))
        first_slot += tl.sum(tl.where(own, slots_end - wanted, 0))
        given, asked = tl.max(end), tl.max(slots_end)
    return sequence, place, own_lanes, first_slot
