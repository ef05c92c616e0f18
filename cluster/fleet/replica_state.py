"""What recovery knows of one replica."""

from dataclasses import dataclass, field

from lockstep.cluster.fleet.disputes import Case
from lockstep.cluster.fleet.inquiries import Inquiry
from lockstep.cluster.fleet.status import ReplicaStatus, State
from lockstep.cluster.kinds import size_of
from lockstep.cluster.replica.launch import Launched, Order
from lockstep.cluster.replica.wire import Fault, Load
from lockstep.cluster.settings import Settings


@dataclass
class Search:
    """The way to its next group. It begins afresh when one serves."""

    attempt: int = 0  # its place among the attempts
    passes: int = 0  # how often it has gone through them, or met a failure
    least: int = 1  # Fewer ranks did not fit.
    timeouts: int = 0
    growing: bool = False  # A smaller group was stopped to make way.
    doubted: list[str] = field(default_factory=list)  # nodes, to be left out if there is a choice
    told: set[str] = field(default_factory=set)  # setbacks that are in the log


@dataclass
class ReplicaState:
    index: int
    kind: Settings
    # What is under way. At most one group starts at a time, also beside one that serves.
    starting: Order | None
    cases: list[Case]  # of the order's checks
    inquiries: list[Inquiry] = field(default_factory=list)  # of its further checks
    allowed: frozenset[str] = frozenset()  # wrong hosts that the order takes as a last resort
    outdated: bool = False  # The weights have been updated since the order was given.
    ready: Launched | None = None  # It serves as soon as nothing is stopping.
    stopping: dict[str, Fault | None] = field(default_factory=dict)  # by group
    scouting: bool = False
    not_before: float = 0.0  # for the next start, or look for room
    search: Search = field(default_factory=Search)
    regrowths: int = 0  # tried since it last had its full size

    group: Launched | None = None  # the one that serves
    last_resort: bool = False  # whether the latest group has such hosts
    last_nodes: list[str] = field(default_factory=list)  # by rank, of the latest that served
    load: Load = field(default_factory=Load)
    reports: int = 0
    due: float | None = None  # While it has requests, its driver must report by then.
    busy_until: float = 0.0  # The allowance for the step that its driver last announced ends then.

    restarts: int = 0
    faults_in_a_row: int = 0  # with no token from any replica between them

    @property
    def size(self) -> int:
        """The ranks that it should have."""
        return size_of(self.kind)

    @property
    def silence(self) -> float:
        """A driver gives a small step twice step_timeout at most, and then says that it is late."""
        return 2 * self.kind.step_timeout + self.kind.heartbeat_timeout

    def status(self, requests: int, stopped: bool) -> ReplicaStatus:
        group = None if stopped else self.group
        state: State = "stopped" if stopped else "serving" if group else "recovering"
        kind = self.kind
        sizes = kind.tensor_parallel_size, kind.pipeline_parallel_size
        declared = kind.device, kind.accelerator_type, *sizes
        if group is None:
            return ReplicaStatus(state, None, [], requests, 0, 0.0, self.restarts, *declared)
        running, usage = self.load.running, self.load.pages_used / group.profile.limits.pages
        shares = self.load.shares(group.profile.limits)
        return ReplicaStatus(
            state,
            group.driver,
            group.ranks,
            requests,
            running,
            usage,
            self.restarts,
            *declared,
            shares,
        )
