"""What a deployment says of itself."""

from typing import Literal, TypeAlias

from msgspec import Struct

from lockstep.cluster.replica.blueprint import Host

State: TypeAlias = Literal["serving", "recovering", "stopped"]


class ReplicaStatus(Struct):
    state: State
    driver: Host | None
    ranks: list[Host]
    requests: int  # routed to it
    running: int
    kv_usage: float  # from 0 to 1
    restarts: int


class Status(Struct):
    model: str
    tensor_parallel_size: int
    replicas: list[ReplicaStatus]
    queued: int  # not yet routed
    # Counted since the deployment started.
    preemptions: int
    mismatches: int

    @property
    def healthy(self) -> bool:
        return any(replica.state == "serving" for replica in self.replicas)
