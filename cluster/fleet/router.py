"""Which replica runs each request, and what becomes of requests when a replica is lost.

Pure logic. It remembers every token it has let through, so any replica can take a request over.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from lockstep.cluster.grammar import Lexicon
from lockstep.cluster.replica.wire import Command
from lockstep.scheduler.messages import Request, Update
from lockstep.scheduler.scheduler import Limits

BROUGHT_DOWN = "this request brought down a group of ranks while running alone"

_STRIKES_TO_ISOLATE = 2
_REMEMBERED_PREFIXES = 1 << 16
_REQUEST_WEIGHT = 64  # A request on a replica weighs as much as this many prompt tokens.


class Ticket(Struct, gc=False):
    request: Request
    name: str
    replica: int | None = None
    strikes: int = 0  # faults that it was present at since it last advanced

    @property
    def suspect(self) -> bool:
        return self.strikes >= _STRIKES_TO_ISOLATE


@dataclass
class _Lane:
    open: bool = False
    has_lexicon: bool = False
    tickets: dict[int, Ticket] = field(default_factory=dict)
    isolated: Ticket | None = None
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    command: Command = field(default_factory=Command)


class Router:
    def __init__(self, replicas: int, limits: Limits) -> None:
        self._limits = limits
        self.lexicon: Lexicon | None = None
        """To be set before a request with a grammar is submitted."""
        self._lanes = [_Lane() for _ in range(replicas)]
        self._tickets: dict[int, Ticket] = {}
        self._queue: OrderedDict[int, Ticket] = OrderedDict()

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def requests_on(self, replica: int) -> int:
        return len(self._lanes[replica].tickets)

    def name(self, request: int) -> str:
        return self._tickets[request].name if request in self._tickets else "(aborted)"

    def submit(self, request: Request, name: str) -> None:
        self._tickets[request.id] = self._queue[request.id] = Ticket(request, name)

    def abort(self, request: int) -> None:
        if ticket := self._tickets.get(request):
            if ticket.replica is not None:
                self._lanes[ticket.replica].command.abort.append(request)
            self._forget(ticket)

    def reset_prefix_cache(self) -> None:
        for lane in self._lanes:
            lane.command.reset_prefix_cache = True
            lane.prefixes.clear()

    def commands(self) -> Iterator[tuple[int, Command]]:
        """Hand out what has waited longest, and say what each replica must be told."""
        while self._queue and self._route(next(iter(self._queue.values()))):
            self._queue.popitem(last=False)
        for index, lane in enumerate(self._lanes):
            command = lane.command
            if lane.open and (command.add or command.abort or command.reset_prefix_cache):
                lane.command = Command()
                yield index, command

    def deliver(self, updates: Iterable[Update]) -> list[Update]:
        """Record a replica's updates, and return those whose requests are still wanted."""
        wanted = []
        for update in updates:
            if (ticket := self._tickets.get(update.request)) is None:
                continue
            wanted.append(update)
            ticket.strikes = 0
            ticket.request.output += [score.token for score in update.scores]
            ticket.request.prompt_scored += len(update.prompt_scores)
            if update.finish_reason:
                self._forget(ticket)
        return wanted

    def open(self, replica: int) -> None:
        self._lanes[replica].open = True

    def close(self, replica: int) -> None:
        """Route nothing more there. Its requests wait for `reclaim`."""
        self._lanes[replica].open = False

    def reclaim(self, replica: int, cause: str | None) -> list[Update]:
        """Queue a lost replica's requests again. `cause` is given if one of them could be to blame.

        A request that is present at fault after fault without advancing is run alone. Only if the
        group dies then too does it fail.
        """
        lane, self._lanes[replica] = self._lanes[replica], _Lane()
        failures = []
        for request, ticket in sorted(lane.tickets.items(), reverse=True):
            ticket.replica = None
            if cause and ticket is lane.isolated and ticket.suspect:
                self._forget(ticket)
                error = f"{BROUGHT_DOWN}: {cause}"
                failures.append(Update(request, finish_reason="error", error=error))
                continue
            ticket.strikes += cause is not None
            self._queue[request] = ticket
            self._queue.move_to_end(request, last=False)
        return failures

    def _forget(self, ticket: Ticket) -> None:
        request = ticket.request.id
        del self._tickets[request]
        self._queue.pop(request, None)
        if ticket.replica is not None:
            del self._lanes[ticket.replica].tickets[request]

    def _has_room(self, lane: _Lane, ticket: Ticket) -> bool:
        if not lane.tickets:
            return lane.open
        if ticket.suspect or (lane.isolated and lane.isolated.suspect):
            return False
        # Enough to refill a step at once. The rest wait here, where any replica can get them.
        return lane.open and len(lane.tickets) < 2 * self._limits.max_requests

    def _route(self, ticket: Ticket) -> bool:
        indices = [i for i, lane in enumerate(self._lanes) if self._has_room(lane, ticket)]
        if not indices:
            return False
        index = indices[0]
        if len(self._lanes) > 1:
            prefixes = self._prefixes(ticket.request)
            index = min(indices, key=lambda i: self._cost(self._lanes[i], prefixes))
            known = self._lanes[index].prefixes
            for prefix in prefixes:
                known[prefix] = None
                known.move_to_end(prefix)
            while len(known) > _REMEMBERED_PREFIXES:
                known.popitem(last=False)
        lane, ticket.replica = self._lanes[index], index
        if not lane.tickets:
            lane.isolated = ticket if ticket.suspect else None
        lane.tickets[ticket.request.id] = ticket
        lane.command.add.append(ticket.request)
        if ticket.request.sampling.grammar and not lane.has_lexicon:
            lane.command.lexicon, lane.has_lexicon = self.lexicon, True
        return True

    def _prefixes(self, request: Request) -> list[int]:
        """A guess at what a replica caches. It only steers, so a weak hash will do."""
        size, prefixes, prefix = self._limits.block_size, [], hash(request.cache_salt)
        for end in range(size, len(request.prompt) if self._limits.prefix_caching else 0, size):
            prefixes.append(prefix := hash((prefix, *request.prompt[end - size : end])))
        return prefixes

    def _cost(self, lane: _Lane, prefixes: list[int]) -> int:
        cached = sum(prefix in lane.prefixes for prefix in prefixes)
        return _REQUEST_WEIGHT * len(lane.tickets) - cached * self._limits.block_size
