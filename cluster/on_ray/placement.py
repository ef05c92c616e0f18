"""Finds room for a replica's ranks on a Ray cluster."""

import logging
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from lockstep.cluster.replica.blueprint import Blueprint
from lockstep.cluster.replica.launch import Order, StartError, StartFailure

Node: TypeAlias = dict[str, Any]

logger = logging.getLogger("lockstep")

_QUIET_SECONDS = 5
_PROBE_SECONDS = 2.0
_SMALLER_SECONDS = 2.0


def _bundle(blueprint: Blueprint) -> dict[str, float]:
    gpu = {"GPU": 1.0} if blueprint.setup.device == "cuda" else {}
    return {
        "CPU": blueprint.settings.cpus_per_rank or 1.0,
        **gpu,
        **(blueprint.settings.resources_per_rank or {}),
    }


def _answers(node: Node) -> bool:
    try:
        address = node["NodeManagerAddress"], node["NodeManagerPort"]
        socket.create_connection(address, _PROBE_SECONDS).close()
    except OSError:
        return False
    return True


def reachable(nodes: list[Node]) -> list[Node]:
    """Ray lists a host that is cut off as alive for another minute, so ask each one."""
    with ThreadPoolExecutor(32) as pool:
        return [node for node, up in zip(nodes, pool.map(_answers, nodes), strict=True) if up]


def _slots(node: Node, bundle: dict[str, float]) -> int:
    return min(int(node["Resources"].get(name, 0) / need + 1e-9) for name, need in bundle.items())


def _listing(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


class Placer:
    """One look at the cluster."""

    def __init__(self, blueprint: Blueprint, avoid: frozenset[str]) -> None:
        self._blueprint, self._bundle = blueprint, _bundle(blueprint)
        nodes = [node for node in ray.nodes() if node["Alive"]]
        # A new deployment trusts Ray. One that has lost a replica has reason not to.
        usable = reachable(nodes) if blueprint.pinned else nodes
        self.nodes = [node for node in usable if node["NodeID"] not in avoid]
        self._avoided = {n["NodeID"] for n in nodes} - {n["NodeID"] for n in self.nodes}
        slots = [_slots(node, self._bundle) for node in self.nodes]
        self.slots, self.hosts_with_room = sum(slots), len(slots) - slots.count(0)

    def reserve(self, ranks: int, wait: float, closed: Callable[[], bool]) -> PlacementGroup | None:
        """While this waits, the autoscaler sees the demand."""
        selector = {"ray.io/node-id": f"!in({','.join(sorted(self._avoided))})"}
        options: dict[str, Any] = {"strategy": self._blueprint.settings.placement.upper()}
        if self._avoided:
            options["bundle_label_selector"] = [selector] * ranks
        group = placement_group([self._bundle] * ranks, **options)
        ready, waited, deadline = False, 0, time.monotonic() + wait
        try:
            while not ready and not closed() and time.monotonic() < deadline:
                if waited == _QUIET_SECONDS:
                    message = "waiting up to %g s for room for %d ranks of %s each"
                    logger.warning(message, wait, ranks, _listing(self._bundle))
                ready, waited = group.wait(1), waited + 1
        finally:
            if not ready:
                remove_placement_group(group)
        return group if ready else None

    def place(self, order: Order, closed: Callable[[], bool]) -> PlacementGroup:
        """The first of the order's sizes that finds room in time."""
        wanted, wait = order.sizes[0], order.wait
        sizes = [size for size in order.sizes if size <= self.slots] or [wanted] * order.patient
        for ranks in sizes:
            if group := self.reserve(
                ranks, wait if ranks == sizes[0] else _SMALLER_SECONDS, closed
            ):
                return group
        totals: Counter[str] = Counter()
        for node in self.nodes:
            totals.update({name: node["Resources"].get(name, 0) for name in self._bundle})
        free = ray.available_resources()
        unused = {name: min(free.get(name, 0), totals[name]) for name in self._bundle}
        message = (
            f"no room after {wait:g} s for {wanted} ranks of {_listing(self._bundle)} each: the "
            f"cluster has {len(self.nodes)} usable hosts with "
            f"{_listing({name: totals[name] for name in self._bundle})}, of which "
            f"{_listing(unused)} are free"
        )
        raise StartError(StartFailure("no_room", message))
