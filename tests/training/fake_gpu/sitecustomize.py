"""On the PYTHONPATH, gives the process that receives NCCL's broadcasts a GPU in host memory."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace


def gpu(index):
    def nothing():
        pass

    return SimpleNamespace(
        where="cpu", current=nullcontext, synchronize=nothing, release_unused=nothing
    )


if "lockstep.cluster.weights.receiver" in sys.orig_argv:
    import torch

    from lockstep.cluster.weights import nccl

    nccl.Gpu, torch.cuda.device_count = gpu, lambda: 1
