"""The rank check: ranks must be alike before step 0, and agree about every step."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import msgspec

from lockstep.cluster.errors import HostRefusedError, RankAnswer
from lockstep.cluster.replica.blueprint import Host
from lockstep.cluster.replica.wire import Check, Fault, Faulted, Mismatch
from lockstep.scheduler.messages import Outcome, Reply, Step
from lockstep.scheduler.scheduler import Scheduler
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
    if not expected.model_result:  # No group has had an update's weights yet.
        [(usual, _)] = Counter(identity.model_result for identity in identities).most_common(1)
        expected = msgspec.structs.replace(expected, model_result=usual)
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
    step: Step, replies: Sequence[Reply], hosts: Sequence[str], scheduler: Scheduler
) -> list[Outcome]:
    """What the last stage made of the step. Raises `Faulted` unless each stage's ranks are as one,
    and got what the stage before them sent."""
    size, sent = len(replies) // scheduler.limits.stages, 0
    for rank, reply in enumerate(replies):
        first, who = rank - rank % size, f"rank {rank} on {hosts[rank]}"
        if reply.step != step.number or len(reply.outcomes) != len(step.chunks):
            raise Faulted(Fault("failed", f"{who} answered step {step.number} with another step"))
        if reply.received != sent:
            message = f"in step {step.number}, {who} got other bits than the stage before it sent"
            raise Faulted(Fault("garbled", message, rank=rank))
        if rank == first + size - 1:
            _compare(step, replies, range(first, rank + 1), hosts, scheduler)
            sent = replies[first].sent
    return replies[-1].outcomes


def _compare(
    step: Step, replies: Sequence[Reply], stage: range, hosts: Sequence[str], scheduler: Scheduler
) -> None:
    if replies[stage.start : stage.stop].count(replies[stage.start]) == len(stage):
        return
    for at, chunk in enumerate(step.chunks):
        outcomes = [replies[rank].outcomes[at] for rank in stage]
        if outcomes.count(outcomes[0]) != len(stage) and scheduler.counts(step, chunk):
            answers = [answer_of(r, hosts[r], o) for r, o in zip(stage, outcomes, strict=True)]
            check = Check(scheduler.admission(chunk.request), chunk)
            mismatch = Mismatch(step.number, chunk.request, answers, check)
            raise Faulted(Fault("mismatch", mismatch=mismatch))


def answer_of(rank: int, host: str, outcome: Outcome) -> RankAnswer:
    token = outcome.scores[-1].token if outcome.scores else None
    digest = hashlib.sha256(msgspec.msgpack.encode(outcome)).hexdigest()[:16]
    return RankAnswer(rank, host, token, digest)
