"""The Triton kernels under the interpreter, against their formulas and against the CPU's."""

import numpy as np
import pytest

from lockstep.kernels import host
from lockstep.kernels.checks.accuracy import bf16_values, blank_stream, check_accuracy
from lockstep.kernels.checks.findings import failures
from lockstep.kernels.checks.known_answer import made_up
from lockstep.kernels.checks.sampler import random_batch
from lockstep.kernels.interface import TAIL, AttentionShape, Layout
from lockstep.kernels.sampling import NOT_FINITE, NOTHING_TO_DRAW
from tests.gpu.apart import interpreted


def backends():
    from lockstep.kernels.cpu.backend import CpuBackend
    from lockstep.kernels.gpu.backend import GpuBackend
    from lockstep.kernels.gpu.device import Gpu

    return GpuBackend(Gpu(0)), CpuBackend()


def assert_same_bits(got, wanted):
    assert got.size and got.dtype == wanted.dtype
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), wanted.view(f"u{got.itemsize}"))


@pytest.mark.parametrize("head_dim", [24, 256])
@interpreted
def test_kernels_follow_their_formulas(head_dim):
    failed = failures(check_accuracy(backends()[0], head_dim))
    assert not failed, failed


@pytest.mark.parametrize(("rows", "width"), [(44, 77), (20, 9001)])
@interpreted
def test_the_same_logits_give_the_same_draws_and_logprob_bits(rows, width):
    rng = np.random.default_rng(width)
    logits = rng.normal(0, 3, (rows, width)).astype(np.float32)
    logits[::2] = np.rint(logits[::2] / 2)  # ties, and both zeros
    logits[4] = 0
    logits[1, -1], logits[3, 0] = np.nan, -np.inf
    batch = random_batch(rng, rows, width)
    batch.rows["mask"][5] = 2
    batch.rows[["top_p", "top_k", "min_weight", "temperature"]][4] = 7 << 61, 0, 0, 1
    got, wanted = (backend.sample(backend.upload(logits), batch) for backend in backends())
    assert wanted.tokens[[1, 3, 5]].tolist() == [NOT_FINITE, NOT_FINITE, NOTHING_TO_DRAW]
    assert len(set(wanted.tokens.tolist())) > rows // 2
    for field in got.__slots__:
        assert_same_bits(getattr(got, field), getattr(wanted, field))


@interpreted
def test_exact_sums_round_to_even_and_flag_as_on_the_cpu():
    # Each slice is one product, so the order within a chain cannot matter.
    halves = [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.75]
    firsts = [h * 2.0**-24 for h in halves] + [255 * 2.0**19, -255 * 2.0**19, 2.0**27, np.nan, 1]
    x = np.zeros((len(firsts), 32), np.float32)
    x[:, ::2] = np.array(firsts)[:, None]
    results = []
    for backend in backends():
        stream = blank_stream(backend, len(x))
        stream.flags[-1] = 1
        matrix = backend.matrix([np.ones((5, 32), np.float16)])
        rows = backend.upload((x.view(np.uint32) >> 16).astype(np.uint16))
        borders = backend.upload(np.arange(17, dtype=np.int32) * 2)
        results.append(backend.download(backend.exact_matmul(rows, matrix, borders, stream)))
    assert_same_bits(*results)
    assert results[0][:7, 0].tolist() == [0, 32, 32, 0, -32, -32, 16]
    assert np.flatnonzero(results[0][:, -TAIL]).tolist() == [9, 10, 11]


@pytest.mark.parametrize("kind", [np.float32, np.float16])
@interpreted
def test_weights_are_rounded_as_on_the_cpu(kind):
    table = made_up("table", 4, 32).astype(kind)
    table[0, :5] = np.array([-0.0, 2.0**-51, -(2.0**-50), 1 + 2.0**-8, 1 + 3 * 2.0**-8]).astype(
        kind
    )
    ids = np.arange(-1, 7, dtype=np.int32)
    assert_same_bits(
        *(
            b.download(
                b.embed(b.matrix([table[:1], table[1:]], outputs=6), b.upload(ids), 3).residual
            )
            for b in backends()
        )
    )


def attend(backend, cache, table, qkv, heads=2, size=16):
    up, positions = backend.upload, np.arange(len(qkv), dtype=np.int32)
    slots = np.int32(table)[positions // 64] * 64 + positions % 64
    layout = Layout(up(np.int32([0, len(qkv)])), up(positions), up(slots), up(np.int32([table])))
    shape = AttentionShape(up(np.zeros(heads, np.int32)), size, 0.25, 0.0, 0)
    stream, angles = blank_stream(backend, len(qkv)), up(made_up("angles", len(qkv), size))
    queries = backend.rotate_and_cache(up(qkv), angles, cache, layout, stream, shape, None, None, 0)
    out = backend.attention(queries, cache, layout, shape)
    return backend.download(out), backend.download(stream.flags)


@interpreted
def test_a_key_or_value_that_is_not_finite_flags_its_row_and_reaches_no_earlier_one():
    backend, qkv = backends()[0], made_up("qkv", 9, 64)
    clean, _ = attend(backend, backend.cache(1, 1, 16), [0], qkv)
    qkv[5, 32], qkv[7, 63] = np.nan, 3.4e38  # The second overflows only as bf16.
    out, flags = attend(backend, backend.cache(1, 1, 16), [0], qkv)
    assert np.flatnonzero(flags).tolist() == [5, 7]
    assert_same_bits(out[:5], clean[:5])


@interpreted
def test_more_heads_than_a_tile_has_queries_may_share_a_key():
    (gpu, cpu), qkv = backends(), made_up("qkv", 3, 73 * 16)
    got, wanted = (attend(b, b.cache(1, 1, 16), [0], qkv, 71)[0] for b in (gpu, cpu))
    got, wanted = ((v.astype(np.uint32) << 16).view(np.float32) for v in (got, wanted))
    np.testing.assert_allclose(got, wanted, atol=2**-8)


@interpreted
def test_offsets_pass_two_to_the_31_elements():
    import torch

    from lockstep.kernels.gpu.matmul import GpuMatrix

    backend, qkv = backends()[0], made_up("qkv", 70, 64)
    # Pages that are never touched take no memory.
    memory = torch.from_numpy(host.pages((1 << 32) + (1 << 20))).view(torch.bfloat16)
    cache = memory.view(-1, 1, 2, 64, 16)
    far, _ = attend(backend, cache, [len(cache) - 1, len(cache) - 3], qkv)
    assert_same_bits(far, attend(backend, backend.cache(2, 1, 16), [0, 1], qkv)[0])
    assert cache[-1].any()

    table, row = memory.view(-1, 64), bf16_values("row", 64)
    table[-1] = backend.upload(row)
    last = backend.upload(np.int32([len(table) - 1]))
    stream = backend.embed(GpuMatrix(table, None, len(table)), last, 1.0)
    assert_same_bits(backend.download(stream.residual)[0].view(np.uint32), row.astype("u4") << 16)
