"""Measures from how many rows on a processor's multiplier beats its vector tiles."""

import functools
import time

import numpy as np

from lockstep import _cpu
from lockstep.kernels.cpu.matrices import Packer

# With few outputs, turning the rows into integers would count for more than in any model.
_INPUTS, _OUTPUTS = 256, 1024
# Fewer are bound by memory, where the tiles prefetch better.
_ROWS = 192, 96, 64, 48, 32, 24, 16, 12, 8
_ROUNDS = 4
_MARGIN = 1.06  # These weights stay in the cache, and the tiles lose less when a model's do not.
_BF16_ONE = 0x3F80


@functools.cache
def crossover(isa: str, compact_share: float) -> int | None:
    """None if it never does. It takes about 20 ms."""
    x = np.full((_OUTPUTS, _INPUTS), _BF16_ONE, np.uint16)
    device = _cpu.Device(isa, 1, 2)
    matrix = Packer(device, 2, compact_share).stacked([x], [0, _INPUTS]).native
    out = np.empty((max(_ROWS), _OUTPUTS), np.float32)

    def seconds(rows: int, multiplier: bool) -> float:
        device.use_multiplier_from(rows if multiplier else rows + 1)
        began = time.perf_counter()
        device.matmul(x[:rows], matrix, 0, out[:rows])
        return time.perf_counter() - began

    def wins(rows: int) -> bool:
        rounds = [(seconds(rows, False), seconds(rows, True)) for _ in range(_ROUNDS)]
        tiles, multiplier = np.min(rounds, 0)
        return bool(multiplier * _MARGIN < tiles)

    # Counted, so that one disturbed timing moves the answer by one place.
    won = sum(map(wins, _ROWS))
    return _ROWS[won - 1] if won else None
