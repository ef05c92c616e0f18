"""Joins a Ray cluster, and asks what it has and what it gave this process."""

import logging
import os

import ray

from lockstep.cluster.declaration import SettingError
from lockstep.cluster.devices import Device
from lockstep.cluster.errors import ClusterError
from lockstep.cluster.kinds import asks_for_gpus, kinds_of
from lockstep.cluster.settings import Settings

logger = logging.getLogger("lockstep")

KEEP_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""Ray would hide all but a rank's own GPU, and NCCL can stall when it does not see its peers."""


def join(address: str | None) -> None:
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


def cluster_device(settings: Settings) -> Device:
    """As `local_device`, but asks Ray: the program may well be on a head without a GPU."""
    if all(kind.device == "cpu" for kind in kinds_of(settings)):
        return "cpu"
    if asks_for_gpus(settings) or ray.cluster_resources().get("GPU"):
        return "cuda"
    logger.warning(
        "the cluster has no GPUs at the moment, so the ranks run on its CPUs; "
        'device="cuda" waits for GPUs, and device="cpu" silences this'
    )
    return "cpu"


def assigned_gpu() -> int:
    """The index, among the GPUs that this actor sees, of the one that Ray gave it."""
    own = str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")].index(own) if visible else int(own)


def holds_own_device(settings: Settings) -> bool:
    """Whether this is a Ray actor or task that was given something to compute on."""
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return False
    return (
        "GPU" if cluster_device(settings) == "cuda" else "CPU"
    ) in context.get_assigned_resources()
