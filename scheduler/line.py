"""A queue that serves the lowest priority number first, and yet starves nobody."""

from bisect import insort
from collections import OrderedDict
from typing import Generic, TypeVar

_T = TypeVar("_T")

MOST_OVERTAKEN = 7
"""After so many have gone ahead of whoever has waited longest, it is that one's turn."""


class Line(Generic[_T]):
    """With equal priorities, it is first come, first served."""

    def __init__(self) -> None:
        self._all: OrderedDict[int, tuple[_T, int]] = OrderedDict()
        self._by_priority: dict[int, OrderedDict[int, None]] = {}
        self._priorities: list[int] = []
        self._overtaken = 0

    def __len__(self) -> int:
        return len(self._all)

    def add(self, key: int, item: _T, priority: int, first: bool = False) -> None:
        self.remove(key)
        if priority not in self._by_priority:
            self._by_priority[priority] = OrderedDict()
            insort(self._priorities, priority)
        self._all[key], self._by_priority[priority][key] = (item, priority), None
        if first:
            self._all.move_to_end(key, last=False)
            self._by_priority[priority].move_to_end(key, last=False)

    def remove(self, key: int) -> None:
        if (found := self._all.pop(key, None)) is not None:
            del (equals := self._by_priority[found[1]])[key]
            if not equals:
                del self._by_priority[found[1]]
                self._priorities.remove(found[1])

    def _next_key(self) -> int:
        overdue = self._overtaken >= MOST_OVERTAKEN
        return next(iter(self._all if overdue else self._by_priority[self._priorities[0]]))

    @property
    def next(self) -> _T:
        return self._all[self._next_key()][0]

    def take(self) -> _T:
        item, _ = self._all[key := self._next_key()]
        self._overtaken = 0 if key == next(iter(self._all)) else self._overtaken + 1
        self.remove(key)
        return item
