"""Where, and at what sizes, to try to start a group: the best choice first."""

from collections.abc import Sequence
from typing import NamedTuple

from lockstep.cluster.fleet.hosts import Hosts
from lockstep.cluster.kinds import shapes
from lockstep.cluster.settings import Settings

_BRIEF_SECONDS = 3.0
_ROOM_SECONDS = 8.0  # Ray takes 5 s to end a frozen rank and free its place.


class Attempt(NamedTuple):
    sizes: list[int]
    avoid: frozenset[str]
    wait: float = _ROOM_SECONDS


def attempts(
    kind: Settings, least: int, hosts: Hosts, doubted: Sequence[str], last_resorts: bool
) -> list[Attempt]:
    """No attempt uses an avoided host, but for the `last_resorts` at the end.

    The full size comes first: without all of the `doubted` hosts, without each, and with them.
    Smaller groups follow in the same order.
    """
    stages, avoided = shapes(kind), hosts.nodes(kind.device)
    sizes = [size for size in stages if size >= least]
    found = []
    if doubted:
        without = dict.fromkeys([avoided.union(doubted), *(avoided | {node} for node in doubted)])
        found += [Attempt(sizes[:1], avoid, _BRIEF_SECONDS) for avoid in without]
        if smaller := sizes[1:]:
            found.append(Attempt(sizes[:1], avoided))
            found += [Attempt(smaller, avoid, _BRIEF_SECONDS) for avoid in without]
    found.append(Attempt(sizes, avoided))
    if last_resorts and hosts.nodes(kind.device, "failing"):
        found.append(Attempt(sizes, hosts.nodes(kind.device, "wrong", "unfit")))
    # A host that was wrong may serve only where the rank check would catch it again.
    checked = [size for size in sizes if size > stages[size]]
    if last_resorts and hosts.wrong and checked:
        found.append(Attempt(checked, hosts.nodes(kind.device, "unfit")))
    return found
