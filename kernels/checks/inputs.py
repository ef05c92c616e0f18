"""Made-up inputs, the same on every host and with every version of numpy."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.interface import Backend, Layout, Stream


def made_up(name: str, *shape: int) -> NDArray[np.float32]:
    """Numbers in [-1/2, 1/2) that depend on the name alone."""
    raw = hashlib.shake_128(name.encode()).digest(2 * int(np.prod(shape)))
    return (np.frombuffer(raw, "<i2").astype(np.float32) / np.float32(1 << 16)).reshape(shape)


def bf16_values(name: str, *shape: int) -> NDArray[np.uint16]:
    return bf16.narrow(made_up(name, *shape))


def blank_stream(backend: Backend, rows: int) -> Stream:
    """For the kernels that need only somewhere to put flags."""
    return Stream(None, backend.upload(np.zeros(rows, np.int32)), None)


def one_sequence(backend: Backend, span: range, table: NDArray[np.int32]) -> Layout:
    """A block may be in `table` many times, which makes a long context out of few rows."""
    positions, size = np.array(span, np.int32), backend.block_size
    slots = table[positions // size] * size + positions % size
    starts = np.array([0, len(span)], np.int32)
    return Layout(*map(backend.upload, (starts, positions, slots, table[None])))
