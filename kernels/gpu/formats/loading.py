"""Loads a matrix a piece at a time, as bf16 or as codes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.gpu import grids
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.formats.decoding import NAN_BITS, e4m3
from lockstep.kernels.gpu.functions import bits_of, ceil_div, kernel, launch, own_rows
from lockstep.kernels.gpu.grids import ELEMENTS, Groups, multiples, top_exponent, unit_exponent
from lockstep.kernels.gpu.transfers import Staging
from lockstep.kernels.interface import Linear
from lockstep.kernels.quantised import ALIGNMENT, Codes, Format, Quantised

_SCALE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "e4m3": 1, "e8m0": 1}


@kernel("rows blocks stride words")
def _round_fp8(
    codes: tl.tensor,
    words: tl.tensor,
    borders: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    """Put each block on its grid, where it is still e4m3. A NaN moves to the block's scale."""
    nth = own_rows(ELEMENTS // DEPTH)
    row, block = nth // blocks, nth % blocks
    column = tl.load(borders + block) + tl.arange(0, DEPTH)[None, :]
    inside = (row < rows) & (column < tl.load(borders + block + 1))
    byte = tl.load(codes + row * inputs + column, inside, 0).to(tl.int32)
    lost = tl.max(byte & 127, 1, keep_dims=True) == 127
    x = tl.where(lost, 0.0, e4m3(byte))
    top = top_exponent(x)
    bits = bits_of(multiples(x, tl.maximum(unit_exponent(x, top), top - 10)) * 2.0**-120)
    tl.store(codes + row * inputs + column, bits >> 20 & 127 | bits >> 24 & 128, inside)
    tl.store(words + tl.load(slots + block).to(tl.int64) * stride + row, NAN_BITS, lost)


class Coding:
    """Where a format's blocks lie in a matrix's groups, and so in its words."""

    def __init__(self, form: Format, groups: Groups) -> None:
        borders = groups.slices
        if any(at % ALIGNMENT for at in (form.block, *borders)):
            raise ValueError(
                f"a quantised matrix's blocks and slices must be multiples of {ALIGNMENT}, and "
                f"these have {form.block} inputs and the borders {list(borders)}"
            )
        self.format, self.groups = form, groups
        self.borders = cuts = [at - borders[0] for at in form.block_borders(borders)]
        firsts = [bisect_left(cuts, at) for at in groups.borders]
        self.blocks = max(end - begin for begin, end in pairwise(firsts))
        """In a group, at most."""
        starts = (at + borders[0] for at in groups.borders[:-1])
        masked = self.blocks > 1 and any(at % form.block for at in (groups.depth, *starts))
        if self.blocks > 1 and not masked:
            self.blocks = groups.depth // form.block
        owners = [bisect_right(groups.borders, at) - 1 for at in cuts[:-1]]
        self.slots = [g * self.blocks + nth - firsts[g] for nth, g in enumerate(owners)]
        """Each block's place, if every group had the most."""
        scale_bytes, first = _SCALE_BYTES[form.scales], int(form.scales == "e4m3")
        self._each = ceil_div(self.blocks * (scale_bytes + form.zeros), 4)
        self.words = first + groups.count * self._each
        block = form.block if self.blocks > 1 else 0
        self.text = (
            f"values {form.values} per_byte {8 // form.bits} scales {form.scales} "
            f"scale_bytes {scale_bytes} zeros {form.zeros:d} block {block} blocks {self.blocks} "
            f"masked {masked:d} phase {borders[0] % block if masked else 0} first {first} "
            f"words {self._each}"
        )
        """For `decoding.field`. A kernel's constants must be plain values."""

    def words_of(self, part: Quantised, read: Codes) -> NDArray[np.int32]:
        """`[words, rows]`."""
        rows, blocks = len(read.codes), part.blocks_at(self.borders[:-1])

        def by_group(values: NDArray[Any]) -> NDArray[np.uint8]:
            placed = np.zeros((rows, self.groups.count * self.blocks), values.dtype)
            placed[:, self.slots] = values
            return placed.view(np.uint8).reshape(rows, self.groups.count, -1)

        scales = read.scales[:, blocks]
        if self.format.values == "fp8":
            scales = np.where(np.abs(scales) < 2.0**-100, np.float32(0), scales)
        fields = [by_group(scales)]
        if read.zeros is not None:
            fields.append(by_group(read.zeros[:, blocks].view(np.uint8) + np.uint8(self.offset)))
        packed = np.concatenate(fields, 2)
        packed = np.pad(packed, ((0, 0), (0, 0), (0, 4 * self._each - packed.shape[2])))
        words = packed.reshape(rows, -1).view(np.int32)
        if self.format.scales == "e4m3":
            words = np.hstack([np.full((rows, 1), read.factor, np.float32).view(np.int32), words])
        return words.T

    @property
    def offset(self) -> int:
        """What makes its integers unsigned."""
        return 1 << self.format.bits - 1 if self.format.values.startswith("int") else 0


@dataclass(frozen=True, slots=True)
class Weights:
    """Rows of a matrix, on their grids or as codes."""

    values: torch.Tensor  # bf16 [rows, inputs], or the codes' bytes
    inputs: int
    words: torch.Tensor | None = None
    coding: Coding | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.words is None else self.words.nbytes)

    @property
    def arguments(self) -> tuple[torch.Tensor, torch.Tensor | None, int | None]:
        """The values, the words, and the stride of those."""
        return self.values, self.words, None if self.words is None else len(self)

    @property
    def blocks(self) -> int:
        """In a group, at most. It is 0 for bf16."""
        return 0 if self.coding is None else self.coding.blocks

    @property
    def form(self) -> str | None:
        return None if self.coding is None else self.coding.text


def _fill_codes(gpu: Gpu, weights: Weights, row: int, part: Quantised) -> None:
    coding, words = weights.coding, weights.words
    assert coding is not None and words is not None
    for at, read in part.pieces():
        own = slice(row + at, row + at + len(read.codes))
        words[:, own] = grids.to_device(gpu, coding.words_of(part, read))
        codes = grids.to_device(gpu, read.codes.view(np.uint8)) + coding.offset
        if coding.format.values == "fp8":
            tables = Staging(gpu, [np.array(v, np.int32) for v in (coding.borders, coding.slots)])
            count, depth = len(coding.slots), coding.groups.depth
            launch(
                _round_fp8,
                (ceil_div(len(codes) * count * depth, ELEMENTS.value),),
                *(codes, words[:, own], *tables.send(), len(codes), count),
                *(weights.inputs, len(weights)),
                DEPTH=depth,
                num_warps=8,
            )
        packed = coding.format.bits == 4
        weights.values[own] = codes[:, ::2] | codes[:, 1::2] << 4 if packed else codes


def _fill_ordered(gpu: Gpu, out: torch.Tensor, part: Quantised, groups: Groups) -> None:
    """Act-order is multiplied out and rounded to the grids, so it takes bf16's memory."""
    for at, read in part.pieces():
        assert read.order is not None
        if not 0 <= read.order.min() <= read.order.max() < read.scales.shape[1]:
            raise ValueError("an act-order matrix names a block that is outside the scales")
        order, values = grids.to_device(gpu, read.order), grids.to_device(gpu, read.codes).float()
        if read.zeros is not None:
            values -= grids.to_device(gpu, read.zeros).index_select(1, order)
        values *= grids.to_device(gpu, bf16.as_float32(read.scales)).index_select(1, order)
        grids.to_grids(values, out[at : at + len(values)], groups)


def load_weights(gpu: Gpu, parts: Sequence[Linear], rows: int, groups: Groups) -> Weights:
    """`parts` stacked, with rows of zeros up to `rows`."""
    form, *others = {part.format if isinstance(part, Quantised) else None for part in parts}
    if others:
        raise ValueError(f"matrices that are stacked must have one format, not {form} and {others}")

    def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=gpu.where)

    if form is None or form.ordered:
        weights = Weights(zeros(torch.bfloat16, rows, groups.inputs), groups.inputs)
    else:
        coding = Coding(form, groups)
        codes = zeros(torch.uint8, rows, groups.inputs * form.bits // 8)
        weights = Weights(codes, groups.inputs, zeros(torch.int32, coding.words, rows), coding)
    row = 0
    with gpu.current():
        for part in parts:
            if not isinstance(part, Quantised):
                grids.fill_weights(gpu, weights.values[row:], part, groups)
            elif part.format.ordered:
                _fill_ordered(gpu, weights.values[row:], part, groups)
            else:
                _fill_codes(gpu, weights, row, part)
            row += len(part)
    return weights
