"""The messages between an engine, its drivers and their ranks, other than the steps themselves."""

from typing import Literal

from msgspec import Struct

from lockstep.cluster.errors import RankAnswer
from lockstep.cluster.grammar import Lexicon
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Admission, Chunk, Holding, Reply, Request, Update


class Command(Struct, omit_defaults=True):
    add: list[Request] = []
    abort: list[int] = []  # after those above are added
    reset_prefix_cache: bool = False
    lexicon: Lexicon | None = None  # once, with the first request that has a grammar
    stalled: frozenset[int] | None = None  # all the groups that nobody reads, if that has changed
    holding: Holding | None = None  # after the aborts, which must leave no request


class Load(Struct, array_like=True):
    running: int = 0
    pages_used: int = 0
    preemptions: int = 0
    pages_by_kind: dict[str, int] = {}

    def shares(self, limits: Limits) -> dict[str, float]:
        """Of the cache, for each kind."""
        names = [kind.name for kind in limits.kinds if len(limits.kinds) > 1]
        return {name: self.pages_by_kind.get(name, 0) / limits.pages for name in names}


class Check(Struct):
    """One request's part of a step, with all that any group needs to compute it again."""

    admission: Admission
    chunk: Chunk
    scores_only: bool = False  # Then the outcome has no digests, and is the same on every device.


class Mismatch(Struct):
    step: int
    request: int
    answers: list[RankAnswer]
    check: Check


class Fault(Struct):
    """Why a replica has stopped."""

    code: Literal[
        "lost",  # a process died, froze or was cut off
        "failed",  # it raised an exception
        "late",  # it lives, but its work did not end in time
        "mismatch",  # the ranks disagree
        "garbled",  # a stage got other bits than the one before it sent
        "gap",  # a report or an update never reached the engine
    ]
    message: str = ""
    mismatch: Mismatch | None = None
    traceback: str = ""
    requests: list[int] | None = None  # those of the steps in flight; None if that is not known
    rank: int = 0  # The one at fault. The driver is on rank 0's host.


class Faulted(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


class Report(Struct, array_like=True):
    updates: list[Update]
    load: Load
    fault: Fault | None = None
    number: int = 0  # A driver counts its reports from 0.
    allowance: float = 0.0  # seconds for which a large step may delay the next report
    held: tuple[int, str] | None = None  # the number of a `Holding`, and its `model_result`


class RankMessage(Struct, array_like=True):
    reply: Reply | str | None  # to a step, or a `Holding`'s `model_result`
    error: str = ""
    traceback: str = ""
