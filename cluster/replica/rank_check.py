"""The rank check: ranks must be alike before step 0, and agree about every step."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from lockstep.cluster.errors import HostRefusedError, RankAnswer
from lockstep.cluster.replica.blueprint import Host
from lockstep.cluster.replica.wire import Check, Fault, Faulted, Mismatch
from lockstep.scheduler.messages import Admission, Outcome, Reply, Step
from lockstep.workers.loading.identity import Identity


def check_identities(
    identities: Sequence[Identity],
    hosts: Sequence[Host],
    pinned: Identity | None,
    names: Sequence[str] = (),
) -> None:
    """Name the first host that differs from the pinned identity, or else from most.

    `names` says whose each identity is, if they are not those of one group's ranks.
    """
    places = [f"{name} on {host}" for name, host in zip(names, hosts, strict=False)]
    places = places or [f"rank {rank} on {host}" for rank, host in enumerate(hosts)]
    expected = pinned or Counter(identities).most_common(1)[0][0]
    others = "the deployment has" if pinned else f"{places[identities.index(expected)]} has"
    for place, identity, host in zip(places, identities, hosts, strict=True):
        for field in Identity.__struct_fields__:
            if (own := getattr(identity, field)) != (wanted := getattr(expected, field)):
                raise HostRefusedError(
                    f"{place} would give other bits: its {field.replace('_', ' ')} "
                    f"is {own!s:.16}, and {others} {wanted!s:.16}",
                    host.node,
                )


def agreed_outcomes(
    step: Step,
    replies: Sequence[Reply],
    hosts: Sequence[str],
    admission: Callable[[int], Admission],
) -> list[Outcome]:
    """What every rank made of the step. Raises `Faulted` unless they are as one."""
    for rank, reply in enumerate(replies):
        if reply.step != step.number or len(reply.outcomes) != len(step.chunks):
            message = f"rank {rank} on {hosts[rank]} answered step {step.number} with another step"
            raise Faulted(Fault("failed", message))
    for at, chunk in enumerate(step.chunks if len(replies) > 1 else ()):
        outcomes = [reply.outcomes[at] for reply in replies]
        if outcomes.count(outcomes[0]) != len(outcomes):
            answers = [answer_of(rank, hosts[rank], o) for rank, o in enumerate(outcomes)]
            check = Check(admission(chunk.request), chunk)
            mismatch = Mismatch(step.number, chunk.request, answers, check)
            raise Faulted(Fault("mismatch", mismatch=mismatch))
    return replies[0].outcomes


def answer_of(rank: int, host: str, outcome: Outcome) -> RankAnswer:
    token = outcome.scores[-1].token if outcome.scores else None
    digest = hashlib.sha256(msgspec.msgpack.encode(outcome)).hexdigest()[:16]
    return RankAnswer(rank, host, token, digest)
