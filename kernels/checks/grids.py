"""Whether the tensor cores are exact on dot products that lie on a grid.

A vector is on a grid if it is integers times one power of two, and the integers' Euclidean length
is under 2^12. Every partial sum of two such vectors' products then fits float32, so no order of
additions and no truncation should change the result.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.checks.accuracy import blank_stream
from lockstep.kernels.checks.findings import Finding, same_bits
from lockstep.kernels.gpu import matmul
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.functions import kernel, launch
from lockstep.kernels.gpu.tiles import LARGE, MEDIUM, NARROW, SMALL, Tile
from lockstep.kernels.gpu.simulated.tensor_core import adder_of

Values = NDArray[Any]

_LENGTH = 4084  # the most that a length of 4060 can become by rounding
_GROUPS = 3  # the fewest whose order of addition matters
_TILES = SMALL, MEDIUM, NARROW, LARGE
_ROWS = 16, 64, 130, 520  # one for each tile of the exact matmul


def _worst_cases(rng: np.random.Generator, size: int) -> list[Values]:
    """Against itself or a neighbour, each needs nearly all of float32's 24 bits."""
    signs, cases = rng.choice([-1, 1], size), []
    for at in (0, 15, size // 2, size - 1):  # One huge product, before, among or after tiny ones.
        for rest in (np.ones(size), signs):
            cases.append(np.where(np.arange(size) == at, 4080, rest))
    flat = np.full(size, 2 * (int(_LENGTH / size**0.5) // 2), np.float64)
    flat[-1] = 1  # The running sum climbs to nearly 2^24, and ends odd.
    halves = np.where(np.arange(size) < size // 2, 1, -1)  # It climbs, and falls back to little.
    pair = np.ones(size)
    pair[:2] = 2880
    return [*cases, flat, -flat, flat * halves, flat * signs, pair, pair * signs, pair[::-1]]


def on_grid(rng: np.random.Generator, rows: int, size: int) -> Values:
    """Integers that bf16 holds: the worst cases, and then rows with ever longer tails."""
    tails = np.linspace(0, 3, rows)[:, None]
    x = rng.normal(size=(rows, size)) * np.exp(tails * rng.normal(size=(rows, size)))
    x[:] = bf16.rounded(np.rint(x * (4060 / np.linalg.norm(x, axis=1, keepdims=True))))
    worst = _worst_cases(rng, size)[:rows]
    x[: len(worst)] = worst
    return x


def _operand(rng: np.random.Generator, rows: int, size: int, groups: int, spread: int) -> Values:
    """Each group of each row has a unit of its own, within `spread` doublings of 2^-11."""
    units = np.exp2(rng.integers(-spread, spread + 1, (groups, rows, 1)) - 11)
    return np.hstack([on_grid(rng, rows, size) * unit for unit in units])


@kernel()
def _groups(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    SIZE: tl.constexpr,
    FROM_REGISTERS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each group starts from zero, and float32 additions join the groups in order."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    total, depth = tl.zeros((OUTPUTS, ROWS), tl.float32), tl.arange(0, SIZE)
    for k in range(0, inputs, SIZE):
        w = tl.load(weights + output * inputs + k + depth[None, :])
        if FROM_REGISTERS:  # As attention's probabilities are: computed, and then rounded.
            w = (w.to(tl.float32) + 0.0).to(tl.bfloat16)
        # Triton would turn `total + tl.dot(...)` into one chain through all the groups.
        total = tl.fma(tl.dot(w, tl.load(x + row * inputs + k + depth[:, None])), 1.0, total)
    tl.store(out + row * tl.num_programs(1) * OUTPUTS + output, total)


def _by_groups(
    backend: GpuBackend, tile: Tile, x: Values, w: Values, size: int, from_registers: bool
) -> Values:
    out = torch.empty((len(x), len(w)), dtype=torch.float32, device=backend.gpu.where)
    launch(
        _groups,
        (len(x) // tile.rows, len(w) // tile.outputs),
        *(backend.upload(bf16.narrow(x)), backend.upload(bf16.narrow(w)), out, x.shape[1]),
        SIZE=size,
        FROM_REGISTERS=from_registers,
        **tile.options(backend.gpu) | {"num_stages": 1},
    )
    return backend.download(out)


def _exact(x: Values, w: Values, size: int) -> list[Values]:
    """Each group's products. float64 adds them without error."""
    return [x[:, k : k + size] @ w[:, k : k + size].T for k in range(0, x.shape[1], size)]


def _same_values(name: str, got: Values, wanted: Values) -> Finding:
    return same_bits(name, (got + 0, wanted.astype(got.dtype) + 0))  # A zero may have either sign.


def _product(backend: GpuBackend, tile: Tile, x: Values, w: Values) -> Values:
    rows, matrix = backend.upload(bf16.narrow(x)), backend.matrix([bf16.narrow(w)])
    return backend.download(matmul.matmul(backend.gpu, tile, rows, matrix))


def check_grids(backend: GpuBackend, size: int, count: int) -> Iterator[Finding]:
    """With groups of `size` inputs, and `count` vectors a side: a multiple of 128."""
    rng = np.random.default_rng(size)
    x, w = (_operand(rng, count, size, 1, 20) for _ in range(2))
    [first] = _exact(x, w, size)
    near_x, near_w = (_operand(rng, count, size, _GROUPS, 1) for _ in range(2))
    joined = sum(group.astype(np.float32) for group in _exact(near_x, near_w, size))
    for tile in _TILES:
        name = f"tile {tile.outputs} x {tile.rows}"
        yield _same_values(f"{name}: matmul", _product(backend, tile, x, w), first)
        for from_registers in (False, True) if tile is MEDIUM else (False,):
            got = _by_groups(backend, tile, near_x, near_w, size, from_registers)
            how = " from registers" if from_registers else ""
            yield _same_values(f"{name}: groups{how}, added in order", got, np.asarray(joined))

    matrix = backend.matrix([bf16.narrow(near_w)])
    borders = backend.upload(np.arange(_GROUPS + 1, dtype=np.int32) * size)
    for rows in _ROWS:
        own = np.resize(near_x, (rows, near_x.shape[1]))
        given, stream = backend.upload(bf16.narrow(own)), blank_stream(backend, rows)
        sums = backend.download(backend.exact_matmul(given, matrix, borders, stream))
        wanted = np.asarray(sum(_exact(own, near_w, size))) * 2**24
        yield _same_values(f"{rows} rows: exact matmul", sums[:, :count], wanted)


def off_the_grid(backend: GpuBackend) -> Iterator[Finding | str]:
    """The control: with sums that need more bits, the same comparison must find differences."""
    rng = np.random.default_rng(0)
    x, w = (bf16.rounded(rng.normal(size=(128, 128))).astype(np.float64) for _ in range(2))
    exact = x @ w.T
    modelled = adder_of(backend.gpu.architecture).dot(x, w.T, np.zeros_like(exact))
    for tile in _TILES:
        got, name = _product(backend, tile, x, w), f"tile {tile.outputs} x {tile.rows}"
        inexact = int((got != exact.astype(np.float32)).sum())
        yield Finding(f"{name}: off the grid", inexact > 0, f"{inexact} of {got.size} are inexact")
        yield f"{name}: the model of the tensor cores gives {(got == modelled).sum()} of {got.size}"
