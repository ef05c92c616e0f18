"""Which replica runs each request, and what becomes of requests when a replica is lost.

Pure logic. It remembers every token it has let through, so any replica can take a request over.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from lockstep.cluster.fleet.suspects import Suspects, Ticket
from lockstep.cluster.grammar import Lexicon
from lockstep.cluster.replica.wire import Command
from lockstep.scheduler.messages import Request, Update
from lockstep.scheduler.scheduler import Limits

_CRASHED = "this request brought down a group of ranks while running alone; the log has the cause"
_REMEMBERED_PREFIXES = 1 << 16
_REQUEST_WEIGHT = 64  # A request on a replica weighs as much as this many prompt tokens.


@dataclass
class Verdict:
    """What a crash has shown."""

    narrowed: bool = False  # It befell suspects on trial, so the search has come closer.
    set_aside: bool = False  # It made new suspects, which wait for another replica's trial.
    last_try: bool = False  # The request that is tried next fails if it crashes again.
    culprit: str | None = None
    failures: list[Update] = field(default_factory=list)  # of the culprit's samples


@dataclass
class _Lane:
    open: bool = False
    has_lexicon: bool = False
    stalled: frozenset[int] = frozenset()  # as its driver was last told
    tickets: dict[int, Ticket] = field(default_factory=dict)
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    command: Command = field(default_factory=Command)


class Router:
    def __init__(self, replicas: int, limits: Limits) -> None:
        self._limits = limits
        self.lexicon: Lexicon | None = None
        """To be set before a request with a grammar is submitted."""
        self.stalled: frozenset[int] = frozenset()
        """The groups whose clients have stopped reading."""
        self._lanes = [_Lane() for _ in range(replicas)]
        self._tickets: dict[int, Ticket] = {}
        self._queue: OrderedDict[int, Ticket] = OrderedDict()
        self._suspects = Suspects()
        self._court: int | None = None
        """The replica that tries the suspects. It gets nothing else until all are cleared."""

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def queued(self) -> int:
        return len(self._tickets) - sum(len(lane.tickets) for lane in self._lanes)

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
        if self._suspects or self._court is not None:
            self._try_suspects()
        while self._queue and self._route(next(iter(self._queue.values()))):
            self._queue.popitem(last=False)
        for index, lane in enumerate(self._lanes):
            command = lane.command
            if lane.stalled != self.stalled:
                lane.stalled = command.stalled = self.stalled
            news = command.add or command.abort or command.reset_prefix_cache
            if lane.open and (news or command.stalled is not None):
                lane.command = Command()
                yield index, command

    def deliver(self, updates: Iterable[Update]) -> tuple[list[Update], bool]:
        """Record a replica's updates. Returns those that are new and wanted, and whether none was
        missing before them. If one was, the replica's requests must be reclaimed."""
        wanted, in_order = [], True
        for update in updates:
            if (ticket := self._tickets.get(update.request)) is None:
                continue
            request = ticket.request
            if update.offset != (expected := request.prompt_scored + len(request.output)):
                in_order &= update.offset < expected  # A repeat does no harm.
                continue
            wanted.append(update)
            request.output += [score.token for score in update.scores]
            request.prompt_scored += len(update.prompt_scores)
            if update.finish_reason:
                self._forget(ticket)
            elif ticket.strikes:
                self._suspects.clear(ticket)
        return wanted, in_order

    def open(self, replica: int) -> None:
        self._lanes[replica].open = True

    def close(self, replica: int) -> None:
        """Route nothing more there. Its requests wait for `reclaim`."""
        self._lanes[replica].open = False

    def is_trying(self, replica: int) -> bool:
        return any(ticket.replica == replica for ticket in self._suspects.on_trial)

    def stop_waiting_for(self, replica: int) -> None:
        """It may be long in coming back, so another replica is to try the suspects."""
        if self._court == replica:
            self._court = None

    def reclaim(self, replica: int, blamed: Collection[int] | None = ()) -> Verdict:
        """Queue a lost replica's requests again.

        `blamed` are those that may have crashed it, or `None` if any of them may have.
        """
        lane, self._lanes[replica] = self._lanes[replica], _Lane()
        tickets = [ticket for _, ticket in sorted(lane.tickets.items())]
        among = lane.tickets.keys() if blamed is None else set(blamed)
        step = [ticket for ticket in tickets if ticket.request.id in among]
        verdict = Verdict(narrowed=any(ticket.suspect for ticket in step))
        if not self._suspects or self._court is None:
            self._court = replica  # It comes back empty, and the other replicas go on serving.
        verdict.culprit = self._suspects.crashed(step, first=self._court == replica)
        verdict.set_aside = self._court != replica and any(ticket.suspect for ticket in step)
        verdict.last_try = self._court == replica and self._suspects.last_try
        for ticket in reversed(tickets):
            ticket.replica = None
            if not ticket.suspect:
                self._queue[ticket.request.id] = ticket
                self._queue.move_to_end(ticket.request.id, last=False)
        if verdict.culprit is not None:
            for request in [t.request for t in self._tickets.values() if t.name == verdict.culprit]:
                self.abort(request.id)
                failure = Update(request.id, finish_reason="error", error=_CRASHED)
                failure.code = "crashed_ranks"
                failure.offset = request.prompt_scored + len(request.output)
                verdict.failures.append(failure)
        return verdict

    def _forget(self, ticket: Ticket) -> None:
        request = ticket.request.id
        del self._tickets[request]
        self._queue.pop(request, None)
        if ticket.strikes:
            self._suspects.clear(ticket)
        if ticket.replica is not None:
            del self._lanes[ticket.replica].tickets[request]

    def _try_suspects(self) -> None:
        if not self._suspects:
            self._court = None
            return
        if self._court is None:
            serving = [index for index, lane in enumerate(self._lanes) if lane.open]
            self._court = min(serving, key=self.requests_on, default=None)
        if self._court is not None and self._lanes[self._court].open:
            for ticket in self._suspects.on_trial:
                if ticket.replica is None:
                    self._assign(ticket, self._court)

    def _route(self, ticket: Ticket) -> bool:
        # Enough to refill a step at once. The rest wait here, where any replica can get them.
        most = 2 * self._limits.max_requests
        indices = [
            index
            for index, lane in enumerate(self._lanes)
            if lane.open and len(lane.tickets) < most and index != self._court
        ]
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
        self._assign(ticket, index)
        return True

    def _assign(self, ticket: Ticket, replica: int) -> None:
        lane, ticket.replica = self._lanes[replica], replica
        lane.tickets[ticket.request.id] = ticket
        lane.command.add.append(ticket.request)
        if ticket.request.sampling.grammar and not lane.has_lexicon:
            lane.command.lexicon, lane.has_lexicon = self.lexicon, True

    def _prefixes(self, request: Request) -> list[int]:
        """A guess at what a replica caches. It only steers, so a weak hash will do."""
        size, prefixes, prefix = self._limits.block_size, [], hash(request.cache_salt)
        for end in range(size, len(request.prompt) if self._limits.prefix_caching else 0, size):
            prefixes.append(prefix := hash((prefix, *request.prompt[end - size : end])))
        return prefixes

    def _cost(self, lane: _Lane, prefixes: list[int]) -> int:
        cached = sum(prefix in lane.prefixes for prefix in prefixes)
        return _REQUEST_WEIGHT * len(lane.tickets) - cached * self._limits.block_size
