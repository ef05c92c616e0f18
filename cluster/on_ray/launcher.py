"""Starts and ends replicas on the Ray cluster that this process has joined."""

import math
import os
import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lockstep.cluster.errors import ClusterError, HostModelError, HostRefusedError, RankLostError
from lockstep.cluster.on_ray.actors import DriverActor, WorkerActor
from lockstep.cluster.on_ray.joined import KEEP_GPUS_VISIBLE
from lockstep.cluster.on_ray.placement import Node, Placer, reachable
from lockstep.cluster.on_ray.status_board import StatusBoard
from lockstep.cluster.replica.blueprint import Blueprint, Diagnosis, Host, Launched, profile_of
from lockstep.cluster.replica.rank_check import check_identities
from lockstep.workers.sizing import DoesNotFitError
from lockstep.workers.spec import ModelError
from lockstep.workers.worker import Seat

_PASSED_ON = ("HF_", "NCCL_", "LOCKSTEP_ISA")
_DEATH_NOTICE_SECONDS = 1.5
_COLOURS = re.compile(r"\x1b\[\d+m")


@dataclass
class _Replica:
    group: PlacementGroup
    nodes: list[Node]  # of each rank; the driver is beside rank 0
    actors: list[Any] = field(default_factory=list)
    serving: list[Any] = field(default_factory=list)

    def actor(self, kind: type, rank: int) -> Any:
        resources = dict(self.group.bundle_specs[rank]) if kind is WorkerActor else {}
        gpus = resources.pop("GPU", 0)
        actor: Any = ray.remote(kind).options(
            num_gpus=gpus,
            runtime_env={"env_vars": KEEP_GPUS_VISIBLE} if gpus else None,
            num_cpus=resources.pop("CPU", 0),
            resources=resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, rank),
        )
        self.actors.append(actor.remote())
        return self.actors[-1]

    def results(self, calls: Sequence[Any], seconds: float = math.inf) -> list[Any]:
        """Call `i` runs on rank `i`'s host. The first to fail ends the wait, and is named."""
        waiting, deadline = list(calls), time.monotonic() + seconds
        while waiting:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            done, waiting = ray.wait(waiting, timeout=min(left, 3))
            try:
                ray.get(done)
            except RayError as error:
                raise _explain(error, self.nodes[calls.index(done[0]) % len(self.nodes)]) from None
            if not done and (lost := self.unreachable()):
                raise RankLostError(f"{lost[0]} was lost while the ranks started")
        return list(ray.get(list(calls)))

    def unreachable(self) -> list[str]:
        nodes = list({node["NodeID"]: node for node in self.nodes}.values())
        up = reachable(nodes)
        return [_name(node) for node in nodes if node not in up]

    def end(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
        remove_placement_group(self.group)


def _name(node: Node) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _explain(error: RayError, node: Node) -> Exception:
    """What to raise for an actor's failure. An unforeseen one has the traceback as a note."""
    explained = _translate(error, node)
    if isinstance(error, RayTaskError) and not isinstance(error.cause, ModelError | ClusterError):
        trace = _COLOURS.sub("", str(error)).strip()
        explained.add_note(f"The traceback on {_name(node)}:\n{trace}")
    return explained


def _translate(error: RayError, node: Node) -> Exception:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, DoesNotFitError):
        return DoesNotFitError(f"on {_name(node)}: {cause}")
    if isinstance(cause, ModelError):
        return HostModelError(f"on {_name(node)}: {cause}", node["NodeID"])
    if isinstance(cause, HostRefusedError):
        return HostRefusedError(f"on {_name(node)}: {cause}", node["NodeID"])
    lines = str(cause).strip().splitlines() or [type(cause).__name__]
    if missing := [line for line in lines if "No module named" in line]:
        return HostRefusedError(
            f"{_name(node)} lacks the lockstep-serve package or one that it needs "
            f"({missing[-1].strip()}); install it there, or ship it in the job's runtime_env",
            node["NodeID"],
        )
    if isinstance(cause, RayActorError):
        return RankLostError(f"a process died while starting on {_name(node)}: {lines[-1]}")
    return ClusterError(f"could not start on {_name(node)}: {type(cause).__name__}: {cause}")


def _seats(
    blueprint: Blueprint, hosts: Sequence[Host], nodes: Sequence[Node], usable: int
) -> list[Seat]:
    here = Counter(host.node for host in hosts)
    replicas_here = math.ceil(
        blueprint.settings.data_parallel_size * len(here) / max(usable, len(here))
    )
    seats = []
    for host, node in zip(hosts, nodes, strict=True):
        ranks = here[host.node] * replicas_here
        share = max(1, int(min(host.cores, node["Resources"]["CPU"])) // ranks)
        seats.append(Seat(math.ceil(blueprint.settings.cpus_per_rank or share), ranks))
    return seats


class RayLauncher:
    def __init__(self, board: StatusBoard | None, output: str | None = None) -> None:
        """`output` is a file for what the actors print, if Ray does not forward that."""
        self._board, self._output = board, output
        self._replicas: dict[str, _Replica] = {}
        self._lock, self._closed = threading.Lock(), False

    def start(self, blueprint: Blueprint, least_ranks: int, wait: float) -> Launched:
        placer = Placer(blueprint)
        group = placer.place(least_ranks, wait, lambda: self._closed)
        name, replica = uuid.uuid4().hex, _Replica(group, [])
        try:
            with self._lock:
                self._replicas[name] = replica
                if self._closed:
                    raise ClusterError("the engine was shut down")
            nodes = {node["NodeID"]: node for node in ray.nodes()}
            placed = placement_group_table(group)["bundles_to_node_id"]
            replica.nodes = [nodes[placed[rank]] for rank in range(group.bundle_count)]
            return self._bring_up(name, replica, blueprint, placer.hosts_with_room)
        except BaseException:
            self.stop(name, False)
            raise

    def _bring_up(
        self, name: str, replica: _Replica, blueprint: Blueprint, usable: int
    ) -> Launched:
        size, results = len(replica.nodes), replica.results
        workers = [replica.actor(WorkerActor, rank) for rank in range(size)]
        driver = replica.actor(DriverActor, 0)
        environment = {k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON)}
        *hosts, driver_host = results(
            [a.describe.remote(blueprint, environment, self._output) for a in replica.actors]
        )
        for host in hosts:
            if host.version != (own := version("lockstep-serve")):
                message = f"{host} has Lockstep {host.version}, and this program has {own}"
                raise HostRefusedError(message, host.node)
        results([worker.fetch.remote() for worker in workers])

        one_host, address = len({host.node for host in hosts}) == 1, None
        if size > 1:
            [address] = results(
                [workers[0].open_group.remote(size, one_host and blueprint.setup.device == "cpu")]
            )
        seats = _seats(blueprint, hosts, replica.nodes, usable)
        seconds = blueprint.settings.rendezvous_timeout
        try:
            joins = [w.join.remote(address, r, size, seats[r]) for r, w in enumerate(workers)]
            results(joins, seconds)
        except TimeoutError:
            raise ClusterError(
                f"the ranks on {', '.join(dict.fromkeys(map(str, hosts)))} did not connect to each "
                f"other within rendezvous_timeout ({seconds:g} s). Set network_interface to one "
                "on which they reach each other on every port; on GPUs, NCCL_DEBUG=INFO shows "
                "what NCCL tries"
            ) from None
        ranks = results([worker.load.remote() for worker in workers])
        check_identities([rank.identity for rank in ranks], hosts, blueprint.pinned)
        profile = profile_of(ranks, blueprint)

        [steps] = results([driver.open_bus.remote(one_host)])
        replies = results([w.connect.remote(profile.limits.blocks, steps) for w in workers])
        here = ray.get_runtime_context().get_node_id() == driver_host.node
        [endpoint] = results([driver.connect.remote(replies, hosts, profile, here)])
        replica.serving = [actor.serve.remote() for actor in replica.actors]
        return Launched(name, endpoint, profile, driver_host, hosts)

    def stop(self, replica: str, diagnose: bool) -> Diagnosis:
        with self._lock:
            stopped = self._replicas.pop(replica, None)
        diagnosis = Diagnosis()
        if stopped is None:
            return diagnosis
        try:
            if diagnose:
                ended, _ = ray.wait(stopped.serving, timeout=_DEATH_NOTICE_SECONDS)
                diagnosis = Diagnosis(stopped.unreachable(), bool(ended))
        finally:
            stopped.end()
        return diagnosis

    def has_room(self, blueprint: Blueprint, ranks: int) -> bool:
        if group := Placer(blueprint).reserve(ranks, 3, lambda: self._closed):
            remove_placement_group(group)
        return group is not None

    def publish(self, status: bytes) -> None:
        if self._board:
            self._board.publish(status)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if ray.is_initialized():  # If not, the job has ended, and its actors with it.
            with suppress(RayError):
                for name in list(self._replicas):
                    self.stop(name, False)
                if self._board:
                    self._board.close()
