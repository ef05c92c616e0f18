"""The hosts that new groups stay away from, and why."""

from collections import Counter
from collections.abc import Iterable

from lockstep.cluster.fleet.status import AvoidedHost, HostCode

_FIRST_REST, _LONGEST_REST = 10.0, 600.0


def doubling(first: float, times: int, most: float) -> float:
    return min(first * 2.0 ** min(times, 30), most)


class Hosts:
    def __init__(self) -> None:
        self.avoided: dict[str, AvoidedHost] = {}  # by node
        self._until: dict[str, float] = {}
        self._failures: Counter[str] = Counter()  # starts in a row

    def nodes(self, *codes: HostCode) -> frozenset[str]:
        """Those avoided for any of these reasons, or by default for any at all."""
        return frozenset(n for n, host in self.avoided.items() if not codes or host.code in codes)

    def ban(self, host: AvoidedHost) -> None:
        """Until the operator readmits it."""
        if host.node not in self.nodes("unfit"):
            self.avoided[host.node] = host
            self._until.pop(host.node, None)

    def failed(self, host: AvoidedHost, now: float, at_once: bool) -> None:
        """A start failed there. One failure may be chance; after more, it rests ever longer."""
        self._failures[host.node] += 1
        failures = self._failures[host.node]
        if (at_once or failures > 1) and host.node not in self.nodes("wrong", "unfit"):
            self.avoided[host.node] = host
            self._until[host.node] = now + doubling(_FIRST_REST, failures - 1, _LONGEST_REST)

    def served(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self._failures.pop(node, None)
            if self._until.pop(node, None):
                del self.avoided[node]

    def readmit(self, node: str) -> None:
        self.served([node])
        self.avoided.pop(node, None)

    def end_rests(self, now: float) -> None:
        for node in [node for node, until in self._until.items() if until <= now]:
            del self._until[node], self.avoided[node]
