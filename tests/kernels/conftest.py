import numpy as np
import pytest

from lockstep.kernels.cpu import backend as cpu

NEVER = 1 << 30
BF16, COMPACT = 0, 9  # However many escapes that takes.


@pytest.fixture(scope="module")
def backends():
    return [
        cpu.CpuBackend(threads, isa, compact_share=share)
        for isa in cpu.instruction_sets()
        for threads, share in ((1, BF16), (3, BF16), (2, COMPACT))
    ]


@pytest.fixture(scope="module")
def builds():
    """Of arithmetic 2. The multiplier takes no rows, or those of a tile or more, or any."""
    return [
        cpu.CpuBackend(threads, isa, arithmetic=2, multiplier_rows=rows, compact_share=share)
        for isa in cpu.instruction_sets(2)
        for threads, rows, share in (
            (1, NEVER, BF16),
            (2, 6, COMPACT),
            (3, 1, BF16),
            (1, NEVER, COMPACT),
        )
    ]


class _PoisonedNumpy:
    """Each new result starts as NaN, so an element that a kernel leaves unwritten shows."""

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype):
        values = np.empty(shape, dtype)
        values.view(np.uint8)[...] = 0xFF
        return values


@pytest.fixture(autouse=True)
def _poisoned(monkeypatch):
    monkeypatch.setattr(cpu, "np", _PoisonedNumpy())
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def rng(request):
    return np.random.default_rng(request.param)
