"""Chooses where an engine's ranks run: in this process, on a private Ray, or on a cluster."""

import logging
import os
import sys

from lockstep.cluster.declaration import SettingError
from lockstep.cluster.deployment import Deployment
from lockstep.cluster.devices import cluster_device, local_device
from lockstep.cluster.errors import ClusterError
from lockstep.cluster.in_process import InProcess
from lockstep.cluster.model import Model
from lockstep.cluster.settings import Settings
from lockstep.cluster.status import Status
from lockstep.workers.checkpoint import Checkpoint


def _has_joined_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _holds_own_device(settings: Settings) -> bool:
    """Whether this is a Ray actor or task that was given something to compute on."""
    if not _has_joined_ray():
        return False
    import ray

    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return False
    return (
        "GPU" if cluster_device(settings) == "cuda" else "CPU"
    ) in context.get_assigned_resources()


def _join(address: str | None) -> None:
    import ray

    if ray.is_initialized():
        return
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    if address == "local" or address.startswith("ray://"):
        raise SettingError(
            f"ray_address cannot be {address!r}: run on a host of the cluster, as `ray job submit` "
            "does, or leave it unset for a private Ray"
        )
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except Exception as error:  # Ray raises many kinds, for a wrong address or token.
        raise ClusterError(f"cannot join the Ray cluster at {address!r}: {error}") from None


def deploy(settings: Settings, model: Model) -> Deployment:
    backend = settings.distributed_executor_backend
    single = settings.tensor_parallel_size == settings.data_parallel_size == 1 and backend != "ray"
    at_hand = settings.ray_address or os.environ.get("RAY_ADDRESS") or _has_joined_ray()
    if at_hand and backend not in ("mp", "uni") and not (single and _holds_own_device(settings)):
        from lockstep.cluster.on_ray import OnRay
        from lockstep.cluster.ray_launcher import RayLauncher
        from lockstep.cluster.status_board import StatusBoard

        _join(settings.ray_address)
        return OnRay(settings, model, cluster_device(settings), RayLauncher(StatusBoard()))

    # The ranks are on this host: download here, with progress, and refuse early what they would.
    if settings.resources_per_rank:
        raise SettingError("resources_per_rank needs a cluster: set ray_address")
    device = local_device(settings)
    if device == "cpu":
        from lockstep.kernels.cpu import chosen_instruction_set

        chosen_instruction_set()
    Checkpoint(model.source.weight_files(), model.spec)
    if single:
        return InProcess(settings, model, device)

    from lockstep.cluster.on_ray import OnRay
    from lockstep.cluster.private_ray import PrivateRay

    return OnRay(settings, model, device, PrivateRay(settings))


def cluster_status(address: str | None) -> dict[str, Status]:
    from lockstep.cluster.status_board import deployments

    try:
        _join(address)
    except ClusterError as error:
        raise ClusterError(
            "only a cluster from `ray start` has a status, not an engine in process or on a "
            f"private Ray; --ray-address names one. Lockstep {error}"
        ) from None
    return deployments()
