"""What a deployment says of itself."""

from typing import Literal, TypeAlias

from msgspec import Struct, field

from lockstep.cluster.replica.blueprint import Host

State: TypeAlias = Literal["serving", "recovering", "stopped"]
HostCode: TypeAlias = Literal[
    "wrong",  # it computed other bits than the truth
    "unfit",  # it failed the test of its kernels
    "failing",  # groups do not start on it; it is tried again after a rest
    "suspected",  # it is one of several, of which one computed wrongly
]


class AvoidedHost(Struct, frozen=True):
    node: str  # Ray's id
    host: str
    code: HostCode
    reason: str
    device: str = ""  # on which it was found to be wrong, unfit or failing


class ReplicaStatus(Struct):
    state: State
    driver: Host | None
    ranks: list[Host]
    requests: int  # routed to it
    running: int
    kv_usage: float  # from 0 to 1
    restarts: int
    # As declared. After a loss it may have fewer ranks.
    device: str = ""
    accelerator_type: str | None = None
    tensor_parallel_size: int = 0
    pipeline_parallel_size: int = 1
    kv_usage_by_kind: dict[str, float] = {}  # if the model has several kinds of cache


class Regrouping(Struct):
    """A time that a replica's group was replaced."""

    replica: int
    cause: str
    seconds_ago: float
    seconds_taken: float | None = None  # until it served again, if it does


class AuditCounts(Struct):
    done: int = 0
    failed: int = 0  # among those
    skipped: int = 0


class Status(Struct):
    model: str
    tensor_parallel_size: int  # the largest, if replicas differ
    replicas: list[ReplicaStatus]
    queued: int  # not yet routed
    # Counted since the deployment started.
    preemptions: int
    mismatches: int
    avoided: list[AvoidedHost] = []
    recoveries: list[Regrouping] = []  # the latest, oldest first
    audits: AuditCounts = field(default_factory=AuditCounts)

    @property
    def healthy(self) -> bool:
        return any(replica.state == "serving" for replica in self.replicas)
