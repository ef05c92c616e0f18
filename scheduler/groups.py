"""Whose turn it is. A group is what one client asked for at once, such as a request's samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from lockstep.scheduler.line import MOST_OVERTAKEN, Line
from lockstep.scheduler.messages import AUDITS
from lockstep.scheduler.request_state import RequestState

_LARGE = 8  # A group with fewer running is never preempted to let another in.


@dataclass(slots=True)
class Group:
    waiting: Line[RequestState] = field(default_factory=Line)
    running: dict[int, RequestState] = field(default_factory=dict)  # oldest first
    allowance: int = 0  # tokens that it may still take of this step

    @property
    def next(self) -> RequestState:
        return self.waiting.next

    @property
    def wants(self) -> int:
        """The tokens that it could compute now, with one for each request that waits."""
        known = sum(len(state.tokens) - state.computed for state in self.running.values())
        return known + len(self.waiting)


class Groups:
    """Within a group, requests start by priority, and then in order of arrival."""

    def __init__(self) -> None:
        self._groups: dict[int, Group] = {}
        self.stalled: frozenset[int] = frozenset()
        """Groups whose clients have stopped reading."""
        self._overtaken = 0  # starts in a row that priority alone has decided

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups.values())

    def of(self, state: RequestState) -> Group:
        return self._groups[state.request.group]

    def add(self, state: RequestState, first: bool = False) -> None:
        if (request := state.request).group not in self._groups:
            self._groups[request.group] = Group()
        self.of(state).waiting.add(request.id, state, request.priority, first)

    def start(self, group: Group) -> None:
        """Its next request runs."""
        if len(self._groups) > 1:
            self._overtaken = 0 if group is self._choose(fairly=True) else self._overtaken + 1
        state = group.waiting.take()
        group.running[state.request.id] = state

    def remove(self, state: RequestState) -> None:
        """Forget a request that is not running."""
        group = self.of(state)
        group.waiting.remove(state.request.id)
        if not group.waiting and not group.running:
            del self._groups[state.request.group]

    def allow(self, budget: int, share: int | None) -> None:
        """Set each group's allowance for a step, so that large ones do not slow the smallest much.

        Each may take as many tokens as the smallest wants. The larger ones divide `share` more
        between them, and one more for each that does not want it, since its steps are long anyway.

        Stalled groups get nothing while others run, unless one of those still needs a place.
        """
        clients = {id: group for id, group in self._groups.items() if id != AUDITS}
        served = [group for id, group in clients.items() if id not in self.stalled]
        if not (served and all(group.running for group in served)):
            served = list(clients.values())
        allowance = budget
        if share and len(served) > 1:
            wants = [group.wants for group in served if group.running]
            least = min(wants, default=0)
            content = wants.count(least)
            extra = (share + content) // max(len(wants) - content, 1)
            allowance = min(least + extra, math.ceil(budget / 2))
        for group in self:
            group.allowance = 0
        for group in served:
            group.allowance = allowance
        if audits := self._groups.get(AUDITS):
            audits.allowance = min(share or budget, budget) if clients else budget

    def in_turn(self) -> Group | None:
        """Of those whose next request could start, and has the best priority, the oldest with the
        fewest running. Now and then priority does not count, so that nobody starves."""
        return self._choose(fairly=self._overtaken >= MOST_OVERTAKEN)

    def _choose(self, fairly: bool) -> Group | None:
        def order(group: Group) -> tuple[int, int]:
            return 0 if fairly else group.next.request.priority, len(group.running)

        ready = (g for g in self if g.waiting and g.allowance > 0 and not g.next.awaits_mask)
        return min(ready, key=order, default=None)

    def yielding_to(self, group: Group, places: int) -> RequestState | None:
        """The youngest request of the largest group, if that is far larger than `group`."""
        largest = max((other.running for other in self), key=len)
        if len(largest) < max(2 * (len(group.running) + 1), min(_LARGE, places)):
            return None
        youngest = next(reversed(largest.values()))
        return youngest if youngest.request.priority >= group.next.request.priority else None
