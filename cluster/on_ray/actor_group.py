"""The actors of one group, and what their failures mean."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lockstep.cluster.errors import HostRefusedError
from lockstep.cluster.on_ray.actors import WorkerActor
from lockstep.cluster.on_ray.joined import KEEP_GPUS_VISIBLE
from lockstep.cluster.on_ray.neighbours import Node
from lockstep.cluster.on_ray.placement import reachable
from lockstep.cluster.replica.launch import StartCode, StartError, StartFailure
from lockstep.workers.model.spec import ModelError, UnfitError
from lockstep.workers.startup.sizing import DoesNotFitError

_COLOURS = re.compile(r"\x1b\[\d+m")
_PROBE_SECONDS = 3
_CAUSE_SECONDS = 2
_FORESEEN: dict[type[Exception], StartCode] = {
    DoesNotFitError: "too_small",
    ModelError: "no_model",
    HostRefusedError: "refused",
    UnfitError: "unfit",
}


def names(nodes: Sequence[Node]) -> dict[str, str]:
    return {n["NodeID"]: f"{n['NodeManagerHostname']} ({n['NodeManagerAddress']})" for n in nodes}


@dataclass
class ActorGroup:
    places: PlacementGroup
    resources: dict[str, float] = field(default_factory=dict)  # what a rank takes of its bundle
    bundles: list[int] = field(default_factory=list)  # of each rank
    nodes: list[Node] = field(default_factory=list)  # of each rank; the driver is beside rank 0
    actors: list[Any] = field(default_factory=list)
    serving: list[Any] = field(default_factory=list)

    def actor(self, kind: type, rank: int) -> Any:
        resources = dict(self.resources) if kind is WorkerActor else {}
        gpus = resources.pop("GPU", 0)
        actor: Any = ray.remote(kind).options(
            num_gpus=gpus,
            runtime_env={"env_vars": KEEP_GPUS_VISIBLE} if gpus else None,
            num_cpus=resources.pop("CPU", 0),
            resources=resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.places, self.bundles[rank]),
        )
        self.actors.append(actor.remote())
        return self.actors[-1]

    def results(self, calls: Sequence[Any], seconds: float, late: str) -> list[Any]:
        """Call `i` runs on rank `i`'s host. The first to fail ends the wait, and is named.

        `late` says what the ranks did not do, if `seconds` pass.
        """
        nodes = {call: self.nodes[at % len(self.nodes)] for at, call in enumerate(calls)}
        waiting, deadline = list(calls), time.monotonic() + seconds
        while waiting:
            if (left := deadline - time.monotonic()) <= 0:
                hosts = names([nodes[call] for call in waiting])
                raise self.error("late", f"the ranks on {', '.join(hosts.values())} {late}", hosts)
            done, waiting = ray.wait(waiting, timeout=min(left, _PROBE_SECONDS))
            if failure := self._failure(done, nodes):
                raise StartError(self._cause(failure, waiting, nodes))
            if not done and (lost := self.unreachable()):
                message = f"{', '.join(lost.values())} was lost while the ranks started"
                raise self.error("lost", message, lost)
        return list(ray.get(list(calls)))

    def unreachable(self) -> dict[str, str]:
        nodes = list({node["NodeID"]: node for node in self.nodes}.values())
        up = reachable(nodes)
        return names([node for node in nodes if node not in up])

    def end(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
        remove_placement_group(self.places)

    def error(
        self, code: StartCode, message: str, hosts: dict[str, str], traceback: str = ""
    ) -> StartError:
        return StartError(StartFailure(code, message, hosts, len(self.nodes), traceback))

    def _failure(self, done: Sequence[Any], nodes: dict[Any, Node]) -> StartFailure | None:
        try:
            ray.get(list(done))
        except RayError as error:
            return self._explain(error, names([nodes[done[0]]])).failure
        return None

    def _cause(self, first: StartFailure, rest: list[Any], nodes: dict[Any, Node]) -> StartFailure:
        """A rank also fails when its peer does, so wait a little for the others' failures."""
        if first.code not in ("failed", "unfit") or not rest:
            return first
        done, _ = ray.wait(rest, num_returns=len(rest), timeout=_CAUSE_SECONDS)
        failures = [first, *filter(None, (self._failure([call], nodes) for call in done))]
        cause = next((failure for failure in failures if failure.code != "failed"), first)
        alike = [failure.hosts for failure in failures if failure.code == cause.code]
        return replace(cause, hosts={node: name for hosts in alike for node, name in hosts.items()})

    def _explain(self, error: RayError, host: dict[str, str]) -> StartError:
        [name] = host.values()
        cause = error.cause if isinstance(error, RayTaskError) else error
        trace = f"The traceback on {name}:\n{_COLOURS.sub('', str(error)).strip()}"
        for kind, code in _FORESEEN.items():
            if isinstance(cause, kind) and not (isinstance(cause, UnfitError) and cause.by_peer):
                return self.error(code, f"on {name}: {cause}", host, trace * (code == "unfit"))
        lines = str(cause).strip().splitlines() or [type(cause).__name__]
        # Ray gives only the text of an error that kept it from making the actor.
        if missing := [line for line in lines if "No module named" in line]:
            message = (
                f"{name} lacks the lockstep-serve package or one that it needs "
                f"({missing[-1].strip()}); install it there, or ship it in the job's runtime_env"
            )
            return self.error("refused", message, host)
        if isinstance(cause, RayActorError):
            return self.error("lost", f"a process died while starting on {name}: {lines[-1]}", host)
        message = f"could not start on {name}: {type(cause).__name__}: {cause}"
        return self.error("failed", message, host, trace)
