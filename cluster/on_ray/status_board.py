"""Lets other programs on a cluster see its deployments."""

import uuid
from contextlib import suppress
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lockstep.cluster.errors import ClusterError
from lockstep.cluster.fleet.status import Status
from lockstep.cluster.on_ray.joined import join

_NAMESPACE = "lockstep"


class StatusActor:
    status = b""

    def put(self, status: bytes) -> None:
        self.status = status

    def get(self) -> bytes:
        return self.status


class StatusBoard:
    """A named actor beside the engine. It belongs to the job, and goes when the job does."""

    def __init__(self) -> None:
        context = ray.get_runtime_context()
        actor: Any = ray.remote(StatusActor)
        self._actor = actor.options(
            name=f"{context.get_job_id()}-{uuid.uuid4().hex[:6]}",
            namespace=_NAMESPACE,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(context.get_node_id(), soft=True),
        ).remote()

    def publish(self, status: bytes) -> None:
        self._actor.put.remote(status)

    def close(self) -> None:
        ray.kill(self._actor)


def deployments() -> dict[str, Status]:
    found: dict[str, Status] = {}
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    for name in sorted(actor["name"] for actor in actors if actor["namespace"] == _NAMESPACE):
        with suppress(RayError, ValueError):  # It may be ending just now.
            status: Any = ray.get(ray.get_actor(name, _NAMESPACE).get.remote(), timeout=10)
            if status:
                found[name] = msgspec.msgpack.decode(status, type=Status)
    return found


def cluster_status(address: str | None) -> dict[str, Status]:
    try:
        join(address)
    except ClusterError as error:
        raise ClusterError(
            "only a cluster from `ray start` has a status, not an engine in process or on a "
            f"private Ray; --ray-address names one. Lockstep {error}"
        ) from None
    return deployments()
