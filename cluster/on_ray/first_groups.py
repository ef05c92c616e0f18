"""What a deployment's first groups settle for its whole life: its bits, and its longest request."""

import logging
from collections.abc import Sequence

from msgspec.structs import replace

from lockstep.cluster.kinds import hardware
from lockstep.cluster.replica.blueprint import Blueprint, Profile
from lockstep.cluster.replica.launch import Launched, StartFailure
from lockstep.cluster.replica.rank_check import check_identities

logger = logging.getLogger("lockstep")


def start_error(blueprint: Blueprint, failure: StartFailure) -> Exception:
    """It names the entry of `replicas`, if there are several."""
    if len(blueprint.kinds) > 1:
        entry = f"replicas[{blueprint.kind}] ({hardware(blueprint.settings)})"
        failure = replace(failure, message=f"{entry} cannot start: {failure.message}")
    return failure.error()


def pin(
    blueprints: Sequence[Blueprint], groups: Sequence[Launched]
) -> tuple[Profile, list[Blueprint]]:
    """The profile that limits requests, and each replica's blueprint from now on.

    The smallest cache decides, so that a request fits wherever it may fail over. Every later group
    must give these bits, and hold any request that is accepted now.
    """
    names = [f"replica {at} ({hardware(each.settings)})" for at, each in enumerate(blueprints)]
    profiles, hosts = [group.profile for group in groups], [group.ranks[0] for group in groups]
    check_identities([profile.identity for profile in profiles], hosts, None, names)
    rooms = [min(p.limits.positions, blueprints[0].setup.max_length) for p in profiles]
    smallest = min(profiles, key=lambda profile: profile.limits.positions)
    if len(blueprints[0].kinds) > 1 and min(rooms) < max(rooms):
        logger.warning(
            "%s has the smallest KV cache, so it limits every request to %d tokens",
            *(names[rooms.index(min(rooms))], min(rooms)),
        )
    # A group may be given another's chunk to check, so it needs room for the longest.
    chunk = max(p.limits.token_budget if p.limits.chunked_prefill else min(rooms) for p in profiles)
    pinned = []
    for blueprint in blueprints:
        setup = replace(blueprint.setup, least_room=(min(rooms), chunk))
        pinned.append(replace(blueprint, setup=setup, pinned=smallest.identity))
    return smallest, pinned
