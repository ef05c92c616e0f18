"""Holds back a large group's samples, so that a later request does not queue behind them all."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from lockstep.scheduler.messages import Request

_NEVER_HELD = 4  # samples of each group


class Backlog:
    """The router passes on two steps' worth of requests, and queues the rest in order of arrival.

    Large groups get one and a half of those between them, which leaves room for newcomers.
    """

    def __init__(self, step_requests: int) -> None:
        self._step_requests = step_requests
        self._held: dict[int, OrderedDict[int, tuple[Request, str]]] = {}
        self._group_of: dict[int, int] = {}
        self._under_way: Counter[int] = Counter()
        self.held = 0

    def add(self, request: Request, name: str) -> None:
        self._held.setdefault(request.group, OrderedDict())[request.id] = request, name
        self._group_of[request.id] = request.group
        self.held += 1

    def remove(self, request: int) -> None:
        """Forget a sample, whether it was held or under way."""
        if (group := self._group_of.pop(request, None)) is None:
            return
        if request in self._held.get(group, ()):
            del self._held[group][request]
            self.held -= 1
        else:
            self._under_way[group] -= 1
            if not self._under_way[group]:
                del self._under_way[group]

    def due(self) -> Iterator[tuple[Request, str]]:
        """The samples that may start now, each with its request's name."""
        free = 3 * self._step_requests // 2 - (len(self._group_of) - self.held)
        share = max(self._step_requests // (len(self._held) or 1), _NEVER_HELD)
        for group, held in list(self._held.items()):
            while held and self._under_way[group] < (share if free > 0 else _NEVER_HELD):
                self._under_way[group] += 1
                self.held, free = self.held - 1, free - 1
                yield held.popitem(last=False)[1]
            if not held:
                del self._held[group]
