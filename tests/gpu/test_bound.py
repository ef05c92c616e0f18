"""Attacks on the bound that makes a group's sum exact, with every simulated adder.

The operands are rounded by the Triton kernels' own functions.
"""

import numpy as np
import pytest

from lockstep.kernels import bf16
from lockstep.kernels.gpu.simulated.tensor_core import ADDERS
from lockstep.kernels.reference import attention, numbers
from tests.gpu.apart import interpreted

F = np.float32
ROWS = 64


def hostile(rng, size):
    """Groups of bf16 values, eight of each kind."""

    def uniform(low, high):
        return rng.uniform(low, high, (8, size))

    level = rng.uniform(1, 2, (8, 1))
    # The sum of squares is just under a power of four, where the unit is finest.
    fullest = uniform(0.9, 1)
    fullest *= 0.985 / np.linalg.norm(fullest, axis=1, keepdims=True)
    outlier = uniform(0, 2.0**-10)
    outlier[:, 0] = 255 / 128
    cancelling = level * uniform(0.98, 1) * np.where(np.arange(size) < size // 2, 1, -1)
    few = np.where(np.arange(size) < rng.integers(1, 5, (8, 1)), 127 / 128, uniform(0, 2.0**-7))
    spread = rng.normal(size=(8, size)) * 2.0 ** uniform(-14, 0)
    kinds = (
        level * np.ones(size),
        fullest,
        outlier,
        cancelling,
        few,
        spread,
        uniform(0, 1),
        -fullest,
    )
    return bf16.rounded(np.concatenate(kinds) * 2.0 ** rng.choice([-49, -40, 0, 0, 37], (ROWS, 1)))


def sums(a, b):
    start = np.zeros((len(a), len(b)), F)
    with np.errstate(all="ignore"):
        return [adder.dot(a, b.T, start) for adder in ADDERS.values()]


def assert_exact(a, b):
    """Products are whole units, fewer than 2^53 in all, so float64 has the true sum."""
    with np.errstate(all="ignore"):
        exact = np.float64(a) @ np.float64(b).T
    for result in sums(a, b):
        np.testing.assert_array_equal(result, exact)


def assert_adders_disagree(a, b):
    one, two, three = sums(a, b)
    assert min(np.sum(one != two), np.sum(one != three), np.sum(two != three)) > 20


@pytest.mark.parametrize("size", [24, 128, 256])
@interpreted
def test_groups_on_their_grids_have_exact_sums(size):
    from tests.gpu.rounding import on_grids

    rng, fullest = np.random.default_rng(size), 0
    for _ in range(4):
        x, w = hostile(rng, size), hostile(rng, size)
        assert_adders_disagree(x, w)
        x[rng.choice(ROWS, 4, replace=False), -1] = np.nan, np.inf, -np.inf, 2.0**40
        a, b = on_grids(x), on_grids(w)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(a, numbers.grid(x))
        assert np.isnan(a).all(1).sum() == 4 and np.isfinite(b).all()
        assert_exact(a, b)
        assert_exact(b, b)
        integers = np.ldexp(np.float64(b), -numbers.unit_exponent(w))
        fullest = max(fullest, (integers**2).sum(1).max())
    assert 0.95 * 2**24 < fullest < 2**24


@interpreted
def test_probabilities_times_values_have_exact_sums():
    from tests.gpu.rounding import probabilities

    rng, fullest = np.random.default_rng(0), 0
    for _ in range(8):
        weights = np.abs(hostile(rng, 64)) * F(rng.uniform(1, 1.01, (ROWS, 64)))
        # Half of the blocks add up to just under the border between two units.
        weights[::2] *= F(0.992) / weights[::2].sum(1, keepdims=True).clip(2.0**-50)
        weights *= F(2.0**-8) ** rng.choice([1, 6], (ROWS, 1)).astype(F)
        weights[1] = 0
        integers = attention.split_values(hostile(rng, 64).T)[0].T
        integers[:4] = 510 * np.array([[1], [-1], [1], [1]])
        integers[2, 32:], integers[3, 1::2] = -510, 255
        integers[32:] = bf16.rounded(np.rint(rng.uniform(-100, 510, (32, 64))))
        assert_adders_disagree(bf16.rounded(weights), integers)
        p = probabilities(weights)
        np.testing.assert_array_equal(p, attention.probabilities(weights))
        assert_exact(p, integers)
        unit = numbers.exponent(numbers.tree(weights) * F(1 + 2**-7)) - 14
        fullest = max(fullest, 510 * np.ldexp(np.float64(p), -unit).sum(1).max())
    assert 0.98 * 2**24 < fullest < 2**24
