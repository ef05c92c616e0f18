"""Whose turn it is. A group is what one client asked for at once, such as a request's samples."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from lockstep.scheduler.request_state import RequestState

_LARGE = 8  # A group with fewer running is never preempted to let another in.


@dataclass(slots=True)
class Group:
    waiting: OrderedDict[int, RequestState] = field(default_factory=OrderedDict)
    running: dict[int, RequestState] = field(default_factory=dict)  # oldest first
    allowance: int = 0  # tokens that it may still take of this step

    @property
    def next(self) -> RequestState:
        return next(iter(self.waiting.values()))

    @property
    def wants(self) -> int:
        """The tokens that it could compute now, with one for each request that waits."""
        known = sum(len(state.tokens) - state.computed for state in self.running.values())
        return known + len(self.waiting)


class Groups:
    """Within a group, requests start in order of arrival."""

    def __init__(self) -> None:
        self._groups: dict[int, Group] = {}
        self.stalled: frozenset[int] = frozenset()
        """Groups whose clients have stopped reading."""

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups.values())

    def of(self, state: RequestState) -> Group:
        return self._groups[state.request.group]

    def add(self, state: RequestState) -> None:
        self._groups.setdefault(state.request.group, Group()).waiting[state.request.id] = state

    def remove(self, state: RequestState) -> None:
        """Forget a request that is not running."""
        group = self.of(state)
        group.waiting.pop(state.request.id, None)
        if not group.waiting and not group.running:
            del self._groups[state.request.group]

    def allow(self, budget: int, share: int | None) -> None:
        """Set each group's allowance for a step, so that large ones do not slow the smallest much.

        Each may take as many tokens as the smallest wants. The larger ones divide `share` more
        between them, and one more for each that does not want it, since its steps are long anyway.

        Stalled groups get nothing while others run, unless one of those still needs a place.
        """
        served = [group for id, group in self._groups.items() if id not in self.stalled]
        if not (served and all(group.running for group in served)):
            served = list(self)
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

    def in_turn(self) -> Group | None:
        """Of those that could start a request, the oldest with the fewest running."""
        ready = (g for g in self if g.waiting and g.allowance > 0 and not g.next.awaits_mask)
        return min(ready, key=lambda group: len(group.running), default=None)

    def yielding_to(self, group: Group, places: int) -> RequestState | None:
        """The youngest request of the largest group, if that is far larger than `group`."""
        largest = max((other.running for other in self), key=len)
        if len(largest) < max(2 * (len(group.running) + 1), min(_LARGE, places)):
            return None
        return next(reversed(largest.values()))
