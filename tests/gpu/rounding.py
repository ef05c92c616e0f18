"""The kernels' rounding functions on their own, for use within an interpreted test."""

import numpy as np
import torch
import triton.language as tl

from lockstep.kernels.gpu import attention, grids
from lockstep.kernels.gpu.functions import kernel, launch, power_of_two


@kernel()
def _apply(x, FUNCTION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(at, FUNCTION(tl.load(at)).to(tl.float32))


def _applied(function, x):
    size = x.shape[1]
    padded = np.pad(x, ((0, 0), (0, power_of_two(size) - size)))
    launch(_apply, (1,), torch.from_numpy(padded), function, *padded.shape)
    return padded[:, :size]


def on_grids(x):
    return _applied(grids.on_grid, x)


def probabilities(weights):
    return _applied(attention.probabilities, weights)
