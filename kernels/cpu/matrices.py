"""Packs a checkpoint's weights into the panels that the C++ kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from lockstep import _cpu
from lockstep.kernels import host
from lockstep.kernels.cpu.codes import Placed, coding_of, pack_codes, stay_quantised
from lockstep.kernels.experts import Clamp, ExpertWeights
from lockstep.kernels.grid import group_borders
from lockstep.kernels.interface import Linear
from lockstep.kernels.quantised import Quantised, dequantised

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
        self._device, self._arithmetic, self._compact_share = device, arithmetic, compact_share
        self._slab: NDArray[np.uint8] = np.empty(0, np.uint8)

    def _room(self, panels: int, words: int) -> NDArray[np.uint32]:
        """Zeros, at the slab's start. Matrices lie end to end, so small ones share huge pages and a
        step reads straight on."""
        size = 4 * panels * words
        if size > len(self._slab):
            self._slab = host.pages(max(size, _SLAB))
        return self._slab[:size].view(np.uint32).reshape(panels, words)

    def _taken(self, panels: int, words: int) -> NDArray[np.uint32]:
        room = self._room(panels, words)
        self._slab = self._slab[room.nbytes :]
        return room

    def _compacted(
        self, panels: NDArray[np.uint32], borders: Sequence[int]
    ) -> NDArray[np.int32] | None:
        """Its escapes, or None if it stays bf16."""
        count, inputs = len(panels), 2 * panels.shape[1]
        room = self._compact_share * panels.size - count * _cpu.panel_words(inputs, True)
        if room < 0 or inputs > _cpu.MOST_COMPACT_INPUTS or any(at % _cpu.QUAD for at in borders):
            return None
        tables, counts = np.empty((count, 16), np.uint8), np.zeros(count, np.int32)
        self._device.compact(panels, tables, counts, None)
        if (most := int(counts.sum())) * _cpu.ESCAPE_WORDS > room:
            return None
        escapes = np.empty((most + 1, _cpu.ESCAPE_WORDS), np.int32)
        self._device.compact(panels, tables, counts, escapes)
        return escapes

    def _packed(
        self,
        parts: Sequence[Placed],
        borders: Sequence[int],
        bias: NDArray[np.float32] | None,
        outputs: int,
        gated: bool,
    ) -> CpuMatrix:
        inputs, count = parts[0].part.shape[1], _whole_panels(outputs) // _PANEL * (1 + gated)
        groups = _from_first(group_borders(borders)) if self._arithmetic == 2 else None
        common, escapes = (bias, groups, outputs, inputs, gated), None
        if stay_quantised(parts):
            coding, blocks = (
                coding_of(parts),
                _from_first(parts[0].part.format.block_borders(borders)),
            )
            words = self._taken(count, coding.panel_words(inputs, len(blocks) - 1))
            native = _cpu.Matrix(words, *common, None, coding, blocks)
            pack_codes(self._device, native, parts, blocks)
        else:
            panels = self._room(count, _cpu.panel_words(inputs, False)).reshape(count, -1, _PANEL)
            for placed in parts:
                self._pack(placed, panels, groups, 1 + gated)
            escapes = self._compacted(panels, borders)
            words = self._taken(count, _cpu.panel_words(inputs, escapes is not None))
            host.clear(self._slab[: panels.nbytes - words.nbytes])
            native = _cpu.Matrix(words, *common, escapes)
        return CpuMatrix(native, outputs, inputs, _from_first(borders), escapes is not None)

    def _pack(
        self,
        placed: Placed,
        panels: NDArray[np.uint32],
        groups: NDArray[np.int32] | None,
        step: int,
    ) -> None:
        rows = dequantised(placed.part) if isinstance(placed.part, Quantised) else placed.part
        rows = rows if rows.strides[1] == rows.itemsize else np.ascontiguousarray(rows)
        where = placed.first_output, placed.first_panel, step
        if len(rows):
            self._device.pack(rows, _STORED_TYPES.index(rows.dtype), panels, groups, *where)

    def stacked(
        self,
        parts: Sequence[Linear],
        borders: Sequence[int],
        bias: NDArray[np.float32] | None = None,
        outputs: int = 0,
        each: int = 0,
    ) -> CpuMatrix:
        """With `each`, a part takes that many outputs, whatever its length."""
        *firsts, end = accumulate((each or len(part) for part in parts), initial=0)
        outputs = max(outputs, end)
        bias = None if bias is None else _padded(bias, outputs)
        return self._packed(list(map(Placed, parts, firsts)), borders, bias, outputs, False)

    def gated(
        self,
        gates: Sequence[Linear],
        ups: Sequence[Linear],
        bias: NDArray[np.float32] | None,
        outputs: int,
    ) -> CpuMatrix:
        """Panels of a gate and of its up alternate, and each gate starts a panel."""
        rows, inputs = gates[0].shape
        parts = [
            Placed(part, nth * _whole_panels(rows), first)
            for nth, pair in enumerate(zip(gates, ups, strict=True))
            for first, part in enumerate(pair)
        ]
        if bias is not None:
            halves = [_padded(half, rows).reshape(-1, _PANEL) for half in np.split(bias, 2, -1)]
            bias = np.stack(halves, axis=1).ravel()
        return self._packed(parts, [0, inputs], bias, outputs, True)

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
