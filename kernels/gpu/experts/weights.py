"""Experts on the device."""

from itertools import chain

import numpy as np

from lockstep.kernels.experts import ExpertWeights
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.formats.loading import load_weights
from lockstep.kernels.gpu.grids import Groups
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
        # Each is one tall matrix, expert after expert.
        both = list(chain(*zip(weights.gate, weights.up, strict=True)))
        self.gate_up = load_weights(gpu, both, count * 2 * columns, across)
        self.down = load_weights(gpu, weights.down, count * hidden, inner)
