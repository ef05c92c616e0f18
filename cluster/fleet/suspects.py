"""Finds the request that crashes its ranks, by bisection.

The requests of a step that crashed get a strike. Those with two, and no progress between, are
suspects. They are tried a half at a time, and a half that crashes is halved again. Any progress
clears a request. The samples of one request stay together, and count as one.
"""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from lockstep.scheduler.messages import Request

_STRIKES_TO_SUSPECT = 2
_LONE_CRASHES_TO_CONVICT = 2  # One could be chance.


class Ticket(Struct, gc=False):
    """A request that the router holds."""

    request: Request
    name: str  # the same for all the samples of one request
    replica: int | None = None
    avoid: int | None = None  # for an audit, the replica that gave the answer
    moves: int = 0  # from a slow replica to a quicker one
    # Since it last advanced:
    strikes: int = 0  # crashes of a step that it was in
    lone_crashes: int = 0  # those in which no other request was

    @property
    def suspect(self) -> bool:
        return self.strikes >= _STRIKES_TO_SUSPECT


class Suspects:
    def __init__(self) -> None:
        self._batches: deque[dict[int, Ticket]] = deque()

    def __bool__(self) -> bool:
        return bool(self._batches)

    @property
    def on_trial(self) -> list[Ticket]:
        """The batch that is running, or is to run next."""
        return list(self._batches[0].values()) if self._batches else []

    @property
    def last_try(self) -> bool:
        return any(t.lone_crashes + 1 >= _LONE_CRASHES_TO_CONVICT for t in self.on_trial)

    def clear(self, ticket: Ticket) -> None:
        """It has advanced, or has left."""
        self._remove(ticket)
        ticket.strikes = ticket.lone_crashes = 0

    def crashed(self, step: Sequence[Ticket], first: bool, left: int) -> str | None:
        """Record a crash, and return the name of the request to blame, if that is now known.

        With `first`, new batches go ahead of the one on trial, which then must not be running.
        `left` counts the step's other requests, which have since moved or been aborted.
        """
        tried = [ticket for ticket in step if ticket.suspect]
        alone = not left and len({ticket.name for ticket in step}) == 1
        accused = tried or step
        for ticket in accused:
            ticket.strikes += 1
            ticket.lone_crashes += alone
        if alone and any(ticket.lone_crashes >= _LONE_CRASHES_TO_CONVICT for ticket in tried):
            return tried[0].name
        by_name: dict[str, list[Ticket]] = {}
        for ticket in accused:
            if ticket.suspect:
                self._remove(ticket)
                by_name.setdefault(ticket.name, []).append(ticket)
        requests, middle = list(by_name.values()), len(by_name) // 2
        for half in filter(None, (requests[middle:], requests[:middle])):
            batch = {ticket.request.id: ticket for samples in half for ticket in samples}
            self._batches.insert(0 if first else len(self._batches), batch)
        return None

    def _remove(self, ticket: Ticket) -> None:
        for batch in self._batches:
            if batch.pop(ticket.request.id, None):
                if not batch:
                    self._batches.remove(batch)
                return
