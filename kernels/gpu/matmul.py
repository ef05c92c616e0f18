"""The three matmuls.

Weights are on the side of the MMA that has 64 rows, so one token and a thousand use the same
family of instructions. Every output is one chain of them along K, in steps of `DEPTH`.
"""

import math
from dataclasses import dataclass

import torch
import triton.language as tl
from triton.language.extra import libdevice

from lockstep.kernels import interface
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.functions import ceil_div, exp, inline, kernel, launch, soft_cap, to_bf16

DEPTH = tl.constexpr(64)
_BAND = tl.constexpr(16)  # tiles of rows that stay in L2 while the weights stream past
_TAIL = tl.constexpr(interface.TAIL)
_MOST_SLICES = 32


@dataclass(frozen=True, slots=True)
class GpuMatrix:
    weights: torch.Tensor  # bf16 [outputs, inputs]; a gated one's up rows follow its gate's
    bias: torch.Tensor | None
    outputs: int


@dataclass(frozen=True, slots=True)
class Tile:
    outputs: int
    rows: int
    warps: int
    stages: int

    def programs(self, rows: int, outputs: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(outputs, self.outputs)

    def options(self, gpu: Gpu, matrices: int = 1) -> dict[str, int]:
        stage_bytes = (matrices * self.outputs + self.rows) * DEPTH.value * 2
        stages = min(self.stages, (gpu.shared_memory - 2048) // stage_bytes)
        sizes = {"OUTPUTS": self.outputs, "ROWS": self.rows}
        # Without `maxnreg`, ptxas may spill in order to fit more programs on a multiprocessor.
        return sizes | {"num_warps": self.warps, "num_stages": stages, "maxnreg": 255}


SMALL, MEDIUM, LARGE = Tile(64, 16, 4, 8), Tile(64, 64, 4, 5), Tile(128, 128, 8, 4)
NARROW = Tile(128, 64, 8, 4)
"""For exact sums, whose int64 totals leave `LARGE` no registers for atomics or for `mma.sync`."""


def tile_for(rows: int) -> Tile:
    """By the rows alone, so that the check at start-up meets every tile that a step can."""
    return SMALL if rows <= 16 else MEDIUM if rows <= 128 else LARGE


@inline
def _place(
    rows: tl.tensor, outputs: tl.tensor, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """This program's rows, as `[1, ROWS]`, and its outputs, as `[OUTPUTS, 1]`."""
    per_band = tl.cdiv(outputs, OUTPUTS) * _BAND
    first, within = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, _BAND)
    row = (first + within % height) * ROWS + tl.arange(0, ROWS)
    output = within // height * OUTPUTS + tl.arange(0, OUTPUTS)
    return row[None, :], output[:, None]


@inline
def _operand(at: tl.tensor, inside: tl.tensor, early: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    if RAGGED:
        inside = inside & early
    return tl.load(at, inside, 0.0)


@kernel("rows")
def _columns(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    cap: tl.tensor,
    ACTIVATION: tl.constexpr,
    RAGGED: tl.constexpr,
    WGMMA: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, output = _place(rows, outputs, ROWS, OUTPUTS)
    depth = tl.arange(0, DEPTH)
    x_at = x + row.to(tl.int64) * inputs + depth[:, None]
    w_at = weights + output.to(tl.int64) * inputs + depth[None, :]
    to_up = tl.cast(outputs, tl.int64) * inputs
    result = tl.zeros((OUTPUTS, ROWS), tl.float32)
    up = tl.zeros((OUTPUTS, ROWS), tl.float32)
    # If the loop might not run, ptxas makes each `wgmma` wait for the last (its warning C7515).
    if WGMMA:  # On sm80, the same hint costs a spill.
        tl.assume(inputs > 0)
    for k in range(0, inputs, DEPTH):
        early = depth < inputs - k
        tokens = _operand(x_at + k, row < rows, early[:, None], RAGGED)
        w = _operand(w_at + k, output < outputs, early[None, :], RAGGED)
        result = tl.dot(w, tokens, result)
        if ACTIVATION is not None:
            w = _operand(w_at + to_up + k, output < outputs, early[None, :], RAGGED)
            up = tl.dot(w, tokens, up)

    if bias is not None:
        result += tl.load(bias + output, output < outputs, 0.0)
        if ACTIVATION is not None:
            up += tl.load(bias + outputs + output, output < outputs, 0.0)
    if cap is not None:
        result = soft_cap(result, cap)
    if ACTIVATION is not None:
        z = result
        if ACTIVATION == "gelu_tanh":
            z *= tl.fma(z * z, 0.0713548163, 1.5957691216)
        result = to_bf16(tl.div_rn(result, 1.0 + exp(-z)) * up)
    tl.store(out + row.to(tl.int64) * outputs + output, result, (row < rows) & (output < outputs))


@kernel("flags")
def _open_sums(
    sums: tl.tensor, flags: tl.tensor, outputs: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Zero each row from column `first` on, but for the flag that it already has."""
    row = tl.program_id(0).to(tl.int64)
    column = first + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    flag = (column == outputs) & (tl.load(flags + row) != 0)
    tl.store(sums + row * (outputs + _TAIL) + column, flag.to(tl.int64), column < outputs + _TAIL)


@kernel("rows slices")
def _slices(
    x: tl.tensor,
    weights: tl.tensor,
    borders: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    slices: tl.tensor,
    ALIGNMENT: tl.constexpr,
    SPLIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, output = _place(rows, outputs, ROWS, OUTPUTS)
    depth = tl.arange(0, DEPTH)
    x_at = x + row.to(tl.int64) * inputs + depth[:, None]
    w_at = weights + output.to(tl.int64) * inputs + depth[None, :]
    total = tl.zeros((OUTPUTS, ROWS), tl.int64)
    for nth in range(tl.program_id(1), slices, tl.num_programs(1)):
        begin = tl.multiple_of(tl.load(borders + nth), ALIGNMENT)
        end = tl.multiple_of(tl.load(borders + nth + 1), ALIGNMENT)
        chain = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for k in range(begin, end, DEPTH):
            early = depth < end - k
            tokens = _operand(x_at + k, row < rows, early[:, None], ALIGNMENT < DEPTH)
            w = _operand(w_at + k, output < outputs, early[None, :], ALIGNMENT < DEPTH)
            chain = tl.dot(w, tokens, chain)
        # Slices in range add up to less than 2^56, so the bits above can count the others.
        total += libdevice.float2ll_rn(tl.where(tl.abs(chain) < 2.0**27, chain * 2.0**24, 2.0**57))

    overflows = (total + (1 << 56)) >> 57
    total -= overflows << 57
    own = sums + row.to(tl.int64) * (outputs + _TAIL)
    flagged = tl.max(overflows.to(tl.int32), 0, keep_dims=True) > 0
    tl.store(own + outputs, 1, flagged & (row < rows))
    if SPLIT:
        tl.atomic_add(own + output, total, (row < rows) & (output < outputs), sem="relaxed")
    else:
        tl.store(own + output, total, (row < rows) & (output < outputs))


def matmul(
    gpu: Gpu,
    tile: Tile,
    x: torch.Tensor,
    matrix: GpuMatrix,
    softcap: float = 0.0,
    activation: interface.Activation | None = None,
) -> torch.Tensor:
    (rows, inputs), outputs = x.shape, matrix.outputs
    out = x.new_empty((rows, outputs), dtype=torch.bfloat16 if activation else torch.float32)
    launch(
        _columns,
        (tile.programs(rows, outputs),),
        *(x, matrix.weights, matrix.bias, out, rows, outputs, inputs, softcap or None),
        ACTIVATION=activation,
        RAGGED=inputs % DEPTH.value != 0,
        WGMMA=gpu.architecture == 90,
        **tile.options(gpu, 2 if activation else 1),
    )
    return out


def exact_matmul(
    gpu: Gpu,
    tile: Tile,
    x: torch.Tensor,
    matrix: GpuMatrix,
    borders: torch.Tensor,
    border_values: list[int],
    flags: torch.Tensor,
) -> torch.Tensor:
    (rows, inputs), outputs, slices = x.shape, matrix.outputs, len(border_values) - 1
    if slices > _MOST_SLICES:
        raise ValueError(f"an exact matmul takes up to {_MOST_SLICES} slices, not {slices}")
    if tile is LARGE and (rows <= 512 or gpu.architecture not in (90, 100)):
        tile = NARROW
    # Too few tiles to fill the chip share their slices out, and meet through atomics.
    programs = tile.programs(rows, outputs)
    room = 1 if tile is LARGE else max(1, 2 * gpu.processors // programs)
    splits = ceil_div(slices, ceil_div(slices, room))
    sums = x.new_empty((rows, outputs + interface.TAIL), dtype=torch.int64)
    first = outputs if splits == 1 else 0
    grid = rows, ceil_div(sums.shape[1] - first, 1024)
    launch(_open_sums, grid, sums, flags, outputs, first, BLOCK=1024)
    launch(
        _slices,
        (programs, splits),
        *(x, matrix.weights, borders, sums, rows, outputs, inputs, slices),
        ALIGNMENT=math.gcd(DEPTH.value, *border_values),
        SPLIT=splits > 1,
        **tile.options(gpu),
    )
    return sums
