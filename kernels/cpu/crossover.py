"""Measures from how many rows on a processor's multiplier beats its vector tiles."""

import functools
import time

import numpy as np

from lockstep import _cpu
from lockstep.kernels.cpu.matrices import Packer

_INPUTS, _OUTPUTS = 512, 256
# Fewer are bound by memory, where the tiles prefetch better.
_ROWS = 192, 96, 64, 48, 32, 24, 16, 12, 8
_ROUNDS = 4
_BF16_ONE = 0x3F80


@functools.cache
def crossover(isa: str, compact_share: float) -> int | None:
    """None if it never does. It takes about 10 ms."""
    x = np.full((_OUTPUTS, _INPUTS), _BF16_ONE, np.uint16)
    device = _cpu.Device(isa, 1, 2)
    matrix = Packer(device, 2, compact_share).stacked([x], [0, _INPUTS]).native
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
