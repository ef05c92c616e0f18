"""Every quantised format through every matmul: each build against the reference, bit for bit."""

import numpy as np
import pytest

from lockstep.kernels import bf16
from lockstep.kernels.cpu.backend import CpuBackend
from lockstep.kernels.experts import ExpertWeights, Routes
from lockstep.kernels.quantised import E4M3, Codes, Format, Quantised, dequantised
from tests.kernels.arrays import agree, floats, halves, on_grids, spread, stream

FORMATS = [
    Format("int4", 32, "bfloat16"),
    Format("int4", 128, "float16", zeros=True),
    Format("int4", 48, "float32", zeros=True),
    Format("int4", 32, "float16", zeros=True, ordered=True),
    Format("int8", 0, "bfloat16"),
    Format("int8", 256, "float32", zeros=True),
    Format("int8", 128, "bfloat16", ordered=True),
    Format("fp4", 32, "e8m0"),
    Format("fp4", 16, "e4m3"),
    Format("fp8", 0, "float32"),
    Format("fp8", 128, "float32"),
]
each_format = pytest.mark.parametrize(
    "form", FORMATS, ids=lambda f: f"{f.values}-{f.block}-{f.scales}" + "-ordered" * f.ordered
)


def whole(form, read):
    def unpack(rows, columns):
        zeros = None if read.zeros is None else read.zeros[rows]
        order = None if read.order is None else read.order[columns]
        return Codes(read.codes[rows][:, columns], read.scales[rows], zeros, read.factor, order)

    return Quantised(form, *map(range, read.codes.shape), unpack)


def made_up(rng, form, outputs, inputs):
    shape, half = (outputs, -(-inputs // (form.block or inputs))), 1 << form.bits - 1
    codes = np.int8(rng.integers(-half, half, (outputs, inputs)))
    if form.values in ("fp4", "fp8"):
        codes = np.uint8(rng.integers(2 * half, size=codes.shape))
        codes[np.isnan(E4M3[codes])] = 0
        codes[::3] &= 0x9F  # Rows of small values, and in some of them one large one.
        codes[::6, 5] = half - 2
    scales = floats(rng, *shape) / half
    scales = {
        "float32": scales,
        "float16": np.float16(scales),
        "bfloat16": bf16.narrow(scales),
        "e4m3": np.uint8(rng.integers(127, size=shape) + 128 * rng.integers(2, size=shape)),
        "e8m0": np.uint8(rng.integers(115, 127, shape)),
    }[form.scales]
    zeros = np.int8(rng.integers(-half, half, shape)) if form.zeros else None
    order = np.int32(rng.permutation(inputs) // form.block) if form.ordered else None
    return Codes(codes, scales, zeros, rng.random() / 300 if form.scales == "e4m3" else 1.0, order)


def matrix(rng, form, outputs, inputs):
    return whole(form, made_up(rng, form, outputs, inputs))


@each_format
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 19])
def test_every_matmul(builds, form, rows):
    rng = np.random.default_rng([rows, FORMATS.index(form)])
    inputs, outputs = int(rng.choice([16, 144, 1104])), int(rng.choice([70, 80, 115]))
    first, second = (matrix(rng, form, outputs, inputs) for _ in "12")
    x, bias = spread(rng, rows, inputs), floats(rng, 2 * outputs)
    borders = (np.unique([0, inputs, *16 * rng.integers(inputs // 16, size=3)]) + 80).tolist()
    wide = matrix(rng, form, outputs, inputs + 96)[:, 80:-16]
    tokens = np.int32([-1, 0, outputs - 1, outputs + 2, outputs + 9])

    def work(backend):
        return (
            backend.matmul(on_grids(x), backend.matrix([first, second], bias)),
            backend.gated_matmul(on_grids(x), backend.gated_matrix(first, second, bias), "silu"),
            backend.exact_matmul(halves(x), backend.projection(wide, borders), stream(rows)),
            backend.embed(backend.matrix([first], outputs=outputs + 5), tokens, 1.5).residual,
        )

    y, *_ = agree(builds, work)
    weights = np.float64(np.vstack([dequantised(part) for part in (first, second)]))
    exact = bf16.widen(on_grids(x)) @ weights.T
    rounded = form.ordered or form.values == "fp8"
    assert np.abs(y - bias - exact).max() < (1e-2 if rounded else 1e-5) * np.abs(exact).max()


@each_format
def test_experts(builds, form):
    rng, rows = np.random.default_rng(0), 21
    both = [matrix(rng, form, 2 * 304, 48) for _ in range(3)]
    gates, ups = ([own[first::2][128:] for own in both] for first in (0, 1))
    downs = [matrix(rng, form, 48, 304)[:, 128:] for _ in both]
    held = ExpertWeights(0, [128, 256, 304], gates, ups, downs)
    experts = np.int32([[0, 1 + (row < 2)] for row in range(rows)])
    x, routes = on_grids(floats(rng, rows, 48)), Routes(experts, floats(rng, rows, 2))
    [sums] = agree(builds, lambda b: [b.expert_sums(x, [b.experts(held)], routes, stream(rows))])
    assert sums[:, :48].any(1).all()


@each_format
@pytest.mark.parametrize("rows", [2, 9])
def test_the_largest_sums_and_every_kind_of_scale(builds, form, rows):
    rng, half = np.random.default_rng(0), 1 << form.bits - 1
    read = made_up(rng, form, 256, 256)
    read.codes[:] = {"fp4": 7, "fp8": 126}.get(form.values, -half)
    if form.zeros:
        read.zeros[:] = half - 1
    if form.values == "fp8":
        read.codes[200:, 7:], read.codes[199, 3] = rng.integers(256, size=(56, 249)), 127
    # Every pattern of a byte, or these: zeros, subnormals, huge values, infinities and NaN.
    patterns = read.scales.view(f"u{read.scales.itemsize}")
    ones = np.iinfo(patterns.dtype).max
    patterns[:] = (np.arange(256) << 8 * (patterns.itemsize - 1))[:, None]
    patterns[1::4] |= ones >> 8
    patterns[-1] = ones
    x = np.float32([np.full(256, 255), np.arange(256) % 128 == 0, *floats(rng, 7, 256)])[:rows]
    [y] = agree(builds, lambda b: [b.matmul(on_grids(x), b.matrix([whole(form, read)]))])
    assert np.isnan(y).any() and np.isfinite(y).any()


def test_what_the_kernels_cannot_read_is_refused():
    rng, backend = np.random.default_rng(0), CpuBackend(arithmetic=2)
    int4, int8 = (matrix(rng, FORMATS[nth], 16, 64) for nth in (0, 4))
    with pytest.raises(ValueError, match="one format"):
        backend.matrix([int4, int8])
    with pytest.raises(ValueError, match="multiples of 16"):
        backend.projection(int4, [0, 24, 64])
    with pytest.raises(ValueError, match="need arithmetic 2"):
        CpuBackend().matrix([int4])
    read = made_up(rng, FORMATS[3], 16, 64)
    read.order[9] = 2
    with pytest.raises(ValueError, match="outside the scales"):
        backend.matrix([whole(FORMATS[3], read)])
