"""Experts on the device."""

import numpy as np
import torch

from lockstep.kernels.experts import ExpertWeights
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.grids import Groups, fill_weights
from lockstep.kernels.gpu.projection import slice_starts
from lockstep.kernels.gpu.transfers import Staging
from lockstep.kernels.grid import GROUP


class GpuExperts:
    def __init__(self, gpu: Gpu, weights: ExpertWeights) -> None:
        if any(at % GROUP for at in weights.borders[:-1]):
            raise ValueError(
                f"an expert's slices must start at multiples of {GROUP}, and their borders are "
                f"{list(weights.borders)}"
            )
        count, (columns, hidden) = len(weights.gate), weights.gate[0].shape
        self.ids, self.activation = range(weights.first, weights.first + count), weights.activation
        across, inner = Groups(gpu, [0, hidden]), Groups(gpu, weights.borders)
        self.first_groups = slice_starts(gpu, inner, weights.borders)
        self.gate_up_bias, self.down_bias = (
            None if bias is None else Staging(gpu, [np.asarray(bias)]).send()[0]
            for bias in (weights.gate_up_bias, weights.down_bias)
        )
        self.gate_up, self.down = (
            torch.empty((count, *shape), dtype=torch.bfloat16, device=gpu.where)
            for shape in ((2 * columns, hidden), (hidden, columns))
        )
        for nth in range(count):
            fill_weights(gpu, self.gate_up[nth], [weights.gate[nth], weights.up[nth]], across)
            fill_weights(gpu, self.down[nth], [weights.down[nth]], inner)
