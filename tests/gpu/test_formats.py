"""Quantised weights through every kernel under the interpreter, against the reference's bits."""

from dataclasses import replace

import numpy as np
import pytest

from lockstep.kernels import bf16
from lockstep.kernels.checks.extras import check_extras, name_of
from lockstep.kernels.checks.findings import failures
from lockstep.kernels.checks.inputs import blank_stream, made_up_codes
from lockstep.kernels.experts import ExpertWeights, Router
from lockstep.kernels.quantised import Format
from tests.gpu.apart import interpreted
from tests.gpu.test_experts import routed, rows_of
from tests.gpu.test_kernels import agreed, backends, spread

FORMATS = [
    Format("int4", 32, "bfloat16"),
    Format("int4", 128, "float16", zeros=True),
    Format("int4", 48, "float32", zeros=True),
    Format("int4", 32, "float16", zeros=True, ordered=True),
    Format("int8", 0, "bfloat16"),
    Format("int8", 64, "float16", zeros=True),
    Format("int8", 256, "bfloat16", ordered=True),
    Format("fp4", 32, "e8m0"),
    Format("fp4", 16, "e4m3"),
    Format("fp8", 0, "float32"),
    Format("fp8", 32, "float32"),
]
each_format = pytest.mark.parametrize("form", FORMATS, ids=name_of)


def changed(matrix, change):
    """`change` gives some fields of the codes anew."""

    def unpack(rows, columns):
        return replace(read := matrix.unpack(rows, columns), **change(read))

    return replace(matrix, unpack=unpack)


@each_format
@interpreted
def test_every_kernel_with_ragged_groups_and_slices_that_cut_blocks(form):
    first, second = (made_up_codes(name, form, 9, 176) for name in "ab")
    if form.scales == "e4m3":
        second = changed(second, lambda _: {"factor": 0.7})
    wide, x, bias = made_up_codes("c", form, 5, 400), rows_of(3, 176), spread(18)

    def work(backend):
        rows, table = backend.upload(x), backend.matrix([first, second], outputs=20)
        yield backend.embed(table, backend.upload(np.int32([-1, 0, 17, 19, 20])), 1.5).residual
        yield backend.matmul(rows, table)
        yield backend.gated_matmul(rows, backend.gated_matrix(first, second, bias), "silu")
        for borders in ([80, 112, 256], [128, 192, 304]):
            matrix = backend.projection(wide[:, borders[0] : borders[-1]], borders)
            yield backend.exact_matmul(rows, matrix, blank_stream(backend, 3))

    assert all(result.any() for result in agreed(work))


@pytest.mark.parametrize("form", [FORMATS[n] for n in (1, 2, 3, 7, 9)], ids=name_of)
@interpreted
def test_experts(form):
    both = [made_up_codes(name, form, 2 * 272, 48) for name in "ab"]
    gates, ups = ([own[first::2][128:] for own in both] for first in (0, 1))
    downs = [made_up_codes(name, form, 48, 272)[:, 128:] for name in "cd"]
    held = ExpertWeights(1, [128, 256, 272], gates, ups, downs, "silu", None, spread(2, 48))

    def work(backend):
        routes, stream = routed(backend, spread(5, 3), Router(3, 2))
        rows = backend.upload(rows_of(5, 48))
        return [backend.expert_sums(rows, [backend.experts(held)], routes, stream)]

    assert agreed(work)[0][:, :48].all()


@pytest.mark.parametrize("form", [FORMATS[n] for n in (0, 1, 7, 8, 9)], ids=name_of)
@interpreted
def test_every_code_and_every_kind_of_scale(form):
    def patterns(read):
        """Zeros, subnormals, huge values, infinities and NaN."""
        size, every = read.scales.itemsize, np.arange(256)[:, None]
        scales = every << 8 * size - 8 | (every % 2 << max(8 * size - 9, 0)) * (size > 1)
        scales = scales.astype(f"u{size}").view(read.scales.dtype)
        codes = read.codes.copy()
        codes[60, 3] = 127 if form.values == "fp8" else 0
        return {"scales": scales.repeat(read.scales.shape[1], 1), "codes": codes}

    matrix = changed(made_up_codes("a", form, 256, 32), patterns)

    def work(backend):
        own = backend.matrix([matrix])
        yield backend.matmul(backend.upload(rows_of(2, 32)), own)
        yield backend.embed(own, backend.upload(np.arange(256, dtype="i4")), 1).residual

    y, _ = agreed(work)
    assert 0 < np.isfinite(y).sum() < y.size


@pytest.mark.parametrize("processors", [1, 99])
@interpreted
def test_a_span_that_overflows_stays_infinite(processors):
    def huge(read):
        codes, scales = np.ones_like(read.codes), np.full_like(read.scales, 0x7F00)
        return {"codes": codes, "scales": scales}

    matrix = changed(made_up_codes("a", FORMATS[4], 2, 1296), huge)
    x = bf16.narrow(np.ones((1, 1296), np.float32))
    [y] = agreed(lambda b: [b.matmul(b.upload(x), b.matrix([matrix]))], processors=processors)
    assert (y == np.inf).all()


@pytest.mark.parametrize(
    ("tensor_cores", "architecture", "nth"), [(True, 90, 1), (True, 80, 9), (False, 90, 5)]
)
@interpreted
def test_the_check_at_start_passes_in_every_tile(tensor_cores, architecture, nth):
    gpu, _ = backends(tensor_cores, architecture=architecture)
    [found] = check_extras(gpu, gpu.tile_rows if tensor_cores else (), [FORMATS[nth]])
    assert not failures([found])


@pytest.mark.parametrize("form", [f for f in FORMATS if f.block != 48], ids=name_of)
@interpreted
def test_codes_stay_small_in_memory(form):
    matrix = backends()[0].matrix([made_up_codes("a", form, 2, 4096)])
    most = 1 if form.ordered else 0.57 if form == FORMATS[-1] else {4: 0.3, 8: 0.56}[form.bits]
    assert matrix.weights.nbytes <= most * 2 * 2 * 4096


@interpreted
def test_what_the_kernels_cannot_read_is_refused():
    backend, _ = backends()
    int4, ordered, int8 = (made_up_codes("a", FORMATS[nth], 2, 64) for nth in (0, 3, 4))
    with pytest.raises(ValueError, match="one format"):
        backend.matrix([int4, int8])
    with pytest.raises(ValueError, match="multiples of 16"):
        backend.projection(int4, [0, 24, 64])
    with pytest.raises(ValueError, match="outside the scales"):
        backend.matrix([changed(ordered, lambda read: {"order": read.order + 1})])
