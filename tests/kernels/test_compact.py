"""Weights in 12 bits lose nothing. The other kernel tests multiply them too."""

import numpy as np
import pytest

from lockstep import _cpu
from lockstep.kernels import bf16, host
from lockstep.kernels.cpu.backend import CpuBackend, instruction_sets
from lockstep.kernels.cpu.matrices import Packer
from lockstep.workers.model.spec import UnfitError
from lockstep.workers.startup.cpu_start import checked
from tests.kernels.arrays import halves, seeded

each_build = pytest.mark.parametrize("isa", instruction_sets())


def there_and_back(isa, weights, threads=3):
    """As bits, with none of the rounding that loading does."""
    (outputs, inputs), device = weights.shape, _cpu.Device(isa, threads, 1)
    count = outputs // _cpu.PANEL
    # They start off a cache line, so no kernel can count on one.
    panels = host.pages(weights.nbytes + 4)[4:].view(np.uint32).reshape(count, -1, _cpu.PANEL)
    panels[:] = weights.view(np.uint32).reshape(count, _cpu.PANEL, -1).swapaxes(1, 2)
    tables, counts = np.zeros((count, 16), np.uint8), np.zeros(count, np.int32)
    device.compact(panels, tables, counts, None)
    escapes = np.zeros((counts.sum() + 1, _cpu.ESCAPE_WORDS), np.int32)
    device.compact(panels, tables, counts, escapes)
    words = panels.ravel()[: count * _cpu.panel_words(inputs, True)].reshape(count, -1)
    matrix = _cpu.Matrix(words, None, None, outputs, inputs, False, escapes)
    back = np.empty(weights.shape, np.float32)
    device.gather(matrix, np.arange(outputs, dtype=np.int32), back)
    np.testing.assert_array_equal(back.view(np.uint32), np.uint32(weights) << 16)
    return counts


@each_build
def test_every_bf16_pattern_comes_back(isa):
    every = np.arange(1 << 16, dtype=np.uint16)
    assert not there_and_back(isa, every.reshape(-1, 256)).any()  # 16 high bytes in each panel
    shuffled = np.random.default_rng(0).permutation(every).reshape(-1, 64)
    assert (there_and_back(isa, shuffled) == 64 // _cpu.QUAD).all()  # Every quad is an escape.


@each_build
@seeded
def test_tensors_with_outliers_come_back(isa, rng):
    shape = 16 * rng.integers(1, 40), 8 * rng.integers(8, 50)
    weights = bf16.narrow(np.float32(rng.normal(size=shape)))
    odd = rng.random(shape) < rng.choice([1e-4, 1e-3, 1e-2, 0.3])
    odd[-1, -1] = odd[0, 0] = True
    weights[odd] = rng.integers(1 << 16, size=odd.sum())
    there_and_back(isa, weights, rng.integers(1, 4))


def usual(outputs, inputs):
    return halves(np.float32(np.random.default_rng(0).normal(size=(outputs, inputs))))


@pytest.mark.parametrize("arithmetic", [1, 2])
def test_a_tensor_that_packs_badly_stays_bf16(arithmetic):
    backend, weights = CpuBackend(arithmetic=arithmetic, compact_share=0.8), usual(256, 512)
    assert backend.matrix([weights]).compact
    assert not backend.matrix([weights[:, :500]]).compact
    assert backend.projection(weights, [0, 64, 512]).compact
    assert not backend.projection(weights, [0, 60, 512]).compact
    weights[::2] += 24 << 7  # Every other row is 2^24 times the rest.
    assert not backend.matrix([weights]).compact


@pytest.mark.parametrize("outputs", [40, 9000], ids=["within a page", "over many"])
def test_the_room_that_a_matrix_gives_back_is_zeros_again(outputs):
    backend = CpuBackend(compact_share=0.8)
    assert backend.matrix([usual(outputs, 1024)]).compact
    padded = backend.matrix([usual(1, 1024)], outputs=outputs)
    rows = backend.embed(padded, np.arange(-1, outputs + 1, dtype=np.int32), 1.0).residual
    assert np.flatnonzero(rows.any(1)).tolist() == [1]


def test_clearing_leaves_what_lies_beside():
    memory = host.pages(5 * host.HUGE_PAGE)
    memory[:] = 1
    host.clear(memory[7:][:-9])
    assert memory.sum() == memory[:7].sum() + memory[-9:].sum() == 16


def test_the_environment_can_keep_weights_in_bf16(monkeypatch):
    weights = usual(64, 512)
    assert CpuBackend().matrix([weights]).compact == (instruction_sets()[0] != "portable")
    monkeypatch.setenv("LOCKSTEP_WEIGHT_BITS", "16")
    assert not CpuBackend().matrix([weights]).compact
    monkeypatch.setenv("LOCKSTEP_WEIGHT_BITS", "8")
    with pytest.raises(ValueError, match="LOCKSTEP_WEIGHT_BITS is '8'; it may be 12 or 16"):
        CpuBackend()


def test_a_rank_refuses_to_start_if_escapes_come_back_wrong(monkeypatch):
    compacted = Packer._compacted

    def spoilt(*arguments):
        if (escapes := compacted(*arguments)) is not None:
            escapes[:, 1] ^= 1
        return escapes

    checked(CpuBackend(compact_share=0.1))  # Too small for the known answers' weights to be packed.
    monkeypatch.setattr(Packer, "_compacted", spoilt)
    checked(CpuBackend(compact_share=0))
    with pytest.raises(UnfitError, match="12-bit weights against bf16"):
        checked(CpuBackend(compact_share=0.1))
