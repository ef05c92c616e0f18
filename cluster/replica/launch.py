"""Asking for a group of ranks, and what comes of it. All of it is plain data."""

from traceback import format_exception
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from lockstep.cluster import errors
from lockstep.cluster.errors import RankAnswer
from lockstep.cluster.replica.blueprint import Blueprint, Endpoint, Host, Profile
from lockstep.cluster.replica.wire import Check
from lockstep.workers.startup.sizing import DoesNotFitError


class Order(Struct, frozen=True):
    sizes: list[int]  # numbers of ranks, of which the first that finds room is taken
    wait: float  # seconds, for room
    avoid: frozenset[str] = frozenset()  # nodes
    patient: bool = True  # Wait even if the cluster is too small, since it may grow.
    checks: list[Check] = []  # for the group to compute once it has loaded
    stage_seconds: float | None = None  # the most that any one phase of the start may take


class Launched(Struct, frozen=True, tag=True):
    id: str
    endpoint: Endpoint
    profile: Profile
    driver: Host
    ranks: list[Host]
    answers: list[list[RankAnswer]] = []  # for each check, every rank's
    pace: float = 1.0  # the seconds that its trial step took, where speeds may differ
    borders: list[int] = []  # in a pipeline, the first layer of each stage but the first

    @property
    def width(self) -> int:
        """The ranks of each stage. They are numbered stage by stage."""
        return len(self.ranks) // (len(self.borders) + 1)

    def border_after(self, rank: int) -> int | None:
        return [*self.borders, None][rank // self.width]

    @property
    def stages(self) -> list[slice]:
        return [slice(at, at + self.width) for at in range(0, len(self.ranks), self.width)]

    @property
    def nodes(self) -> set[str]:
        return {host.node for host in self.ranks}


StartCode: TypeAlias = Literal[
    "no_room",
    "too_small",  # a rank has too little memory at this size
    "no_model",  # a host cannot find or read the model
    "refused",  # a host lacks something else, or has another version or other weights
    "unfit",  # a host failed the test of its kernels
    "lost",  # a process or a host went away
    "late",
    "failed",  # an exception that nobody foresaw
    "ray_ended",
]

_ERRORS: dict[StartCode, type[Exception]] = {
    "no_room": errors.NoCapacityError,
    "too_small": DoesNotFitError,
    "no_model": errors.HostModelError,
    "refused": errors.HostRefusedError,
    "unfit": errors.HostRefusedError,
    "lost": errors.RankLostError,
    "late": errors.ClusterError,
    "failed": errors.ClusterError,
    "ray_ended": errors.RayEndedError,
}


class StartFailure(Struct, frozen=True, tag=True):
    code: StartCode
    message: str
    hosts: dict[str, str] = {}  # the names of those that may be the cause, by node
    ranks: int = 0  # how many had found room
    traceback: str = ""

    @staticmethod
    def unforeseen(error: Exception) -> "StartFailure":
        message = f"could not start the ranks: {type(error).__name__}: {error}"
        return StartFailure("failed", message, traceback="".join(format_exception(error)).rstrip())

    def error(self) -> Exception:
        error = _ERRORS[self.code](self.message)
        if self.traceback:
            error.add_note(self.traceback)
        return error


class StartError(Exception):
    """Ends a start from within a launcher, which returns the `failure`."""

    def __init__(self, failure: StartFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Diagnosis(Struct, frozen=True, tag=True):
    unreachable: list[str] = []  # hosts
    died: bool = False  # whether a process ended, rather than fell silent


class Launcher(Protocol):
    """Starts and ends groups on a Ray cluster. Any thread may call it."""

    hosts_can_join: bool

    def start(self, blueprint: Blueprint, order: Order) -> Launched | StartFailure: ...

    def stop(self, group: str, diagnose: bool) -> Diagnosis: ...

    def has_room(self, blueprint: Blueprint, ranks: int, avoid: frozenset[str]) -> bool: ...

    def own_address(self, interface: str | None) -> str:
        """Where its hosts reach this process."""

    def publish(self, status: bytes) -> list[str]:
        """Offer the state to `lockstep status`, without waiting. Returns nodes to readmit."""

    def close(self) -> None: ...
