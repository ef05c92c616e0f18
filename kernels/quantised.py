"""A quantised matrix as every backend is given it, whatever layout its checkpoint has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.grid import group_borders

ALIGNMENT = 16
"""A quantised matrix's inputs, its blocks and the borders of its slices are multiples of this."""

_PIECE = 1 << 21  # weights that are unpacked at a time


def _small_floats(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """The value of each bit pattern, if none stood for infinity or NaN."""
    exponents, mantissas = np.divmod(
        np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits
    )
    fractions = mantissas / (1 << mantissa_bits) + (exponents > 0)
    sizes = np.ldexp(fractions, np.maximum(exponents, 1) + 1 - (1 << exponent_bits - 1))
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E2M1 = _small_floats(2, 1)
E4M3 = np.where(np.arange(256) % 128 == 127, np.float32(np.nan), _small_floats(4, 3))
E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


class Format(Struct, frozen=True):
    """A weight is `(value - zero) * scale`. Matrices that are stacked must have one format."""

    values: Literal["int4", "int8", "fp4", "fp8"]
    block: int  # inputs that share a scale and a zero, from input 0 on; 0 for a whole row
    scales: Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"]  # float32, for fp8 values
    zeros: bool = False  # for integers only
    ordered: bool = False  # act-order, for integers only: each input names its block

    @property
    def bits(self) -> int:
        return int(self.values[-1])

    def block_borders(self, borders: Sequence[int]) -> list[int]:
        """The groups of the slices between `borders`, cut again wherever the scale changes."""
        if self.ordered or not self.block:
            return group_borders(borders)
        first = -(-borders[0] // self.block) * self.block
        return sorted({*group_borders(borders), *range(first, borders[-1], self.block)})


@dataclass(frozen=True, slots=True)
class Codes:
    """Some rows and columns of a matrix, unpacked. The arrays may have any strides."""

    codes: NDArray[Any]  # [rows, columns]: signed integers as int8, or a float's bits as uint8
    # [rows, blocks]: those of the whole row, of which only these columns' need be right. bfloat16
    # is held as uint16, and e4m3 and e8m0 as uint8.
    scales: NDArray[Any]
    zeros: NDArray[np.int8] | None = None  # as `scales`, in the range of the signed codes
    factor: float = 1.0  # of every scale, as float32; for e4m3 scales only
    order: NDArray[np.int32] | None = None  # [columns]: each one's block


@dataclass(frozen=True, slots=True)
class Quantised:
    """A view of a matrix, which is sliced as an array is. Nothing is read until it is unpacked."""

    format: Format
    rows: range
    columns: range  # They follow one another.
    unpack: Callable[[range, range], Codes]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "Quantised":
        rows, columns = (*(index if isinstance(index, tuple) else [index]), *[slice(None)] * 2)[:2]
        return replace(self, rows=self.rows[rows], columns=self.columns[columns])

    def read(self) -> Codes:
        return self.unpack(self.rows, self.columns)

    def pieces(self) -> Iterator[tuple[int, Codes]]:
        """A few rows at a time, each with the number of its first, so that memory is bounded."""
        step = max(_PIECE // len(self.columns) // 16, 1) * 16
        return ((at, self[at : at + step].read()) for at in range(0, len(self), step))

    def blocks_at(self, columns: Sequence[int]) -> NDArray[np.intp]:
        """The block of each of these columns of the view, unless it is ordered."""
        block = self.format.block or self.columns.stop
        return (np.array(columns, np.intp) + self.columns.start) // block


@np.errstate(all="ignore")
def values_and_scales(matrix: Quantised) -> tuple[Any, Any]:
    """Of each weight, as float32. Zeros are taken from the values."""
    form, read = matrix.format, matrix.read()
    blocks = matrix.blocks_at(range(matrix.shape[1])) if read.order is None else read.order
    floats = {"fp4": E2M1, "fp8": E4M3}.get(form.values)
    values = read.codes.astype(np.float32) if floats is None else floats[read.codes]
    values = values if read.zeros is None else values - read.zeros[:, blocks]
    bytes_mean = {"e4m3": E4M3, "e8m0": E8M0}.get(form.scales)
    scales = bf16.as_float32(read.scales) if bytes_mean is None else bytes_mean[read.scales]
    return values, (scales * np.float32(read.factor))[:, blocks]


@np.errstate(all="ignore")
def dequantised(matrix: Quantised) -> Any:
    return np.multiply(*values_and_scales(matrix))
