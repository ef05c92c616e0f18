"""Chooses where an engine's ranks run: in this process, on a private Ray, or on a cluster."""

import os
import sys

from lockstep.cluster.arithmetic import choose_arithmetic
from lockstep.cluster.declaration import SettingError
from lockstep.cluster.devices import local_device
from lockstep.cluster.in_process import InProcess
from lockstep.cluster.interface import Deployment
from lockstep.cluster.kinds import asks_for_gpus, kinds_of, ranks_of
from lockstep.cluster.model import Model
from lockstep.cluster.settings import Settings
from lockstep.workers.loading.checkpoint import Checkpoint


def _has_joined_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _holds_own_device(settings: Settings) -> bool:
    if not _has_joined_ray():
        return False
    from lockstep.cluster.on_ray.joined import holds_own_device

    return holds_own_device(settings)


def deploy(settings: Settings, model: Model, serving: bool = False) -> Deployment:
    """`serving` says that other threads of this process will be busy, as a server's are."""
    # Refuse what can be told without looking for a GPU.
    choose_arithmetic(settings, model, gpus=asks_for_gpus(settings))
    backend, kinds = settings.distributed_executor_backend, kinds_of(settings)
    single = sum(map(ranks_of, kinds)) == 1 and backend != "ray"
    at_hand = settings.ray_address or os.environ.get("RAY_ADDRESS") or _has_joined_ray()
    if at_hand and backend not in ("mp", "uni") and not (single and _holds_own_device(settings)):
        from lockstep.cluster.on_ray.joined import cluster_device, join
        from lockstep.cluster.on_ray.launcher import RayLauncher
        from lockstep.cluster.on_ray.status_board import StatusBoard
        from lockstep.cluster.on_ray.supervisor import OnRay

        join(settings.ray_address)
        device = cluster_device(settings)
        choose_arithmetic(settings, model, gpus=device == "cuda")
        return OnRay(settings, model, device, RayLauncher(StatusBoard()))

    # The ranks are on this host: download here, with progress, and refuse early what they would.
    for name in ("resources_per_rank", "accelerator_type"):
        if any(getattr(kind, name) for kind in kinds):
            raise SettingError(f"{name} needs a cluster: set ray_address")
    device = local_device(settings)
    choose_arithmetic(settings, model, gpus=device == "cuda")
    on_cpus = device == "cpu" or any(kind.device == "cpu" for kind in kinds)
    if on_cpus and {"LOCKSTEP_ISA", "LOCKSTEP_WEIGHT_BITS"} & os.environ.keys():
        from lockstep.kernels.cpu.backend import chosen_instruction_set, wants_compact_weights

        chosen_instruction_set()
        wants_compact_weights()
    Checkpoint(model.source.weight_files(), model.spec)
    # A GPU would idle while its rank waited for Python's lock.
    apart = serving and device == "cuda" and backend != "uni" and not at_hand
    if single and not apart:
        return InProcess(settings, model, device)

    from lockstep.cluster.on_ray.private_ray import PrivateRay
    from lockstep.cluster.on_ray.supervisor import OnRay

    return OnRay(settings, model, device, PrivateRay(settings))
