"""Where a step's rows lie in every kind of cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.grid import BLOCK, SEGMENT
from lockstep.kernels.interface import Layout
from lockstep.scheduler.cache.kinds import Kind, pages_of_block
from lockstep.scheduler.messages import Recurrence

Integers: TypeAlias = NDArray[np.int32]


@dataclass(slots=True)
class Placement:
    positions: Integers  # of each row in its sequence
    layouts: list[Layout]  # that of the recurrent kind, and one for each page of a block


def table_width(kind: Kind, rows: int, max_length: int) -> int:
    """The most blocks that `place` puts in a table."""
    longest = min(max_length, SEGMENT + kind.window + rows) if kind.window else max_length
    return -(-longest // BLOCK)


def _of_states(kind: Kind, starts: Integers, plans: Sequence[Recurrence], firsts: Any) -> Layout:
    rows, counts = int(starts[-1]), np.diff(starts)
    reads = np.array([plan.source or [-1] * kind.pages for plan in plans], np.int32)
    writes = np.full((rows, kind.pages), -1, np.int32)
    for plan, start, first in zip(plans, starts.tolist(), firsts, strict=False):
        for end, pages in plan.writes:
            writes[start + end - first - 1] = pages
    offsets = np.arange(rows, dtype=np.int32) - starts[:-1].repeat(counts)
    return Layout(starts, offsets, writes, reads.repeat(counts, 0))


def _of_blocks(starts: Integers, positions: Integers, held: list[Any]) -> Layout:
    lengths = np.array([len(pages) for pages in held])
    tables = np.zeros((len(held), lengths.max()), np.int32)
    # No kernel reads a page that is gone, but each must lie within the pool.
    pages = np.frombuffer(b"".join(held), np.int32).clip(0)
    tables[np.arange(tables.shape[1]) < lengths[:, None]] = pages
    own = tables[np.arange(len(held)).repeat(np.diff(starts)), positions // BLOCK]
    return Layout(starts, positions, own * BLOCK + positions % BLOCK, tables)


def place(
    kinds: Sequence[Kind],
    starts: Integers,
    firsts: list[int],
    pages: Sequence[Any],
    plans: Sequence[Any],
) -> Placement:
    """For each sequence: its first position in this step, its `array` of pages, and its plan."""
    counts, each, offset, layouts = np.diff(starts), pages_of_block(kinds), 0, []
    shifts = np.array(firsts, np.int32) - starts[:-1]
    positions = np.arange(starts[-1], dtype=np.int32) + shifts.repeat(counts)
    for kind in kinds:
        if kind.recurrent:
            layouts.append(_of_states(kind, starts, plans, firsts))
            continue
        seen, skipped = positions, [0] * len(firsts)
        if kind.window:
            # A table starts where the window does. Moving by whole segments changes no bit.
            cuts = np.array([kind.first_seen(p) // SEGMENT * SEGMENT for p in firsts], np.int32)
            seen, skipped = positions - cuts.repeat(counts), (cuts // BLOCK * each).tolist()
        for at in range(offset, offset + kind.pages):
            held = [own[skip + at :: each] for own, skip in zip(pages, skipped, strict=True)]
            layouts.append(_of_blocks(starts, seen, held))
        offset += kind.pages
    return Placement(positions, layouts)


def spread(kinds: Sequence[Kind], layout: Layout, states: Integers | None = None) -> Placement:
    """For a caller with one table of blocks. Block `b` has the pages from `b * pages_of_block`.

    A sequence's recurrent state is kept in its row of `states`, and without them it is not kept.
    """
    each, layouts, (starts, rows) = pages_of_block(kinds), [], (layout.starts, len(layout.slots))
    if kinds[0].recurrent:
        reads, writes = np.full((2, rows, kinds[0].pages), -1, np.int32)
        offsets = np.zeros(rows, np.int32)
        for nth, (begin, end) in enumerate(pairwise(starts)):
            offsets[begin:end] = np.arange(end - begin)
            if states is not None and begin < end:
                reads[begin:end] = states[nth] if layout.positions[begin] else -1
                writes[end - 1] = states[nth]
        layouts.append(Layout(starts, offsets, writes, reads))
    blocks, within = np.divmod(layout.slots, BLOCK)
    for at in range(each):
        slots = np.where(layout.slots < 0, layout.slots, (blocks * each + at) * BLOCK + within)
        layouts.append(Layout(starts, layout.positions, slots, layout.tables * each + at))
    return Placement(layout.positions, layouts)
