"""Quantising at load gives bits that the matrix as bf16 alone fixes."""

import hashlib

import numpy as np
import pytest

from lockstep import _cpu
from lockstep.kernels import bf16, quantise
from lockstep.kernels.quantise import FORMATS, quantised
from lockstep.kernels.quantised import E4M3, dequantised
from lockstep.kernels.reference import quantise as reference

each_format = pytest.mark.parametrize("name", FORMATS)
seeded = pytest.mark.parametrize("rng", range(3), indirect=True)


@pytest.fixture(params=["fastest", "portable", "numpy"])
def each_form(request, monkeypatch):
    monkeypatch.delenv("LOCKSTEP_ISA", raising=False)
    if request.param == "portable":
        monkeypatch.setenv("LOCKSTEP_ISA", "portable")
    if request.param == "numpy":
        monkeypatch.setattr(quantise, "find_spec", lambda _: None)
        monkeypatch.delattr(_cpu, "quantise")


def awkward(rng, rows=67, inputs=304):
    """Rows of every size, with outliers, ties, zeros and values that are not finite."""
    x = rng.standard_t(3, (rows, inputs))
    x[::5] = np.rint(x[::5] * 4)
    x[1::7] = np.clip(x[1::7], -1, 1)
    x[2::9, :160] = 0
    x[::2] *= 2.0 ** rng.integers(-56, 42, (len(x[::2]), 1))
    odd = rng.random(x.shape) < 1e-3
    x[odd] = rng.choice([np.nan, np.inf, -np.inf, -0.0, 1e-42, 3.4e38], odd.sum())
    return np.float32(x)


def same_codes(got, wanted, blocks=slice(None)):
    assert (got.codes.dtype, got.scales.dtype) == (wanted.codes.dtype, wanted.scales.dtype)
    np.testing.assert_array_equal(got.codes, wanted.codes)
    assert got.scales.shape == wanted.scales.shape
    assert got.scales[:, blocks].tobytes() == wanted.scales[:, blocks].tobytes()


def as_reference(stored, name):
    wanted = reference.quantise(bf16.narrow(stored), FORMATS[name])
    same_codes(quantised(stored, name).read(), wanted)


@each_format
@seeded
def test_the_stored_type_and_strides_do_not_matter(name, rng, each_form):
    x = awkward(rng)
    for stored in (x, x.astype(np.float16), (x.view(np.uint32) >> 16).astype(np.uint16)):
        unaligned = np.frombuffer(b"." + stored.tobytes(), stored.dtype, offset=1).reshape(x.shape)
        for view in (stored, stored.T.copy().T, stored[::-2, ::-1], stored[:, :288:2], unaligned):
            as_reference(view, name)


@each_format
def test_every_16_bit_pattern_is_read_alike(name, each_form):
    every = np.arange(1 << 16, dtype=np.uint16).reshape(-1, 64)
    as_reference(every, name)
    as_reference(every.view(np.float16), name)
    for low in (1, 0x8000, 0xFFFF):
        as_reference((every.astype(np.uint32) << 16 | low).view(np.float32), name)


@each_format
def test_threads_do_not_matter(name, monkeypatch):
    monkeypatch.setattr(quantise, "_cores", lambda: 3)
    as_reference(awkward(np.random.default_rng(0), 1001, 576), name)


@each_format
@seeded
def test_a_shard_has_the_whole_matrixs_codes(name, rng, each_form):
    view = quantised(awkward(rng), name)
    whole = view.read()
    for _ in range(10):
        begin, end = 16 * np.sort(rng.choice(20, 2, replace=False))
        rows = slice(*rng.integers(67, size=2), rng.choice([1, 1, 2, -1]))
        shard = view[rows, begin:end]
        wanted = type(whole)(whole.codes[rows, begin:end], whole.scales[rows])
        same_codes(shard.read(), wanted, shard.blocks_at(range(end - begin)))


@each_format
def test_the_bits_are_pinned(name, each_form):
    noise = np.frombuffer(hashlib.shake_128(b"weights").digest(1 << 17), np.int8)
    read = quantised(np.float32(noise.reshape(-1, 256, 4).sum(-1))[:, :208] / 999, name).read()
    digest = hashlib.sha256(read.codes.tobytes() + read.scales.tobytes()).hexdigest()
    assert (
        digest[:16]
        == {"fp8": "d3ac55ffb0ead5fe", "int8": "8b05f2f65d77f256", "int4": "b17090bd7a855798"}[name]
    )


@each_format
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 2.0**40])
def test_a_weight_that_is_too_large_makes_its_block_nan(name, value, each_form):
    x, block = np.ones((3, 384), np.float32), FORMATS[name].block
    x[1, block + 5] = value
    wanted = np.zeros(x.shape, bool)
    wanted[1, block : 2 * block] = True
    np.testing.assert_array_equal(np.isnan(dequantised(quantised(x, name))), wanted)


@each_format
def test_zeros_stay_zeros_and_tiny_weights_stay_tiny(name, each_form):
    x = np.float32([0, -0.0, 1e-42, 2.0**-51, 2.0**-50, -(2.0**-46)])[:, None].repeat(48, 1)
    back = dequantised(quantised(x, name))
    assert not back[:4].any()
    assert (np.abs(back - x) <= np.abs(x)).all()


@pytest.mark.parametrize(("name", "most"), [("fp8", 0.027), ("int8", 0.007), ("int4", 0.085)])
@pytest.mark.parametrize("size", [2.0**-40, 0.02, 2.0**37])
def test_the_error_is_small_at_any_size(name, most, size):
    x = bf16.rounded(np.float32(np.random.default_rng(0).normal(size=(64, 576)) * size))
    assert np.std((dequantised(quantised(x, name)) - x) / size) < most


def test_fp8_takes_the_nearest_value_and_of_two_the_even_one(each_form):
    sizes = bf16.widen(np.arange(0x3A00, 0x43E1, dtype=np.uint16))  # 2^-11 to 448
    x = np.full((len(sizes), 16), 448, np.float32)
    x[:, 0], x[:, 1] = sizes, -sizes
    evens_first = np.r_[0:127:2, 1:127:2]
    wanted = evens_first[np.abs(sizes[:, None] - E4M3[evens_first]).argmin(1)]
    codes = quantised(x, "fp8").read().codes
    np.testing.assert_array_equal(codes[:, :2], np.c_[wanted, wanted + 128])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"stored": 2}, "stored type"),
        ({"source": np.zeros(64, np.uint16)}, "a matrix"),
        ({"source": np.zeros((4, 40), np.uint16)}, "inputs must be a multiple of 16"),
        ({"values": "fp4"}, "int4, int8 or fp8"),
        ({"block": 256}, "up to 128"),
        ({"threads": 0}, "one thread"),
        ({"codes": np.zeros((3, 64), np.int8)}, "codes has the wrong shape"),
        ({"scales": np.zeros((4, 2), np.float32)}, "scales has the wrong shape"),
    ],
)
def test_the_extension_refuses_bad_arguments(change, complaint):
    good = {"source": np.zeros((4, 64), np.uint16), "stored": 0, "values": "int4", "block": 32}
    good |= {"threads": 1, "portable": False}
    good |= {"codes": np.zeros((4, 64), np.int8), "scales": np.zeros((4, 2), np.uint16)}
    with pytest.raises(ValueError, match=complaint):
        _cpu.quantise(*(good | change).values())
