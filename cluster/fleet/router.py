"""Which replica runs each request, and what becomes of requests when a replica is lost.

Pure logic. It remembers every token it has let through, so any replica can take a request over.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from lockstep.cluster.fleet.lanes import Lane, Shares, prefixes_of
from lockstep.cluster.fleet.suspects import Suspects, Ticket
from lockstep.cluster.grammar import Lexicon
from lockstep.cluster.replica.wire import Command
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.line import Line
from lockstep.scheduler.messages import AUDITS, Holding, Request, Update

_CRASHED = "this request brought down a group of ranks while running alone; the log has the cause"


@dataclass
class Verdict:
    """What a crash has shown."""

    narrowed: bool = False  # It befell suspects on trial, so the search has come closer.
    set_aside: bool = False  # It made new suspects, which wait for another replica's trial.
    last_try: bool = False  # The request that is tried next fails if it crashes again.
    culprit: str | None = None
    failures: list[Update] = field(default_factory=list)  # of the culprit's samples


class Router:
    def __init__(self, replicas: int) -> None:
        self.lexicon: Lexicon | None = None
        """To be set before a request with a grammar is submitted."""
        self.stalled: frozenset[int] = frozenset()
        """The groups whose clients have stopped reading."""
        self.holding = Holding()
        self.paused = False
        self._lanes = [Lane(index) for index in range(replicas)]
        self._tickets: dict[int, Ticket] = {}
        self._queue: Line[Ticket] = Line()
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

    def submit(self, request: Request, name: str, avoid: int | None = None) -> None:
        """An audit goes to a replica other than `avoid`, if one serves."""
        self._tickets[request.id] = ticket = Ticket(request, name, avoid=avoid)
        self._queue.add(request.id, ticket, request.priority)

    def abort(self, request: int) -> None:
        if ticket := self._tickets.get(request):
            self._withdraw(ticket)
            self._forget(ticket)

    def reset_prefix_cache(self) -> None:
        for lane in self._lanes:
            lane.command.reset_prefix_cache = True
            lane.prefixes.clear()

    def pause(self) -> None:
        """Take every request back. Each goes on from where it was, once `paused` is cleared."""
        self.paused = True
        for ticket in reversed(self._tickets.values()):
            if ticket.replica is not None:
                self._withdraw(ticket)
                ticket.moves += 1
                if not ticket.suspect:
                    self._queue_first(ticket)

    def hold(self, holding: Holding) -> None:
        """No replica gets a request until it has confirmed this. None may have one now."""
        assert self.queued == len(self)
        self.holding = holding
        for lane in self._lanes:
            lane.prefixes.clear()

    def confirm(self, replica: int, number: int) -> None:
        self._lanes[replica].held = number

    def is_changing(self, replica: int) -> bool:
        lane = self._lanes[replica]
        return lane.open and lane.held != self.holding.number

    @property
    def settled(self) -> bool:
        """Whether every replica that serves has confirmed `holding`."""
        return not any(map(self.is_changing, range(len(self._lanes))))

    def _takes_requests(self, lane: Lane) -> bool:
        return lane.open and not (
            self.paused or self.holding.asleep or self.is_changing(lane.index)
        )

    def commands(self) -> Iterator[tuple[int, Command]]:
        """Hand out what has waited longest, and say what each replica must be told."""
        if self._suspects or self._court is not None:
            self._try_suspects()
        if self._queue or len(self._lanes) > 1:
            lanes = [
                lane
                for lane in self._lanes
                if self._takes_requests(lane) and lane.index != self._court
            ]
            if lanes:
                self._hand_out(Shares(lanes))
        for index, lane in enumerate(self._lanes):
            command = lane.command
            if lane.stalled != self.stalled:
                lane.stalled = command.stalled = self.stalled
            if lane.holding != self.holding.number:
                lane.holding, command.holding = self.holding.number, self.holding
            news = command.add or command.abort or command.reset_prefix_cache or command.holding
            if lane.open and (news or command.stalled is not None):
                lane.command = Command()
                yield index, command

    def deliver(self, updates: Iterable[Update]) -> tuple[list[Update], bool]:
        """Record a replica's updates. Returns those that are new and wanted, and whether none was
        missing before them. If one was, the replica's requests must be reclaimed."""
        wanted, in_order = [], True
        for sent in updates:
            if (ticket := self._tickets.get(sent.request)) is None:
                continue
            request = ticket.request
            # A repeat does no harm. A request that has moved gets some from both of its replicas.
            repeated = request.prompt_scored + len(request.output) - sent.offset
            in_order &= repeated >= 0
            update = _without_first(repeated, sent) if repeated > 0 else sent
            if update is None or repeated < 0:
                continue
            wanted.append(update)
            for score in update.scores:
                request.output.append(score.token)
            request.prompt_scored += len(update.prompt_scores)
            if update.finish_reason and ticket.moves:
                self.abort(request.id)  # It may have ended on the replica that it left.
            elif update.finish_reason:
                self._forget(ticket)
            elif ticket.strikes:
                self._suspects.clear(ticket)
        return wanted, in_order

    def open(self, replica: int, limits: Limits, pace: float = 1.0) -> None:
        """`pace` is the time that the replica takes for a step that all have been timed on."""
        lane = self._lanes[replica]
        lane.open, lane.places, lane.pace = True, limits.max_requests, pace
        lane.caches_prefixes = limits.prefix_caching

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
        lane, self._lanes[replica] = self._lanes[replica], Lane(replica)
        tickets = [ticket for _, ticket in sorted(lane.tickets.items())]
        among = lane.tickets.keys() if blamed is None else set(blamed)
        step = [ticket for ticket in tickets if ticket.request.id in among]
        verdict = Verdict(narrowed=any(ticket.suspect for ticket in step))
        if not self._suspects or self._court is None:
            self._court = replica  # It comes back empty, and the other replicas go on serving.
        left = len(among) - len(step)
        verdict.culprit = self._suspects.crashed(step, self._court == replica, left)
        verdict.set_aside = self._court != replica and any(ticket.suspect for ticket in step)
        verdict.last_try = self._court == replica and self._suspects.last_try
        for ticket in reversed(tickets):
            ticket.replica = None
            if not ticket.suspect:
                self._queue_first(ticket)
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
        self._queue.remove(request)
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
        if self._court is not None and self._takes_requests(self._lanes[self._court]):
            for ticket in self._suspects.on_trial:
                if ticket.replica is None:
                    self._assign(ticket, self._court)

    def _hand_out(self, shares: Shares) -> None:
        for ticket in reversed(list(shares.to_move(len(self._queue)))):
            self._withdraw(ticket)
            ticket.moves += 1
            self._queue_first(ticket)
        while self._queue and (lanes := shares.with_room()):
            ticket, lane = self._queue.take(), lanes[0]
            if ticket.request.group == AUDITS:
                lane = shares.for_audit(ticket.avoid)
            elif len(self._lanes) > 1:
                caching = any(each.caches_prefixes for each in lanes)
                prefixes = prefixes_of(ticket.request) if caching else []
                lane = shares.cheapest(lanes, prefixes)
                lane.remember(prefixes)
            self._assign(ticket, lane.index)

    def _queue_first(self, ticket: Ticket) -> None:
        self._queue.add(ticket.request.id, ticket, ticket.request.priority, first=True)

    def _withdraw(self, ticket: Ticket) -> None:
        if ticket.replica is not None:
            lane, ticket.replica = self._lanes[ticket.replica], None
            lane.command.abort.append(ticket.request.id)
            del lane.tickets[ticket.request.id]

    def _assign(self, ticket: Ticket, replica: int) -> None:
        lane, ticket.replica = self._lanes[replica], replica
        lane.tickets[ticket.request.id] = ticket
        lane.command.add.append(ticket.request)
        if ticket.request.sampling.grammar and not lane.has_lexicon:
            lane.command.lexicon, lane.has_lexicon = self.lexicon, True


def _without_first(count: int, update: Update) -> Update | None:
    """What is left of an update whose first `count` scores have been delivered."""
    answered = max(0, count - len(update.prompt_scores))
    rest = replace(
        update,
        offset=update.offset + count,
        prompt_scores=update.prompt_scores[count:],
        scores=update.scores[answered:],
        complete=update.complete[answered:],
    )
    ends_here = update.finish_reason and answered == len(update.scores)
    return rest if rest.prompt_scores or rest.scores or ends_here else None
