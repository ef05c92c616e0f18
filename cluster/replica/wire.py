"""The messages between an engine, its drivers and their ranks, other than the steps themselves."""

from typing import Literal

from msgspec import Struct

from lockstep.cluster.errors import RankAnswer
from lockstep.cluster.grammar import Lexicon
from lockstep.scheduler.messages import Reply, Request, Update


class Command(Struct, omit_defaults=True):
    add: list[Request] = []
    abort: list[int] = []  # after those above are added
    reset_prefix_cache: bool = False
    lexicon: Lexicon | None = None  # once, with the first request that has a grammar


class Load(Struct, array_like=True):
    running: int = 0
    blocks_used: int = 0
    preemptions: int = 0


class Mismatch(Struct):
    step: int
    request: int
    answers: list[RankAnswer]


class Fault(Struct):
    """Why a replica has stopped."""

    kind: Literal["lost", "failed", "late", "mismatch"]
    message: str = ""
    mismatch: Mismatch | None = None
    traceback: str = ""


class Faulted(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


class Report(Struct, array_like=True):
    updates: list[Update]
    load: Load
    fault: Fault | None = None


class RankMessage(Struct, array_like=True):
    reply: Reply | None
    error: str = ""
    traceback: str = ""
