"""The hosts that new groups stay away from, and why.

A host whose GPUs do not start may still serve on its CPUs, so each device has its own record of it.
A host that computed wrongly is avoided on every device, since its memory may be the cause.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from lockstep.cluster.fleet.status import AvoidedHost, HostCode

_FIRST_REST, _LONGEST_REST = 10.0, 600.0

_Key: TypeAlias = tuple[str, str]  # a node and a device


def doubling(first: float, times: int, most: float) -> float:
    return min(first * 2.0 ** min(times, 30), most)


class Hosts:
    def __init__(self) -> None:
        self.avoided: dict[_Key, AvoidedHost] = {}
        self._until: dict[_Key, float] = {}
        self._failures: Counter[_Key] = Counter()  # starts in a row

    @property
    def wrong(self) -> frozenset[str]:
        return frozenset(host.node for host in self.avoided.values() if host.code == "wrong")

    def nodes(self, device: str, *codes: HostCode) -> frozenset[str]:
        """Those that the device avoids for any of these reasons, or by default for any at all."""
        return frozenset(
            host.node
            for host in self.avoided.values()
            if (host.device == device or host.code == "wrong") and (not codes or host.code in codes)
        )

    def ban(self, host: AvoidedHost) -> None:
        """Until the operator readmits it."""
        if host.node not in self.nodes(host.device, "unfit"):
            self.avoided[host.node, host.device] = host
            self._until.pop((host.node, host.device), None)

    def failed(self, host: AvoidedHost, now: float, at_once: bool) -> None:
        """A start failed there. One failure may be chance; after more, it rests ever longer."""
        key = host.node, host.device
        self._failures[key] += 1
        failures = self._failures[key]
        if (at_once or failures > 1) and host.node not in self.nodes(host.device, "wrong", "unfit"):
            self.avoided[key] = host
            self._until[key] = now + doubling(_FIRST_REST, failures - 1, _LONGEST_REST)

    def served(self, nodes: Iterable[str], device: str) -> None:
        for node in nodes:
            self._failures.pop((node, device), None)
            if self._until.pop((node, device), None):
                del self.avoided[node, device]

    def readmit(self, node: str) -> None:
        for records in (self.avoided, self._until, self._failures):
            for key in [key for key in records if key[0] == node]:
                del records[key]

    def end_rests(self, now: float) -> None:
        for key in [key for key, until in self._until.items() if until <= now]:
            del self._until[key], self.avoided[key]
