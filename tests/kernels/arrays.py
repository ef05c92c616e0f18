"""Arguments for the kernels, and the comparison of their results."""

import numpy as np
import pytest

from lockstep.kernels import bf16
from lockstep.kernels.grid import group_borders
from lockstep.kernels.interface import Layout, Stream
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.backend import ReferenceBackend
from tests.kernels import reference as ref

seeded = pytest.mark.parametrize("rng", range(12), indirect=True)


def fenced(values):
    """The same array with NaN on both sides, so a stray read shows."""
    room = np.full(values.nbytes + 512, 0xFF, np.uint8)
    inside = room[256:-256].view(values.dtype).reshape(values.shape)
    inside[...] = values
    return inside


def floats(rng, *shape):
    """Of many sizes, so that the order of a sum matters."""
    return fenced(np.float32(rng.normal(size=shape) * 2.0 ** rng.integers(-6, 2, shape)))


def halves(values):
    return fenced((ref.bf16(values).view(np.uint32) >> 16).astype(np.uint16))


def same(actual, expected):
    actual = bf16.widen(actual) if actual.dtype == np.uint16 else actual
    assert actual.shape == expected.shape
    assert (np.isnan(actual) == np.isnan(expected)).all()
    differ = (actual.view(np.uint32) != expected.view(np.uint32)) & ~np.isnan(expected)
    assert not differ.any(), f"{actual[differ][:4]} != {expected[differ][:4]}"


def stream(rows, width=2, residual=None):
    residual = np.zeros((rows, width), np.float32) if residual is None else fenced(residual)
    return Stream(residual, np.zeros(rows, np.int32), np.zeros(rows, np.uint32))


def layout_of(spans, tables):
    positions = [np.arange(*span) for span in spans]
    slots = [table[p // 64] * 64 + p % 64 for table, p in zip(tables, positions, strict=True)]
    starts = np.cumsum([0, *map(len, positions)])
    return Layout(*map(np.int32, (starts, np.hstack(positions), np.hstack(slots), tables)))


def agree(builds, work):
    """`work` takes a backend and returns arrays. Returns the reference's."""
    wanted = work(ReferenceBackend())
    for backend in builds:
        for got, expected in zip(work(backend), wanted, strict=True):
            if got.dtype in (np.uint16, np.float32):
                same(got, bf16.widen(expected) if got.dtype == np.uint16 else expected)
            else:
                np.testing.assert_array_equal(got, expected, backend.isa)
    return wanted


def spread(rng, rows, inputs):
    """Each group has a size of its own, so the order of the groups matters."""
    sizes = np.repeat(2.0 ** rng.integers(-3, 3, (rows, -(-inputs // 128))), 128, 1)
    return floats(rng, rows, inputs) * np.float32(sizes[:, :inputs])


def on_grids(x):
    return halves(numbers.grids(x, group_borders([0, x.shape[1]])))
