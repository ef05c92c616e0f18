"""Finds room for a replica's ranks on a Ray cluster."""

import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from lockstep.cluster.kinds import shapes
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


def _times(bundle: dict[str, float], ranks: int) -> dict[str, float]:
    """Ray cuts amounts off at four decimals, so a fraction must not fall just short."""
    return {
        name: need * ranks + 1e-9 * (ranks > 1 and need % 1 > 0) for name, need in bundle.items()
    }


def bundle_sizes(ranks: int, stages: int, room: list[int]) -> list[int]:
    """A bundle for each stage that hosts with such `room` can hold, and for each other rank."""
    width = ranks // stages
    whole = min(stages, sum(each // width for each in room)) if stages > 1 else 0
    return [width] * whole + [1] * (ranks - whole * width)


def by_stage(nodes: list[str], width: int) -> list[int]:
    """An order of these places in which as many stages as possible have one node."""
    whole, rest = [], []
    for node in dict.fromkeys(nodes):
        own = [at for at, each in enumerate(nodes) if each == node]
        whole += own[: len(own) - len(own) % width]
        rest += own[len(own) - len(own) % width :]
    return whole + rest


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
        self,
        sizes: list[int],
        wait: float,
        closed: Callable[[], bool],
        spare: Set[str] = frozenset(),
    ) -> PlacementGroup | None:
        """A bundle for each of these numbers of ranks, on any node but those to `spare`.

        While this waits, the autoscaler sees the demand.
        """
        options: dict[str, Any] = {"strategy": self._kind.placement.upper()}
        if avoided := ",".join(sorted(self._avoided | spare)):
            options["bundle_label_selector"] = [{"ray.io/node-id": f"!in({avoided})"}] * len(sizes)
        group, ranks = (
            placement_group([_times(self._bundle, n) for n in sizes], **options),
            sum(sizes),
        )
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
        bundles = self._bundles(wanted, suitable)
        no_worse = wanted <= self._slots(uncontested) and bundles == self._bundles(
            wanted, uncontested
        )
        if spare and no_worse and (group := self.reserve(bundles, _BRIEF_SECONDS, closed, spare)):
            return group
        sizes = [size for size in order.sizes if size <= self._slots(suitable)]
        sizes = sizes or [wanted] * order.patient
        for ranks in sizes:
            seconds = wait if ranks == sizes[0] else _BRIEF_SECONDS
            if group := self.reserve(self._bundles(ranks, suitable), seconds, closed):
                return group
        message = f"no room after {wait:g} s for {self._wish(wanted)}: {self._stock()}"
        raise StartError(StartFailure("no_room", message))

    def ranks_in(self, group: PlacementGroup) -> tuple[list[int], list[Node]]:
        """Each rank's bundle and node."""
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        placed = placement_group_table(group)["bundles_to_node_id"]
        sizes = [round(bundle["CPU"] / self._bundle["CPU"]) for bundle in group.bundle_specs]
        bundles = [at for at, size in enumerate(sizes) for _ in range(size)]
        if (stages := shapes(self._kind)[len(bundles)]) > 1:
            order = by_stage([placed[at] for at in bundles], len(bundles) // stages)
            bundles = [bundles[at] for at in order]
        return bundles, [nodes[placed[at]] for at in bundles]

    def _bundles(self, ranks: int, nodes: list[Node]) -> list[int]:
        return bundle_sizes(ranks, shapes(self._kind)[ranks], [slots(n, self._kind) for n in nodes])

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
