"""Measures from how many rows on a processor's multiplier beats its vector tiles."""

import functools
import time

import numpy as np

from lockstep import _cpu
from lockstep.kernels.grid import group_borders

_INPUTS, _OUTPUTS = 512, 256
_ROWS = 96, 48, 32, 24, 16, 12, 8  # Fewer are bound by memory, where the tiles prefetch better.
_ROUNDS = 4
_BF16_ONES = 0x3F803F80


@functools.cache
def crossover(isa: str) -> int | None:
    """None if it never does. It takes about 10 ms."""
    panels = np.full((_OUTPUTS // _cpu.PANEL, _INPUTS // 2 * _cpu.PANEL), _BF16_ONES, np.uint32)
    groups = np.array(group_borders([0, _INPUTS]), np.int32)
    matrix = _cpu.Matrix(panels, None, groups, _OUTPUTS, _INPUTS, False)
    device = _cpu.Device(isa, 1, 2)
    x = panels.view(np.uint16).reshape(-1, _INPUTS)
    out = np.empty((max(_ROWS), _OUTPUTS), np.float32)

    def seconds(rows: int, multiplier: bool) -> float:
        device.use_multiplier_from(rows if multiplier else rows + 1)
        began = time.perf_counter()
        device.matmul(x[:rows], matrix, 0, out[:rows])
        return time.perf_counter() - began

    least = None
    for rows in _ROWS:
        rounds = [(seconds(rows, False), seconds(rows, True)) for _ in range(_ROUNDS)]
        tiles, multiplier = np.min(rounds, 0)
        if multiplier > tiles:
            break
        least = rows
    return least
