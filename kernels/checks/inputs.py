"""Made-up inputs, the same on every host and with every version of numpy."""

import hashlib
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.interface import Backend, Layout, Stream
from lockstep.kernels.quantised import Codes, Format, Quantised

_SHIFT = 17  # values between the starts of two rows


def made_up(name: str, *shape: int) -> NDArray[np.float32]:
    """Numbers in [-1/2, 1/2) that depend on the name alone."""
    raw = hashlib.shake_128(name.encode()).digest(2 * int(np.prod(shape)))
    return (np.frombuffer(raw, "<i2").astype(np.float32) / np.float32(1 << 16)).reshape(shape)


def bf16_values(name: str, *shape: int) -> NDArray[np.uint16]:
    return bf16.narrow(made_up(name, *shape))


def made_up_codes(name: str, form: Format, outputs: int, inputs: int) -> Quantised:
    """Finite weights, mostly under 1. Rows overlap, so a large matrix takes little memory."""
    blocks, levels = -(-inputs // (form.block or inputs)), 1 << form.bits

    def numbers(part: str, width: int) -> NDArray[np.float32]:
        return made_up(f"{name}'s {part}", outputs * _SHIFT + width)

    def rows(values: NDArray[Any]) -> NDArray[Any]:
        return sliding_window_view(values, len(values) - outputs * _SHIFT)[::_SHIFT][:outputs]

    codes: NDArray[Any] = np.floor(numbers("codes", inputs) * levels).astype(np.int8)
    if form.values in ("fp4", "fp8"):
        codes = codes.view(np.uint8) & np.uint8(levels - 1)
        codes[codes & 127 == 127] = 0
    sizes = numbers("scales", blocks)
    scales: NDArray[Any] = sizes / np.float32(levels * 0.7)
    if form.scales in ("e4m3", "e8m0"):
        scales = (sizes * 12 + 120).astype(np.uint8)
    elif form.scales != "float32":
        scales = bf16.narrow(scales) if form.scales == "bfloat16" else scales.astype(np.float16)
    zeros = np.floor(numbers("zeros", blocks) * levels).astype(np.int8)
    order = (np.argsort(made_up(name, inputs), kind="stable") * blocks // inputs).astype(np.int32)

    def unpack(lines: range, columns: range) -> Codes:
        return Codes(
            rows(codes)[lines, columns.start : columns.stop],
            rows(scales)[lines],
            rows(zeros)[lines] if form.zeros else None,
            3e-4 if form.scales == "e4m3" else 1.0,
            order[columns] if form.ordered else None,
        )

    return Quantised(form, range(outputs), range(inputs), unpack)


def blank_stream(backend: Backend, rows: int) -> Stream:
    """For the kernels that need only somewhere to put flags."""
    return Stream(None, backend.upload(np.zeros(rows, np.int32)), None)


def one_sequence(backend: Backend, span: range, table: NDArray[np.int32]) -> Layout:
    """A block may be in `table` many times, which makes a long context out of few rows."""
    positions, size = np.array(span, np.int32), backend.block_size
    slots = table[positions // size] * size + positions % size
    starts = np.array([0, len(span)], np.int32)
    return Layout(*map(backend.upload, (starts, positions, slots, table[None])))
