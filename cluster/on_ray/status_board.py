"""Lets other programs on a cluster see its deployments, and readmit the hosts that they avoid."""

import logging
import uuid
from collections import deque
from concurrent.futures import Future
from typing import Any

import msgspec
import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lockstep.cluster.errors import ClusterError
from lockstep.cluster.fleet.status import Status
from lockstep.cluster.on_ray.joined import join

logger = logging.getLogger("lockstep")

_NAMESPACE = "lockstep"
_PATIENCE = 10  # seconds


class StatusActor:
    def __init__(self) -> None:
        self._status = b""
        self._readmitted: list[str] = []

    def put(self, status: bytes) -> list[str]:
        """Returns the nodes that have been readmitted since the last time."""
        self._status = status
        readmitted, self._readmitted = self._readmitted, []
        return readmitted

    def get(self) -> bytes:
        return self._status

    def readmit(self, node: str) -> None:
        self._readmitted.append(node)


class StatusBoard:
    """A named actor beside the engine. It belongs to the job, and goes when the job does."""

    def __init__(self) -> None:
        context = ray.get_runtime_context()
        actor: Any = ray.remote(StatusActor)
        self._actor = actor.options(
            name=f"{context.get_job_id()}-{uuid.uuid4().hex[:6]}",
            namespace=_NAMESPACE,
            num_cpus=0,
            # Ray starts an actor that asks for nothing through a random host, even a lost one.
            memory=1,
            max_restarts=-1,
            scheduling_strategy=NodeAffinitySchedulingStrategy(context.get_node_id(), soft=True),
        ).remote()
        self._replies: deque[Future[list[str]]] = deque()

    def publish(self, status: bytes) -> list[str]:
        self._replies.append(self._actor.put.remote(status).future())
        readmitted = []
        while self._replies and self._replies[0].done():
            if not (reply := self._replies.popleft()).exception():
                readmitted += reply.result()
        return readmitted

    def close(self) -> None:
        ray.kill(self._actor)


def deployments() -> dict[str, Status]:
    found: dict[str, Status] = {}
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    for name in sorted(actor["name"] for actor in actors if actor["namespace"] == _NAMESPACE):
        try:
            status: Any = ray.get(ray.get_actor(name, _NAMESPACE).get.remote(), timeout=_PATIENCE)
            if status:
                found[name] = msgspec.msgpack.decode(status, type=Status)
        except GetTimeoutError:
            logger.warning("the deployment %s gave no status within %d s", name, _PATIENCE)
        except (RayError, ValueError):  # It may be ending just now.
            continue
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


def readmit(deployment: str, node: str) -> None:
    """Its engine takes note the next time that it is polled."""
    try:
        ray.get(ray.get_actor(deployment, _NAMESPACE).readmit.remote(node), timeout=_PATIENCE)
    except (RayError, ValueError):
        raise ClusterError(f"the deployment {deployment} no longer answers") from None
