"""The reference's weights, and their dot products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.experts import Clamp
from lockstep.kernels.grid import group_borders
from lockstep.kernels.interface import Activation, Linear
from lockstep.kernels.quantised import Quantised
from lockstep.kernels.reference import experts, formats, numbers
from lockstep.kernels.reference.numbers import F


@dataclass(frozen=True)
class ReferenceMatrix:
    weights: NDArray[F]  # on their grids; a gated matrix's up rows follow its gate's
    bias: NDArray[F] | None
    groups: list[int]  # these and the slices' borders count from the first input that is held
    slices: list[int]
    # Of a quantised matrix: its blocks' borders, and `[outputs, blocks]` scales.
    blocks: list[int] | None = None
    scales: NDArray[F] | None = None

    @staticmethod
    def of(
        parts: Sequence[Linear], borders: Sequence[int], bias: Any = None, outputs: int = 0
    ) -> "ReferenceMatrix":
        def from_first(among_all: Sequence[int]) -> list[int]:
            return [at - borders[0] for at in among_all]

        def stacked(each: Sequence[Any]) -> Any:
            return np.pad(np.vstack(each), ((0, outputs - sum(map(len, each))), (0, 0)))

        outputs = max(outputs, sum(map(len, parts)))
        bias = None if bias is None else np.pad(bias, (0, outputs - len(bias)))
        cuts, held = (from_first(group_borders(borders)), from_first(borders)), list[Any](parts)
        if not isinstance(parts[0], Quantised):
            return ReferenceMatrix(stacked([numbers.grids(p, cuts[0]) for p in held]), bias, *cuts)
        blocks = from_first(parts[0].format.block_borders(borders))
        weights, scales = zip(*(formats.operands_and_scales(p, blocks) for p in held), strict=True)
        return ReferenceMatrix(stacked(weights), bias, *cuts, blocks, stacked(scales))

    def dot(self, x: NDArray[F], begin: int, end: int) -> Any:
        borders = [at for at in self.blocks or self.groups if begin <= at <= end]
        if self.blocks is None or self.scales is None:
            return numbers.dot(x, self.weights, borders)
        return numbers.scaled_dot(
            x, self.weights, borders, self.scales[:, self.blocks.index(begin) :]
        )

    def rows(self, which: Any) -> Any:
        if self.blocks is None or self.scales is None:
            return self.weights[which]
        return self.weights[which] * self.scales[which].repeat(np.diff(self.blocks), 1) + F(0)

    def biased(self, y: Any) -> Any:
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class ReferenceExpert:
    id: int
    gate_up: ReferenceMatrix
    activation: Activation | Clamp
    down: ReferenceMatrix
    down_bias: NDArray[F] | None

    def slices(self, x: NDArray[F]) -> Iterator[Any]:
        gate, up = np.split(self.gate_up.biased(self.gate_up.dot(x, 0, x.shape[1])), 2, 1)
        if isinstance(self.activation, Clamp):
            inner = experts.clamped(gate, up, self.activation)
        else:
            inner = numbers.activate(gate, self.activation) * up
        inner = numbers.grids(inner, self.down.groups)
        for begin, end in pairwise(self.down.slices):
            part = self.down.dot(inner, begin, end)
            yield part if begin or self.down_bias is None else part + self.down_bias
