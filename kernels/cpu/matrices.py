"""Packs a checkpoint's weights into the panels that the C++ kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lockstep import _cpu
from lockstep.kernels import host
from lockstep.kernels.experts import Clamp, ExpertWeights
from lockstep.kernels.grid import group_borders
from lockstep.kernels.interface import Stored

_PANEL = _cpu.PANEL
_SLAB = 256 << 20
_STORED_TYPES = [np.dtype(np.uint16), np.dtype(np.float16), np.dtype(np.float32)]


def _whole_panels(outputs: int) -> int:
    return -(-outputs // _PANEL) * _PANEL


def _padded(bias: NDArray[np.float32], outputs: int) -> NDArray[np.float32]:
    """Along its last axis."""
    padded = np.zeros((*bias.shape[:-1], _whole_panels(outputs)), np.float32)
    padded[..., : bias.shape[-1]] = bias
    return padded


def _from_first(borders: Sequence[int]) -> NDArray[np.int32]:
    return np.array(borders, np.int32) - np.int32(borders[0])


@dataclass(frozen=True, slots=True)
class CpuMatrix:
    native: _cpu.Matrix
    outputs: int
    inputs: int
    slices: NDArray[np.int32]  # their borders
    compact: bool


class Packer:
    def __init__(self, device: _cpu.Device, arithmetic: int, compact_share: float) -> None:
        """A matrix is made compact if it then takes at most `compact_share` of its size in bf16."""
        self._device, self._arithmetic, self.compact_share = device, arithmetic, compact_share
        self._slab: NDArray[np.uint8] = np.empty(0, np.uint8)

    def _panels(self, outputs: int, inputs: int) -> NDArray[np.uint32]:
        """Matrices lie end to end, so small ones share huge pages and a step reads straight on."""
        size = outputs * inputs * 2
        if size > len(self._slab):
            self._slab = host.pages(max(size, _SLAB))
        return self._slab[:size].view(np.uint32).reshape(outputs // _PANEL, inputs // 2, _PANEL)

    def _compacted(
        self, panels: NDArray[np.uint32], borders: Sequence[int]
    ) -> NDArray[np.int32] | None:
        """Its escapes, or None if it stays bf16."""
        count, inputs = len(panels), 2 * panels.shape[1]
        room = self.compact_share * panels.size - count * _cpu.panel_words(inputs, True)
        if room < 0 or inputs > _cpu.MOST_COMPACT_INPUTS or any(at % _cpu.QUAD for at in borders):
            return None
        tables, counts = np.empty((count, 16), np.uint8), np.zeros(count, np.int32)
        self._device.compact(panels, tables, counts, None)
        if (most := int(counts.sum())) * _cpu.ESCAPE_WORDS > room:
            return None
        escapes = np.empty((most + 1, _cpu.ESCAPE_WORDS), np.int32)
        self._device.compact(panels, tables, counts, escapes)
        return escapes

    def _finished(
        self,
        panels: NDArray[np.uint32],
        borders: Sequence[int],
        bias: NDArray[np.float32] | None,
        outputs: int,
        gated: bool,
    ) -> CpuMatrix:
        """Takes what it needs of the slab, where `panels` lie."""
        escapes, inputs = self._compacted(panels, borders), 2 * panels.shape[1]
        size = 4 * len(panels) * _cpu.panel_words(inputs, escapes is not None)
        host.clear(self._slab[size : panels.nbytes])
        memory, self._slab = self._slab[:size], self._slab[size:]
        words, groups = memory.view(np.uint32).reshape(len(panels), -1), self._groups(borders)
        native = _cpu.Matrix(words, escapes, bias, groups, outputs, inputs, gated)
        return CpuMatrix(native, outputs, inputs, _from_first(borders), escapes is not None)

    def _groups(self, borders: Sequence[int]) -> NDArray[np.int32] | None:
        return _from_first(group_borders(borders)) if self._arithmetic == 2 else None

    def _pack(self, part: Stored, *where: NDArray[np.integer] | int | None) -> None:
        rows = part if part.strides[1] == part.itemsize else np.ascontiguousarray(part)
        self._device.pack(rows, _STORED_TYPES.index(part.dtype), *where)

    def stacked(
        self,
        parts: Sequence[Stored],
        borders: Sequence[int],
        bias: NDArray[np.float32] | None = None,
        outputs: int = 0,
        each: int = 0,
    ) -> CpuMatrix:
        """With `each`, a part takes that many outputs, whatever its length."""
        outputs, groups = max(outputs, sum(map(len, parts))), self._groups(borders)
        panels = self._panels(_whole_panels(outputs), parts[0].shape[1])
        row = 0
        for part in filter(len, parts):
            self._pack(part, panels, groups, row, 0, 1)
            row += each or len(part)
        bias = None if bias is None else _padded(bias, outputs)
        return self._finished(panels, borders, bias, outputs, False)

    def gated(
        self,
        gates: Sequence[Stored],
        ups: Sequence[Stored],
        bias: NDArray[np.float32] | None,
        outputs: int,
    ) -> CpuMatrix:
        """Panels of a gate and of its up alternate, and each gate starts a panel."""
        rows, inputs = gates[0].shape
        panels, groups = self._panels(2 * _whole_panels(outputs), inputs), self._groups([0, inputs])
        for nth, pair in enumerate(zip(gates, ups, strict=True)):
            for first, part in enumerate(pair):
                self._pack(part, panels, groups, nth * _whole_panels(rows), first, 2)
        if bias is not None:
            halves = [_padded(half, rows).reshape(-1, _PANEL) for half in np.split(bias, 2, -1)]
            bias = np.stack(halves, axis=1).ravel()
        return self._finished(panels, [0, inputs], bias, outputs, True)

    def experts(self, weights: ExpertWeights) -> _cpu.Experts:
        count, bias, kind = len(weights.gate), weights.down_bias, weights.activation
        inner, hidden = map(_whole_panels, weights.gate[0].shape)
        gate_up = self.gated(weights.gate, weights.up, weights.gate_up_bias, count * inner)
        bias = None if bias is None else _padded(bias, hidden).ravel()
        down = self.stacked(weights.down, weights.borders, bias, count * hidden, hidden)
        gate = (
            (2, kind.limit, kind.alpha) if isinstance(kind, Clamp) else (int(kind != "silu"), 0, 0)
        )
        return _cpu.Experts(weights.first, count, gate_up.native, down.native, down.slices, *gate)
