"""A model's replicas, as an engine sees them: requests go in, and agreed updates come out."""

import logging
from abc import ABC, abstractmethod

from msgspec.structs import replace

from lockstep.cluster.arithmetic import choose_arithmetic
from lockstep.cluster.devices import Device
from lockstep.cluster.errors import ClusterError
from lockstep.cluster.fleet.events import Audited
from lockstep.cluster.fleet.router import Router
from lockstep.cluster.fleet.status import AuditCounts, Status
from lockstep.cluster.kinds import kinds_of
from lockstep.cluster.model import Model
from lockstep.cluster.replica.blueprint import Blueprint, Profile
from lockstep.cluster.settings import Settings
from lockstep.cluster.weights.updates import StagedVersion
from lockstep.scheduler.messages import Holding, Staged, Update
from lockstep.workers.worker import WorkerSetup

logger = logging.getLogger("lockstep")


def _setup(kind: Settings, model: Model, arithmetic: int) -> WorkerSetup:
    return WorkerSetup(
        model.source,
        model.spec,
        model.max_length,
        kind.kv_cache_memory_bytes,
        device="cuda" if kind.device == "cuda" else "cpu",
        # Without chunking, one whole prompt may join a full step.
        token_budget=kind.max_num_batched_tokens
        + (0 if kind.enable_chunked_prefill else model.max_length),
        graph_rows=kind.max_cudagraph_capture_size,
        gpu_memory_utilization=kind.gpu_memory_utilization,
        enforce_eager=kind.enforce_eager,
        arithmetic=arithmetic,
        expert_parallel=kind.enable_expert_parallel,
    )


class Deployment(ABC):
    """It starts in the background. One thread uses it at a time, though any may call `wake`."""

    profile: Profile
    router: Router

    def __init__(self, settings: Settings, model: Model, device: Device) -> None:
        """`device` is "cuda" if any replica is on a GPU, and is what "auto" stands for."""
        kinds = kinds_of(settings)
        for kind in kinds:
            kind.device = device if kind.device == "auto" else kind.device
        arithmetic = choose_arithmetic(settings, model, gpus=device == "cuda")
        self.blueprints = [
            Blueprint(kinds, at, _setup(kind, model, arithmetic))
            for at, kind in enumerate(kinds)
            for _ in range(kind.data_parallel_size)
        ]
        """Each replica's."""
        self.error: Exception | None = None
        """Why it can no longer serve."""
        self.audits = AuditCounts()
        self._version: StagedVersion | None = None

    @property
    def blueprint(self) -> Blueprint:
        """The first replica's, for what cannot differ."""
        return self.blueprints[0]

    def wait_until_ready(self) -> None:
        self.profile = profile = self._first_profile()
        if profile.rounded_types:
            logger.warning(
                "the %s weights are rounded to bf16", " and ".join(profile.rounded_types)
            )
        room = profile.limits.positions
        if (
            room < self.blueprint.setup.max_length - 1
            and self.blueprint.settings.max_model_len != "auto"
        ):
            logger.warning(
                "the KV cache holds %d tokens, fewer than max_model_len (%d); a request that could "
                "outgrow it is refused",
                room,
                self.blueprint.setup.max_length,
            )

    def poll(self, timeout: float | None) -> list[Update]:
        """Pass on what was submitted, and wait up to `timeout` for a step's updates."""
        if self.error:
            raise self.error
        return self._poll(timeout)

    def update(self, version: StagedVersion) -> None:
        """From now on, requests run on these weights, whatever befalls a replica.

        No replica may have a request. Each is ready again once the router is `settled`.
        """
        staged, old = self._offer(version), self._version
        identity = replace(self.profile.identity, weights=staged.digest, model_result="")
        self._version, self.profile = version, replace(self.profile, identity=identity)
        holding = self.router.holding
        self.router.hold(Holding(holding.number + 1, staged, holding.asleep))
        self._updated(staged)
        if old:
            old.close()

    def set_asleep(self, asleep: bool) -> None:
        holding = self.router.holding
        self.router.hold(Holding(holding.number + 1, holding.staged, asleep))
        self.flush()

    def investigate(self, mismatch: Audited) -> None:  # noqa: B027
        """Look for the host that is at fault, if there is a choice of hosts."""

    def _offer(self, version: StagedVersion) -> Staged:
        """Puts the weights within the ranks' reach."""
        return version.staged

    def _updated(self, staged: Staged) -> None:
        self.flush()

    def close(self) -> None:
        self.error = self.error or ClusterError("the engine has been shut down")
        self._close()
        if self._version:
            self._version.close()

    @abstractmethod
    def flush(self) -> None:
        """Pass on what was submitted or aborted, without waiting."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def wake(self) -> None:
        """End the current or next wait in `poll`."""

    @abstractmethod
    def _first_profile(self) -> Profile:
        """Wait for the replicas, and set up the router. The smallest cache's profile counts."""

    @abstractmethod
    def _poll(self, timeout: float | None) -> list[Update]: ...

    @abstractmethod
    def _close(self) -> None: ...
