"""The latest recoveries, for `lockstep status`."""

from collections import deque

from msgspec.structs import replace

from lockstep.cluster.fleet.status import Regrouping

_KEPT, _LONGEST_CAUSE = 20, 1000


class History:
    def __init__(self) -> None:
        self.now = 0.0
        self._entries: deque[tuple[float, Regrouping]] = deque(maxlen=_KEPT)

    def lost(self, replica: int, cause: str) -> None:
        self._entries.append((self.now, Regrouping(replica, cause[:_LONGEST_CAUSE], 0.0)))

    def back(self, replica: int) -> None:
        for since, entry in self._entries:
            if entry.replica == replica and entry.seconds_taken is None:
                entry.seconds_taken = self.now - since

    def recent(self) -> list[Regrouping]:
        return [replace(entry, seconds_ago=self.now - since) for since, entry in self._entries]
