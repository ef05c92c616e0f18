"""A mixture of experts: one launch to route, and four for each set of experts that a rank holds.

Those sort the pairs of a row and a choice by expert, take each expert's gated matmul, round its
results to their grids, and add its down projection to the rows' integers.
"""

import math
from collections.abc import Sequence

import torch

from lockstep.kernels.experts import Clamp
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.experts.matmuls import expert_columns, expert_grids, expert_slices
from lockstep.kernels.gpu.experts.routing import GpuRoutes
from lockstep.kernels.gpu.experts.sorting import Sorted, sort
from lockstep.kernels.gpu.experts.weights import GpuExperts
from lockstep.kernels.gpu.functions import ceil_div, launch
from lockstep.kernels.gpu.grids import ELEMENTS, depth_for
from lockstep.kernels.gpu.projection import splits_for
from lockstep.kernels.gpu.tiles import Tile, tile_for
from lockstep.kernels.interface import TAIL


def _gated(
    gpu: Gpu, tile: Tile, x: torch.Tensor, experts: GpuExperts, pairs: Sorted, choices: int
) -> torch.Tensor:
    hidden, columns = experts.gate_up.inputs, experts.down.inputs
    count, kind = len(pairs.tiles), experts.activation
    inner, depth = x.new_empty((len(pairs.order), columns)), depth_for(hidden)
    clamp = (float(kind.limit), float(kind.alpha)) if isinstance(kind, Clamp) else (None, None)
    launch(
        expert_columns,
        (count * ceil_div(2 * columns, tile.outputs),),
        *(x, *experts.gate_up.arguments, experts.gate_up_bias, pairs.order, pairs.tiles, inner),
        *(count, choices, columns, hidden, *clamp),
        ACTIVATION="clamp" if isinstance(kind, Clamp) else kind,
        RAGGED=hidden % depth != 0,
        **tile.options(gpu, depth, experts.gate_up.form),
    )
    return inner


def _round(
    inner: torch.Tensor | None,
    count: torch.Tensor | None,
    sums: torch.Tensor,
    flags: torch.Tensor,
    opens: bool,
) -> None:
    (rows, width), (most, columns) = sums.shape, (0, 0) if inner is None else inner.shape
    opened, depth = width * opens, depth_for(columns)
    elements = max(rows * opened, most * ceil_div(columns, depth) * depth)
    launch(
        expert_grids,
        (ceil_div(elements, ELEMENTS.value),),
        *(inner, count, sums, flags, rows, columns, width - TAIL, opened),
        DEPTH=depth,
        num_warps=8,
    )


def _add(
    gpu: Gpu,
    tile: Tile,
    inner: torch.Tensor,
    experts: GpuExperts,
    pairs: Sorted,
    routes: GpuRoutes,
    sums: torch.Tensor,
    filled: int,
) -> None:
    """About `filled` tiles are not empty."""
    hidden, columns, parts = experts.gate_up.inputs, experts.down.inputs, pairs.height // tile.rows
    across, slices = ceil_div(hidden, tile.outputs), len(experts.first_groups) - 1
    count, depth = len(pairs.tiles) * parts, depth_for(columns)
    launch(
        expert_slices,
        (count * across, splits_for(gpu, filled * across, slices)),
        *(inner, *experts.down.arguments, experts.down_bias, experts.first_groups),
        *(pairs.order, pairs.tiles, routes.weights, sums),
        *(count, routes.router.choices, slices, hidden, columns),
        PARTS=parts,
        RAGGED=columns % depth != 0,
        **tile.options(gpu, depth, experts.down.form),
    )


def expert_sums(
    gpu: Gpu,
    tensor_cores: bool,
    x: torch.Tensor,
    held: Sequence[GpuExperts],
    routes: GpuRoutes,
    flags: torch.Tensor,
) -> torch.Tensor:
    (rows, hidden), router = x.shape, routes.router
    sums = x.new_empty((rows, hidden + TAIL), dtype=torch.int64)
    if not held:
        _round(None, None, sums, flags, opens=True)
    for nth, experts in enumerate(held):
        count, shared = len(experts.ids), router.experts in experts.ids
        mean = rows if shared else rows * router.chosen / router.experts
        # With room for twice the mean, most experts need one tile and read their weights once.
        busy = min(rows, math.ceil(2 * mean))
        blocks = max(experts.gate_up.blocks, experts.down.blocks)
        first = tile_for(gpu, tensor_cores, busy, False, blocks)
        # Beside codes, the routing weights take as many registers as a second block would.
        second = tile_for(gpu, tensor_cores, busy, True, blocks and max(blocks, 2))
        most = rows * min(count, router.chosen + shared)
        pairs = sort(routes.experts, experts.ids, most, first.rows)
        inner = _gated(gpu, first, x, experts, pairs, router.choices)
        _round(inner, pairs.count, sums, flags, opens=nth == 0)
        filled = math.ceil(count * min(mean, 1)) * math.ceil(mean / second.rows)
        _add(gpu, second, inner, experts, pairs, routes, sums, filled)
    return sums
