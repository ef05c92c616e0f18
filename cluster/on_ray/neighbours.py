"""What each kind of replica needs of a host, and how kinds share the hosts that suit several."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from lockstep.cluster.kinds import ranks_of, size_of
from lockstep.cluster.replica.blueprint import Blueprint, Host
from lockstep.cluster.settings import Settings
from lockstep.workers.worker import Seat

Node: TypeAlias = dict[str, Any]

ACCELERATOR = "accelerator_type:"
"""Ray gives a host with GPUs one of the resource that is this and their model's name."""


def bundle_of(kind: Settings) -> dict[str, float]:
    """What each rank reserves."""
    bundle = {"CPU": kind.cpus_per_rank or 1.0}
    if kind.device == "cuda":
        bundle["GPU"] = 1.0
    if kind.accelerator_type:
        bundle[ACCELERATOR + kind.accelerator_type] = 0.001
    return bundle | (kind.resources_per_rank or {})


def slots(node: Node, kind: Settings) -> int:
    """How many of its ranks the host could hold."""
    has, bundle = node["Resources"], bundle_of(kind)
    return min(int(has.get(name, 0) / need + 1e-9) for name, need in bundle.items())


def _needs_more(other: Settings, kind: Settings) -> bool:
    """As a GPU replica does than a CPU one, and one on H100s than one on any GPU."""
    return bundle_of(other).keys() > bundle_of(kind).keys()


class Neighbours:
    """The kinds of one deployment on the hosts that it may use."""

    def __init__(self, blueprint: Blueprint, nodes: Sequence[Node]) -> None:
        self._own, self._kinds, self._nodes = blueprint.kind, blueprint.kinds, nodes

    def placed_first(self) -> list[int]:
        """The kinds that want some of the same hosts, and have less choice."""
        own = self._kinds[self._own]
        hosts = [node for node in self._nodes if slots(node, own) and len(self._nodes) > 1]
        return [
            at
            for at, other in enumerate(self._kinds)
            if _needs_more(other, own) and any(slots(node, other) for node in hosts)
        ]

    def uncontested(self, kind: Settings) -> list[Node]:
        """The hosts that suit it, and suit no kind that has less choice."""
        others = [other for other in self._kinds if _needs_more(other, kind)]
        return [
            node
            for node in self._nodes
            if slots(node, kind) and not any(slots(node, other) for other in others)
        ]

    def seats(self, hosts: Sequence[Host], nodes: Sequence[Node]) -> list[Seat]:
        """Each rank's part of its host, beside the ranks that are likely to be there too."""
        own, here = self._kinds[self._own], Counter(host.node for host in hosts)
        homes = max(len(self._homes(own)), len(here))
        replicas_here = math.ceil(own.data_parallel_size * len(here) / homes)
        others = [kind for at, kind in enumerate(self._kinds) if at != self._own]
        seats = []
        for host, node in zip(hosts, nodes, strict=True):
            cores = min(host.cores, node["Resources"]["CPU"])
            share_cores = share_memory = here[host.node] * replicas_here
            for other in others:
                ranks = self._likely_ranks(other, node)
                share_memory += ranks if other.device == "cpu" else 0
                if other.device == "cpu" and not other.cpus_per_rank:
                    share_cores += ranks
                else:
                    cores -= ranks * bundle_of(other)["CPU"]
            threads = own.cpus_per_rank or max(1, int(cores) // share_cores)
            seats.append(Seat(math.ceil(threads), share_memory))
        return seats

    def _homes(self, kind: Settings) -> list[Node]:
        """Where its ranks are likely to be."""
        nodes = self.uncontested(kind)
        if sum(slots(node, kind) for node in nodes) >= ranks_of(kind):
            return nodes
        return [node for node in self._nodes if slots(node, kind)]

    def _likely_ranks(self, kind: Settings, node: Node) -> int:
        homes = [home["NodeID"] for home in self._homes(kind)]
        if node["NodeID"] not in homes:
            return 0
        packed = size_of(kind) if kind.placement == "pack" else 1
        return min(slots(node, kind), max(packed, math.ceil(ranks_of(kind) / len(homes))))
