"""Gives requests their pages of every kind of cache, all from one pool.

A window's pages are given back as the request moves on. A recurrent state cannot be cut short as
blocks can, so the prefix cache keeps **snapshots**: copies of it at some of the blocks' borders.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from lockstep.scheduler.cache.kinds import Kind, pages_for, pages_of_block, pages_of_state
from lockstep.scheduler.cache.pool import Pool
from lockstep.scheduler.messages import GONE, Recurrence

Names: TypeAlias = Callable[[int], bytes]
"""The hash of each of a request's blocks."""

_STRIDE = 3  # blocks between the snapshots that follow a request
_KEPT = 2  # of those, since the next turn may not repeat an answer's last tokens


@dataclass(slots=True)
class Held:
    """What one request holds."""

    pages: list[int] = field(default_factory=list)  # for each block, those of each kind
    room: int = 0  # the positions of those blocks
    passed: list[int] = field(default_factory=list)  # for each kind, the blocks that are gone
    own: list[int] = field(default_factory=list)  # where it keeps its state
    latest: Sequence[int] = ()  # `own`, a snapshot, or nothing before the first token
    wanted: set[int] = field(default_factory=set)  # borders that should get a lasting snapshot
    following: deque[bytes] = field(default_factory=deque)  # the names of its other snapshots
    lasting: list[bytes] = field(default_factory=list)
    in_flight: deque[Recurrence] = field(default_factory=deque)


class Hit(NamedTuple):
    """What a request can start from."""

    blocks: int = 0
    pages: Sequence[int] = ()
    snapshot: Sequence[int] = ()
    parting: int = 0  # the blocks that it would get, if it needed no window and no snapshot


def _real(pages: Iterable[int]) -> list[int]:
    return [page for page in pages if page != GONE]


class Pages:
    def __init__(self, pages: int, block_size: int, kinds: Sequence[Kind]) -> None:
        self.pool, self._size, self._kinds = Pool(pages), block_size, kinds
        self._each, self.state_pages = pages_of_block(kinds), pages_of_state(kinds)
        paged = [kind for kind in kinds if not kind.recurrent]
        ends = accumulate(kind.pages for kind in paged)
        self._paged = [
            (kind, end - kind.pages, bytes([nth]))
            for nth, (kind, end) in enumerate(zip(paged, ends, strict=True))
        ]
        """Each kind, where its pages start among a block's, and what their names end with."""

    def find(self, names: Names, most: int, reach: Callable[[int], int]) -> Hit:
        """The longest start, of at most `most` blocks, for which every kind has its pages.

        `reach` may shorten a number of blocks further.
        """
        find = self.pool.find
        for kind, _, mark in self._paged:
            if not kind.window:
                most = next((i for i in range(most) if not find(names(i) + mark)), most)
        blocks = parting = reach(most)
        while blocks and (usable := self._usable(names, blocks)) < blocks:
            blocks = usable
        pages = [GONE] * (blocks * self._each)
        for kind, offset, mark in self._paged:
            for index in range(self._first_needed(kind, blocks * self._size), blocks):
                at = index * self._each + offset
                pages[at : at + kind.pages] = find(names(index) + mark)
        return Hit(blocks, pages, find(names(blocks - 1)) if blocks else (), parting)

    def _first_needed(self, kind: Kind, position: int) -> int:
        return kind.first_seen(position) // self._size

    def _usable(self, names: Names, blocks: int) -> int:
        """`blocks`, or the most that are not ruled out by what is missing there."""
        if self.state_pages and not self.pool.find(names(blocks - 1)):
            return blocks - 1
        for kind, _, mark in self._paged:
            first = self._first_needed(kind, blocks * self._size) if kind.window else blocks
            for index in range(first, blocks):
                if not self.pool.find(names(index) + mark):
                    return index
        return blocks

    def fits(self, hit: Hit, positions: int, chunk: int | None) -> bool:
        """Whether a request that starts so has room to get that far."""
        shared = [*_real(hit.pages), *hit.snapshot]
        needed = pages_for(self._kinds, self._size, positions, chunk) - len(shared)
        return needed + self.pool.cost_of_sharing(shared) <= self.pool.available

    def start(self, held: Held, hit: Hit) -> None:
        self.pool.share([*_real(hit.pages), *hit.snapshot])
        held.pages, held.room, held.latest = list(hit.pages), hit.blocks * self._size, hit.snapshot
        held.passed = [self._first_needed(kind, held.room) for kind, _, _ in self._paged]
        held.wanted.add(hit.parting)  # Where two prompts part, a third may part too.

    def lacks(self, held: Held, positions: int) -> int:
        """The pages that `grow` would take."""
        blocks = -(-(positions - held.room) // self._size)
        return blocks * self._each + self.state_pages - len(held.own)

    def most_room(self, held: Held) -> int:
        return held.room + self.pool.available // self._each * self._size

    def grow(self, held: Held, positions: int) -> list[int]:
        """Returns the new blocks' pages."""
        held.own += self.pool.take(self.state_pages - len(held.own))
        blocks = max(-(-(positions - held.room) // self._size), 0)
        new = self.pool.take(blocks * self._each)
        held.pages += new
        held.room += blocks * self._size
        return new

    def recur(self, held: Held, start: int, end: int, snapshots: bool) -> Recurrence:
        """Moves the state from `start` to `end`. Snapshots take only pages that nobody holds."""
        plan, size = Recurrence(list(held.latest), []), self._size
        if snapshots and start // size < end // size:
            for border in sorted({end // size // _STRIDE * _STRIDE, *held.wanted}):
                if start < border * size <= end and self.pool.available >= self.state_pages:
                    plan.writes.append((border * size, self.pool.take(self.state_pages)))
        if plan.writes and plan.writes[-1][0] == end:  # A row's state is written only once.
            self.pool.share(plan.writes[-1][1])
        else:
            plan.writes.append((end, held.own))
        held.latest = plan.writes[-1][1]
        held.in_flight.append(plan)
        return plan

    def land(self, held: Held, start: int, computed: int, names: Names | None) -> None:
        """The oldest chunk in flight has ended. With `names`, what it completed is offered."""
        size, each = self._size, self._each
        if names:
            for index in range(start // size, computed // size):
                for kind, offset, mark in self._paged:
                    at = index * each + offset
                    self.pool.publish(held.pages[at : at + kind.pages], names(index) + mark)
        if self.state_pages:
            plan = held.in_flight.popleft()
            for position, pages in plan.writes:
                if names and pages != held.own and position <= computed:
                    self._keep(held, position // size, pages, names(position // size - 1))
            self._let_go(held, plan)
        for nth, (kind, offset, _) in enumerate(self._paged):
            if kind.window and (first := self._first_needed(kind, computed)) > held.passed[nth]:
                for at in range(held.passed[nth] * each + offset, first * each, each):
                    self.pool.release(held.pages[at : at + kind.pages])
                    held.pages[at : at + kind.pages] = [GONE] * kind.pages
                held.passed[nth] = first

    def _keep(self, held: Held, border: int, pages: list[int], name: bytes) -> None:
        if border in held.wanted:
            held.lasting.append(name)
        elif not self.pool.find(name):
            held.following.append(name)
            if len(held.following) > _KEPT:
                self.pool.forget(held.following.popleft())
        self.pool.publish(pages, name)

    def _let_go(self, held: Held, plan: Recurrence) -> None:
        for pages in (plan.source, *(pages for _, pages in plan.writes)):
            if pages != held.own:
                self.pool.release(pages)

    def held_by_kind(self, holders: Iterable[Held]) -> dict[str, int]:
        """The pages of each kind that these requests hold, counting shared ones for each."""
        counts = dict.fromkeys((kind.name for kind in self._kinds), 0)
        for held in holders:
            if self.state_pages:
                counts[self._kinds[0].name] += len(held.own)
            for (kind, _, _), passed in zip(self._paged, held.passed, strict=False):
                counts[kind.name] += (held.room // self._size - passed) * kind.pages
        return counts

    def release(self, held: Held) -> None:
        """Give back all of it. It must not be used again."""
        for plan in held.in_flight:
            self._let_go(held, plan)
        self.pool.release(held.own if held.latest == held.own else [*held.own, *held.latest])
        # Its snapshots count as used now, as do the blocks that are of no use without them.
        for name in (*held.following, *held.lasting):
            self.pool.share(pages := self.pool.find(name))
            self.pool.release(pages)
        self.pool.release(_real(held.pages))
