"""Whether ranks compute on CPUs or GPUs, and which GPU is a rank's own."""

import ctypes
import sys
from typing import Literal, TypeAlias

from lockstep.cluster.declaration import SettingError
from lockstep.cluster.kinds import asks_for_gpus, kinds_of, ranks_of
from lockstep.cluster.settings import Settings

Device: TypeAlias = Literal["cpu", "cuda"]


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
    """It is "cuda" if any replica is on a GPU, and so is then every replica that says "auto"."""
    kinds = [kind for kind in kinds_of(settings) if kind.device != "cpu"]
    optional = not asks_for_gpus(settings)
    if not kinds or (optional and _surely_no_gpu()):
        return "cpu"
    import torch

    gpus = torch.cuda.device_count()
    ranks = sum(map(ranks_of, kinds))
    if optional and not gpus:
        return "cpu"
    if gpus < ranks:
        raise SettingError(
            f"{ranks} ranks need a GPU each, and PyTorch sees {gpus} on this host; "
            'set ray_address to use a cluster, or device="cpu"'
        )
    return "cuda"


def own_gpu() -> int:
    """For a rank in the caller's process."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_accelerator_ids().get("GPU"):
        from lockstep.cluster.on_ray.joined import assigned_gpu

        return assigned_gpu()
    return 0
