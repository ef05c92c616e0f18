"""Whether ranks compute on CPUs or GPUs, and which GPU is a rank's own."""

import ctypes
import logging
import os
import sys
from typing import Literal, TypeAlias

from lockstep.cluster.declaration import SettingError
from lockstep.cluster.settings import Settings

logger = logging.getLogger("lockstep")

Device: TypeAlias = Literal["cpu", "cuda"]

KEEP_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""Ray would hide all but a rank's own GPU, and NCCL can stall when it does not see its peers."""


def _surely_no_gpu() -> bool:
    """Found without importing torch, which would delay the ranks' start by seconds."""
    if "torch" in sys.modules:
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return False


def local_device(settings: Settings) -> Device:
    if settings.device == "cpu" or (settings.device == "auto" and _surely_no_gpu()):
        return "cpu"
    import torch

    gpus, ranks = (
        torch.cuda.device_count(),
        settings.tensor_parallel_size * settings.data_parallel_size,
    )
    if settings.device == "auto" and not gpus:
        return "cpu"
    if gpus < ranks:
        raise SettingError(
            f"{ranks} ranks need a GPU each, and PyTorch sees {gpus} on this host; "
            'set ray_address to use a cluster, or device="cpu"'
        )
    return "cuda"


def cluster_device(settings: Settings) -> Device:
    """Asks Ray, since the program that submits may well be on a head without a GPU."""
    if settings.device != "auto":
        return settings.device
    import ray

    if ray.cluster_resources().get("GPU"):
        return "cuda"
    logger.warning(
        "the cluster has no GPUs at the moment, so the ranks run on its CPUs; "
        'device="cuda" waits for GPUs, and device="cpu" silences this'
    )
    return "cpu"


def assigned_gpu() -> int:
    """The index, among the GPUs that this actor sees, of the one that Ray gave it."""
    import ray

    own = str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")].index(own) if visible else int(own)


def own_gpu() -> int:
    """For a rank in the caller's process."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_accelerator_ids().get("GPU"):
        return assigned_gpu()
    return 0
