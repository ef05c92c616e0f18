"""The most that a GPU can do, by measurement. Serving never calls this, nor cuBLAS."""

import torch

from lockstep.kernels.checks.speed import Ceiling
from lockstep.kernels.gpu.device import Gpu


def measure_ceiling(gpu: Gpu, side: int = 8192) -> Ceiling:
    """A copy's bytes read and written, and cuBLAS on square matrices of random bf16."""
    source = torch.randn((4, side, side), dtype=torch.bfloat16, device=gpu.where)
    target = torch.empty_like(source)
    copy = gpu.seconds(lambda: target.copy_(source))
    product = gpu.seconds(lambda: torch.mm(source[0], source[1].T, out=target[0]))
    return Ceiling(2 * source.nbytes / copy, 2 * side**3 / product)
