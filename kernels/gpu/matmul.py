"""The matmuls that give each output to one rank: the plain one, and the gated one."""

from dataclasses import dataclass

import torch
import triton.language as tl

from lockstep.kernels import grid
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.formats.decoding import add_blocks, field
from lockstep.kernels.gpu.formats.loading import Weights
from lockstep.kernels.gpu.functions import (
    ceil_div,
    exp,
    gelu_argument,
    inline,
    kernel,
    launch,
    soft_cap,
    to_bf16,
)
from lockstep.kernels.gpu.grids import depth_for, exact_dot
from lockstep.kernels.gpu.tiles import operand, place, tile_for
from lockstep.kernels.interface import Activation

_SPAN = tl.constexpr(grid.SPAN)
_ADDED = tl.constexpr(1024)  # outputs whose spans one program adds


@dataclass(frozen=True, slots=True)
class GpuMatrix:
    weights: Weights  # A gated one's up rows follow its gate's.
    bias: torch.Tensor | None
    outputs: int


@inline
def _finished(
    result: tl.tensor, bias: tl.tensor, at: tl.tensor, inside: tl.tensor, cap: tl.tensor
) -> tl.tensor:
    if bias is not None:
        result += tl.load(bias + at, inside, 0.0)
    if cap is not None:
        result = soft_cap(result, cap)
    return result


@inline
def gated_lines(first: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """A tile's rows of the weights, and which of them exist: eight of the gate and eight of the up
    projection in turn. An MMA gives a thread rows i and i + 8, so each gate meets its up there."""
    nth = tl.arange(0, OUTPUTS)[:, None]
    served = first + nth // 16 * 8 + nth % 8
    return served + nth // 8 % 2 * outputs, served < outputs


@inline
def gated(
    both: tl.tensor, limit: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """`both` has the rows of `gated_lines`. `limit` and `alpha` are the activation "clamp"'s."""
    eights: tl.constexpr = both.shape[0] // 16
    gate, up = tl.split(tl.permute(tl.reshape(both, (eights, 2, 8, both.shape[1])), (0, 2, 3, 1)))
    z = gate
    if ACTIVATION == "gelu_tanh":
        z = gelu_argument(z)
    elif ACTIVATION == "clamp":  # By comparisons, since `tl.minimum` would drop a NaN.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1.0
        z = gate * alpha
    return tl.reshape(to_bf16(tl.div_rn(gate, 1.0 + exp(-z)) * up), (eights * 8, both.shape[1]))


@kernel("rows")
def _columns(
    x: tl.tensor,
    weights: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    cap: tl.tensor,
    ACTIVATION: tl.constexpr,
    SPLIT: tl.constexpr,
    RAGGED: tl.constexpr,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> None:
    """With `SPLIT`, a program takes one span, and `out` has a result for each."""
    RESULTS: tl.constexpr = OUTPUTS if ACTIVATION is None else OUTPUTS // 2
    row, first = place(rows, outputs, ROWS, RESULTS)
    output = first + tl.arange(0, RESULTS)[:, None]
    if ACTIVATION is None:
        line, held = output, output < outputs
    else:
        line, held = gated_lines(first, outputs, OUTPUTS)
    depth = tl.arange(0, DEPTH)
    x += row.to(tl.int64) * inputs
    x_at = x + depth[:, None]
    w_at = weights + line.to(tl.int64) * inputs + depth[None, :]
    begin, end = 0, inputs
    if SPLIT:
        begin = tl.program_id(1) * _SPAN
        end = tl.minimum(begin + _SPAN, inputs)
        out += tl.program_id(1).to(tl.int64) * rows * outputs

    total, span = tl.zeros((OUTPUTS, ROWS), tl.float32), tl.zeros((OUTPUTS, ROWS), tl.float32)
    SPANS: tl.constexpr = ACTIVATION is None and not SPLIT
    for k in tl.range(begin, end, DEPTH, num_stages=field(FORM, "stages")):
        if FORM is None:
            early = depth < inputs - k
            tokens = operand(x_at + k, row < rows, early[:, None], RAGGED)
            w = operand(w_at + k, held, early[None, :], RAGGED)
            kept = 1.0
            if SPANS:
                # As a span begins, the last one moves to `total`. Factors of 0 and 1 do that in
                # one instruction for each output, and ptxas would spend two on an `if`.
                kept = tl.where(k % _SPAN.value == 0, 0.0, 1.0)
                total = tl.fma(span, 1.0 - kept, total)
            span = tl.fma(span, kept, exact_dot(w, tokens, TENSOR_CORES))
        else:
            if SPANS and k % _SPAN.value == 0:  # A scale can make a span infinite, so no factors.
                total, span = total + span, tl.zeros_like(span)
            span = add_blocks(
                *(span, x, row < rows, weights, words, stride, line, held, inputs),
                *(k // DEPTH, k, inputs - k, FORM, RAGGED, DEPTH, TENSOR_CORES),
            )

    if ACTIVATION is None:
        result = _finished(total + span, bias, line, held, cap)
    else:
        result = gated(_finished(span, bias, line, held, None), None, None, ACTIVATION)
    tl.store(out + row.to(tl.int64) * outputs + output, result, (row < rows) & (output < outputs))


@kernel("count")
def _add_spans(
    spans: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    cap: tl.tensor,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    output = tl.program_id(1) * _ADDED + tl.arange(0, _ADDED)
    inside, total = output < outputs, tl.zeros((_ADDED,), tl.float32)
    for nth in tl.range(count, num_stages=4):
        total += tl.load(spans + (nth * rows + row) * outputs + output, inside, 0.0)
    tl.store(out + row * outputs + output, _finished(total, bias, output, inside, cap), inside)


def matmul(
    gpu: Gpu,
    tensor_cores: bool,
    x: torch.Tensor,
    matrix: GpuMatrix,
    softcap: float = 0.0,
    activation: Activation | None = None,
) -> torch.Tensor:
    (rows, inputs), outputs = x.shape, matrix.outputs
    out = x.new_empty((rows, outputs), dtype=torch.bfloat16 if activation else torch.float32)
    form, depth = matrix.weights.form, depth_for(inputs)
    tile = tile_for(gpu, tensor_cores, rows, blocks=matrix.weights.blocks)
    programs, spans = tile.programs(rows, len(matrix.weights)), ceil_div(inputs, grid.SPAN)
    # Too few tiles to fill the chip share their spans out.
    split = not activation and spans > 1 and 4 * programs <= 3 * gpu.processors
    parts = out.new_empty((spans, rows, outputs)) if split else out
    bias, cap = matrix.bias, softcap or None
    launch(
        _columns,
        (programs, spans if split else 1),
        *(x, *matrix.weights.arguments, None if split else bias, parts),
        *(rows, outputs, inputs, None if split else cap),
        ACTIVATION=activation,
        SPLIT=split,
        RAGGED=inputs % depth != 0,
        **tile.options(gpu, depth, form),
    )
    if split:
        pieces = ceil_div(outputs, _ADDED.value)
        launch(_add_spans, (rows, pieces), parts, bias, out, spans, outputs, cap, num_warps=8)
    return out
