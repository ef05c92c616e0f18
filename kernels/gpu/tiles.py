"""How the matmuls share their outputs among programs.

Weights are on the side of the MMA that has 64 rows, so that a step of one token wastes little.
"""

from bisect import bisect_right
from dataclasses import dataclass

import triton.language as tl

from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.functions import ceil_div, inline

ROW_BAND = tl.constexpr(16)  # tiles of rows that stay in L2 while the weights stream past


def has_mma_sync_only(gpu: Gpu) -> bool:
    """That instruction takes operands from registers, where others read shared memory."""
    return not 90 <= gpu.architecture < 120


@dataclass(frozen=True, slots=True)
class Tile:
    outputs: int  # rows of the weights
    rows: int
    warps: int
    stages: int
    tensor_cores: bool = True

    def programs(self, rows: int, outputs: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(outputs, self.outputs)

    def stages_on(self, gpu: Gpu, depth: int) -> int:
        buffers = (gpu.shared_memory - 2048) // ((self.outputs + self.rows) * depth * 2)
        # A stage that is in registers needs no buffer.
        return min(self.stages, buffers + has_mma_sync_only(gpu))

    def options(self, gpu: Gpu, depth: int, form: str | None) -> dict[str, object]:
        stages = self.stages_on(gpu, depth)
        return {
            "FORM": form and f"{form} stages {stages}",
            "DEPTH": depth,
            "OUTPUTS": self.outputs,
            "ROWS": self.rows,
            "TENSOR_CORES": self.tensor_cores,
            "num_warps": self.warps,
            "num_stages": stages,
            "maxnreg": 255,  # Or ptxas may spill, to fit more programs on a multiprocessor.
        }


FIRST_ROWS = 1, 17, 129
"""The fewest rows that take a small, a medium and a large tile."""

_SMALL, _MEDIUM, _NARROW = Tile(64, 16, 4, 5), Tile(64, 64, 4, 3), Tile(128, 64, 8, 4)
# The largest that do not spill, by whether totals are int64 and whether MMAs are `mma.sync`.
_TILES = {
    (False, False): (_SMALL, _MEDIUM, Tile(128, 128, 8, 3)),
    (False, True): (_SMALL, _MEDIUM, Tile(64, 128, 8, 4)),
    (True, False): (_SMALL, _MEDIUM, _NARROW),
    (True, True): (_SMALL, Tile(64, 64, 8, 3), _NARROW),
}
# Codes become operands in registers, and each block of a group has a sum of its own, in registers
# or in tensor memory. So their tiles have fewer rows, and more stages keep as many bytes in flight.
_DEEP, _HALF, _SLIM = Tile(64, 16, 4, 8), Tile(64, 32, 4, 4), Tile(128, 32, 8, 4)
_FLOAT32 = Tile(64, 16, 4, 2, tensor_cores=False)


def tile_for(
    gpu: Gpu, tensor_cores: bool, rows: int, integer_totals: bool = False, blocks: int = 0
) -> Tile:
    """Not by the matrix's shape, so that the check at start-up meets every tile that a step can.

    `blocks` are those in a group of quantised weights.
    """
    if not tensor_cores:
        return _FLOAT32
    tiles = _TILES[integer_totals, has_mma_sync_only(gpu)]
    if blocks == 1:
        tiles = _DEEP, tiles[1], _NARROW
    elif blocks:
        tiles = _DEEP, _HALF, _SLIM if blocks > 4 or integer_totals else _NARROW
    return tiles[bisect_right(FIRST_ROWS, rows) - 1]


@inline
def in_bands(kept: tl.tensor, passing: tl.tensor, BAND: tl.constexpr) -> tl.tensor:
    """This program's place among `kept` by `passing` tiles, taken `BAND` kept ones at a time."""
    per_band = passing * BAND
    first, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(kept - first, BAND)
    return first + within % height, within // height


@inline
def place(
    rows: tl.tensor, outputs: tl.tensor, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """This program's rows, as `[1, ROWS]`, and its first output."""
    down, across = in_bands(tl.cdiv(rows, ROWS), tl.cdiv(outputs, OUTPUTS), ROW_BAND)
    return (down * ROWS + tl.arange(0, ROWS))[None, :], across * OUTPUTS


@inline
def operand(at: tl.tensor, inside: tl.tensor, early: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """`early` marks the inputs before the group's end."""
    if RAGGED:
        inside = inside & early
    return tl.load(at, inside, 0.0)
