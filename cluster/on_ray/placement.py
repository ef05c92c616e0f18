"""Finds room for a replica's ranks on a Ray cluster."""

import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from lockstep.cluster.on_ray.neighbours import ACCELERATOR, Neighbours, Node, bundle_of, slots
from lockstep.cluster.replica.blueprint import Blueprint
from lockstep.cluster.replica.launch import Order, StartError, StartFailure

logger = logging.getLogger("lockstep")

_QUIET_SECONDS = 5
_PROBE_SECONDS = 2.0
_BRIEF_SECONDS = 2.0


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


def _ids(nodes: list[Node]) -> set[str]:
    return {node["NodeID"] for node in nodes}


def _listing(resources: dict[str, float]) -> str:
    counted = {
        name: amount for name, amount in resources.items() if not name.startswith(ACCELERATOR)
    }
    return " and ".join(f"{amount:g} {name}" for name, amount in counted.items())


class Placer:
    """One look at the cluster."""

    def __init__(self, blueprint: Blueprint, avoid: frozenset[str]) -> None:
        self._kind, self._bundle = blueprint.settings, bundle_of(blueprint.settings)
        nodes = [node for node in ray.nodes() if node["Alive"]]
        # A new deployment trusts Ray. One that has lost a replica has reason not to.
        usable = reachable(nodes) if blueprint.pinned else nodes
        self.nodes = [node for node in usable if node["NodeID"] not in avoid]
        self._avoided = _ids(nodes) - _ids(self.nodes)
        self.neighbours = Neighbours(blueprint, self.nodes)

    def reserve(
        self, ranks: int, wait: float, closed: Callable[[], bool], spare: Set[str] = frozenset()
    ) -> PlacementGroup | None:
        """While this waits, the autoscaler sees the demand. It leaves out the nodes to `spare`."""
        options: dict[str, Any] = {"strategy": self._kind.placement.upper()}
        if avoided := ",".join(sorted(self._avoided | spare)):
            options["bundle_label_selector"] = [{"ray.io/node-id": f"!in({avoided})"}] * ranks
        group = placement_group([self._bundle] * ranks, **options)
        ready, waited, deadline = False, 0, time.monotonic() + wait
        try:
            while not ready and not closed() and time.monotonic() < deadline:
                if waited == _QUIET_SECONDS:
                    logger.warning("waiting up to %g s for room for %s", wait, self._wish(ranks))
                ready, waited = group.wait(1), waited + 1
        finally:
            if not ready:
                remove_placement_group(group)
        return group if ready else None

    def place(self, order: Order, closed: Callable[[], bool]) -> PlacementGroup:
        """The first of the order's sizes that finds room in time."""
        wanted, wait = order.sizes[0], order.wait
        # First without the hosts that another kind of replica cannot do without so easily.
        suitable = [node for node in self.nodes if slots(node, self._kind)]
        uncontested = self.neighbours.uncontested(self._kind)
        spare = _ids(suitable) - _ids(uncontested)
        worth_a_try = spare and wanted <= self._slots(uncontested)
        if worth_a_try and (group := self.reserve(wanted, _BRIEF_SECONDS, closed, spare)):
            return group
        sizes = [size for size in order.sizes if size <= self._slots(suitable)]
        sizes = sizes or [wanted] * order.patient
        for ranks in sizes:
            if group := self.reserve(ranks, wait if ranks == sizes[0] else _BRIEF_SECONDS, closed):
                return group
        message = f"no room after {wait:g} s for {self._wish(wanted)}: {self._stock()}"
        raise StartError(StartFailure("no_room", message))

    def _slots(self, nodes: list[Node]) -> int:
        return sum(slots(node, self._kind) for node in nodes)

    def _wish(self, ranks: int) -> str:
        model = self._kind.accelerator_type
        wish = f"{ranks} ranks of {_listing(self._bundle)} each"
        return f"{wish}, with accelerator_type {model}" if model else wish

    def _stock(self) -> str:
        totals = {
            name: sum(n["Resources"].get(name, 0) for n in self.nodes) for name in self._bundle
        }
        free = ray.available_resources()
        unused = {name: min(free.get(name, 0), totals[name]) for name in self._bundle}
        stock = (
            f"the cluster has {len(self.nodes)} usable hosts with {_listing(totals)}, of which "
            f"{_listing(unused)} are free"
        )
        if not self._kind.accelerator_type:
            return stock
        gpus: Counter[str] = Counter()
        for node in self.nodes:
            for name in node["Resources"]:
                if name.startswith(ACCELERATOR):
                    gpus[name.removeprefix(ACCELERATOR)] += node["Resources"].get("GPU", 0)
        return f"{stock}; by accelerator_type it has {_listing(dict(gpus)) or 'none'}"
