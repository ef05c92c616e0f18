"""What the router knows of each replica, and how replicas of different speeds share requests."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from lockstep.cluster.fleet.suspects import Ticket
from lockstep.cluster.replica.wire import Command
from lockstep.scheduler.messages import AUDITS, Request

_PREFIX_TOKENS = 64  # a block of the KV cache
_REMEMBERED_PREFIXES = 1 << 16
_REQUEST_WEIGHT = 64  # A request on a replica weighs as much as this many prompt tokens.
_SLOW = 4  # A replica whose step takes more than this many of the fastest's only helps out.
_MOST_MOVES = 2  # Or a request that crashes only the fastest replica would do so without end.


@dataclass(eq=False)
class Lane:
    index: int
    open: bool = False
    places: int = 1  # the most requests in a step
    pace: float = 1.0  # the seconds that its trial step took
    caches_prefixes: bool = False
    has_lexicon: bool = False
    stalled: frozenset[int] = frozenset()  # as its driver was last told
    holding: int = 0  # the number of the one that it was last told of
    held: int = 0  # and of the one that it has confirmed
    tickets: dict[int, Ticket] = field(default_factory=dict)
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    command: Command = field(default_factory=Command)

    def remember(self, prefixes: list[int]) -> None:
        for prefix in prefixes if self.caches_prefixes else ():
            self.prefixes[prefix] = None
            self.prefixes.move_to_end(prefix)
        while len(self.prefixes) > _REMEMBERED_PREFIXES:
            self.prefixes.popitem(last=False)


def prefixes_of(request: Request) -> list[int]:
    """A guess at what a replica caches. It only steers, so a weak hash will do."""
    prefixes, prefix = [], hash(request.cache_salt)
    for end in range(_PREFIX_TOKENS, len(request.prompt), _PREFIX_TOKENS):
        prefixes.append(prefix := hash((prefix, *request.prompt[end - _PREFIX_TOKENS : end])))
    return prefixes


def _may_move(ticket: Ticket) -> bool:
    return ticket.moves < _MOST_MOVES and not ticket.suspect and ticket.request.group != AUDITS


class Shares:
    """Compares the lanes that can take requests now. There must be at least one."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._fastest = min(lanes, key=lambda lane: lane.pace)
        self._quick = [lane for lane in lanes if lane.pace <= _SLOW * self._fastest.pace]
        self._slow = [lane for lane in lanes if lane not in self._quick]

    def with_room(self) -> list[Lane]:
        """A slow lane gets a request only when every quick one is full."""
        quick = [lane for lane in self._quick if len(lane.tickets) < self._most(lane)]
        # A driver adds before it aborts, so what leaves a lane cannot return in the same command.
        return quick or [
            lane
            for lane in self._slow
            if len(lane.tickets) < self._most(lane) and not lane.command.abort
        ]

    def cheapest(self, lanes: Sequence[Lane], prefixes: list[int]) -> Lane:
        def cost(lane: Lane) -> float:
            load = (len(lane.tickets) + 1) * (lane.pace / self._fastest.pace)
            cached = sum(prefix in lane.prefixes for prefix in prefixes)
            return _REQUEST_WEIGHT * load - _PREFIX_TOKENS * cached

        return min(lanes, key=cost)

    def for_audit(self, avoid: int | None) -> Lane:
        """A slow lane will do, and a full one: there are only a few audits at a time."""
        lanes = [*self._quick, *self._slow]
        return min(lanes, key=lambda lane: (lane.index == avoid, len(lane.tickets) * lane.pace))

    def to_move(self, queued: int) -> Iterator[Ticket]:
        """What should leave the slow lanes: all that exceeds their share, as after a failover, and
        whatever the quick ones have a free place for."""
        free = sum(max(0, lane.places - len(lane.tickets)) for lane in self._quick) - queued
        for lane in sorted(self._slow, key=lambda lane: -lane.pace):
            movable = (t for t in lane.tickets.values() if _may_move(t))
            leaving = list(islice(movable, max(0, free, len(lane.tickets) - self._most(lane))))
            free -= len(leaving)
            yield from leaving

    def _most(self, lane: Lane) -> int:
        """Enough to refill a step at once. The rest wait where any replica can get them."""
        if lane in self._quick:
            return 2 * lane.places
        share = int(2 * self._fastest.places * self._fastest.pace / lane.pace)
        return min(2 * lane.places, max(1, share))
