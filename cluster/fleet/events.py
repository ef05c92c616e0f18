"""What recovery is told, and what it asks for in return."""

from dataclasses import dataclass
from typing import TypeAlias

from lockstep.cluster.replica.launch import Diagnosis, Launched, Order, StartFailure
from lockstep.cluster.replica.wire import Check, Command, Fault, Report
from lockstep.scheduler.messages import Score, Update


@dataclass(slots=True)
class Reported:
    """A driver's report of a step, or of a fault among its ranks."""

    replica: int
    report: Report


@dataclass(slots=True)
class Disconnected:
    """The driver itself died, froze or was cut off."""

    replica: int
    fault: Fault


@dataclass(slots=True)
class Started:
    replica: int
    group: Launched


@dataclass(slots=True)
class StartFailed:
    replica: int
    failure: StartFailure


@dataclass(slots=True)
class Stopped:
    replica: int
    group: str
    diagnosis: Diagnosis


@dataclass(slots=True)
class Scouted:
    """Whether there is room for more ranks, as there is when a host has joined."""

    replica: int
    has_room: bool


@dataclass(slots=True)
class Readmitted:
    """The operator vouches for a host."""

    node: str


@dataclass(slots=True)
class Submitted:
    """The router has been given requests, or told to abort some."""


@dataclass(slots=True)
class Updated:
    """The router's `holding` has other weights, with which every later order is carried out."""


@dataclass(slots=True)
class Audited:
    """An answer came out otherwise when it was computed again."""

    check: Check
    subject: str  # for messages
    witnesses: list[tuple[str, Score]]  # the group that answered and the one that audited


@dataclass(slots=True)
class Tick:
    """Time has passed, and no driver's reports are left unread for long."""


Event: TypeAlias = (
    Reported
    | Disconnected
    | Started
    | StartFailed
    | Stopped
    | Scouted
    | Readmitted
    | Submitted
    | Updated
    | Audited
    | Tick
)


@dataclass(slots=True)
class Start:
    """To be answered by `Started` or `StartFailed`."""

    replica: int
    order: Order


@dataclass(slots=True)
class Serve:
    """From now on, the replica's commands go to this group and its reports come from it."""

    replica: int
    group: Launched


@dataclass(slots=True)
class Stop:
    """Hear no more from the group, and end it. To be answered by `Stopped`."""

    replica: int
    group: str
    diagnose: bool


@dataclass(slots=True)
class Scout:
    """To be answered by `Scouted`."""

    replica: int
    ranks: int
    avoid: frozenset[str]


@dataclass(slots=True)
class Send:
    replica: int
    command: Command


@dataclass(slots=True)
class Deliver:
    """For the engine's clients, so these name no host."""

    updates: list[Update]


@dataclass(slots=True)
class Log:
    text: str


@dataclass(slots=True)
class GiveUp:
    """The last action that there will be."""

    error: Exception


Action: TypeAlias = Start | Serve | Stop | Scout | Send | Deliver | Log | GiveUp
