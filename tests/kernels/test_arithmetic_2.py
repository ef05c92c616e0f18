"""Every build of arithmetic 2 against the reference, bit for bit, with and without multiplier."""

import numpy as np
import pytest

from lockstep.kernels import bf16
from lockstep.kernels.cpu.backend import CpuBackend, chosen_instruction_set, instruction_sets
from lockstep.kernels.interface import TAIL, AttentionShape
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.attention import sink_states
from tests.kernels.arrays import (
    agree,
    fenced,
    floats,
    halves,
    layout_of,
    on_grids,
    same,
    seeded,
    spread,
    stream,
)


def ragged(rng):
    rows = rng.choice([1, 2, 3, 4, 5, 6, 7, 16, 17, 33, 50, 200])
    inputs = rng.choice([2, 64, 128, 130, 320, 1024 + 96, 2 * rng.integers(1, 200)])
    return rows, int(inputs), int(rng.integers(1, 100))


@seeded
def test_matmuls_by_columns(builds, rng):
    rows, inputs, outputs = ragged(rng)
    x, w = on_grids(spread(rng, rows, inputs)), spread(rng, 2 * outputs, inputs)
    bias, cut = floats(rng, 2 * outputs), rng.integers(outputs)

    def work(backend):
        stacked = backend.matrix([w[:cut], halves(w[cut:])], bias)
        gated = backend.gated_matrix(w[:outputs], w[outputs:], bias)
        return (
            backend.matmul(x, backend.matrix([w])),
            backend.matmul(x, stacked, 3.0),
            *(backend.gated_matmul(x, gated, kind) for kind in ("silu", "gelu_tanh")),
        )

    assert np.isfinite(agree(builds, work)[0]).all()


@pytest.mark.parametrize("rows", [1, 6, 30, 193])
def test_three_spans_over_many_panels(builds, rows):
    rng = np.random.default_rng(rows)
    x, w = on_grids(spread(rng, rows, 2240)), spread(rng, 16 * 7, 2240)
    agree(builds, lambda backend: [backend.matmul(x, backend.matrix([w]))])


@pytest.mark.parametrize("rows", [192, 381, 384])
def test_bands_of_the_greatest_height(builds, rows):
    """Their limit is not a whole number of every multiplier's tiles."""
    rng = np.random.default_rng(rows)
    x, w = spread(rng, rows, 256), spread(rng, 64, 256)

    def work(backend):
        return (
            backend.matmul(on_grids(x), backend.matrix([w])),
            backend.exact_matmul(halves(x), backend.projection(w, [0, 64, 256]), stream(rows)),
        )

    agree(builds, work)


def extreme_groups():
    """Each row is a group that comes close to a limit of the definition."""
    at, rng = np.arange(128), np.random.default_rng(0)
    shapes = [np.full(128, size) for size in (255, 181, 128, 0)]
    shapes += [np.where(at < 64, 255, -255), np.where(at == 127, 1 / 8, 255)]
    shapes += [np.where(at == where, 255, rest) for where in (0, 77) for rest in (1 / 16, 2**-30)]
    shapes += [rng.choice([-255, 255], 128), np.where(at < 3, 147, rng.integers(-9, 9, 128) / 32)]
    rows = [shape * unit for shape in shapes for unit in (1, 2.0**-57, 2.0**32)]
    rows += [np.where(at == 5, bad, 1) for bad in (2.0**40, np.inf, -np.inf, np.nan)]
    return np.float32(rows)


@pytest.mark.parametrize("rows", [3, 40])
def test_extreme_groups(builds, rows):
    w = np.tile(extreme_groups(), 2)
    for x in np.array_split(w, -(-len(w) // rows)):
        [y] = agree(builds, lambda b, x=x: [b.matmul(on_grids(x), b.matrix([w]))])
        exact = 2 * np.float64(numbers.grid(bf16.rounded(x[:, :128])))
        exact = exact @ np.float64(numbers.grid(bf16.rounded(w[:, :128]))).T
        np.testing.assert_array_equal(y, exact)
        assert np.isnan(y[:, -4:]).all()


@seeded
def test_exact_matmul(builds, rng):
    rows, inputs, outputs = ragged(rng)
    x, w = spread(rng, rows, inputs), spread(rng, outputs, inputs)
    x[rng.integers(rows)] *= 2.0**-16  # Results below the integers' last place.
    x[rng.integers(rows)] *= 2.0**24  # Results about the limit.
    x[rng.integers(rows), rng.integers(inputs)] = rng.choice([np.nan, np.inf, 1e30, 1.0])
    step = rng.choice([2, 64])
    inner = step * rng.integers(0, inputs // step + 1, 3)
    borders = (np.unique([0, inputs, *inner]) + step * rng.integers(9)).tolist()

    def work(backend):
        state = stream(rows)
        state.flags[0] = 1
        return [backend.exact_matmul(halves(x), backend.projection(w, borders), state)]

    agree(builds, work)


@pytest.mark.parametrize("size", [63.75, 64, 64.5, 127.5, 128, 2040, 2048, -64, -128.0])
def test_slices_whose_total_is_about_what_32_bits_hold(builds, size):
    x, w = np.zeros((2, 128), np.float32), np.ones((16, 128), np.float32)
    x[0, ::8], x[1, :64:8], x[1, 64::8] = size, size, 2.0**-19

    def work(backend):
        return [backend.exact_matmul(halves(x), backend.projection(w, range(0, 129, 8)), stream(2))]

    [sums] = agree(builds, work)
    assert sums[:, 0].tolist() == [size * 2**24, size * 2**23 + 16]


@seeded
def test_add_norm(builds, rng):
    rows, width = rng.choice([1, 3, 40]), int(rng.choice([2, 70, 128, 576, 2306]))
    residual, (weight, bias, post) = floats(rng, rows, width), floats(rng, 3, width)
    residual[0, rng.integers(width)] = rng.choice([np.nan, np.inf, 1e30, 1.0])
    weight[rng.integers(width)] *= rng.choice([1, 300, 2.0**50])
    sums = rng.integers(-(2**51), 2**51, (rows, width + TAIL)) >> rng.integers(0, 40, (rows, 1))
    sums[-1, 0] = 2**54 + 2**30 + 1  # Through float64, this would be rounded twice.
    sums[:, width] = rng.integers(0, 3, rows)
    bias, post = (v if rng.random() < 0.5 else None for v in (bias, post))

    def work(backend):
        state = stream(rows, residual=residual)
        before = backend.add_norm(state, weight, 1e-5)
        after = backend.add_norm(state, weight, 1e-5, sums, bias, post)
        return before, after, state.residual, state.flags, state.checksums

    agree(builds, work)


def attend(backend, shape, kv_heads, steps, tables, norms=(None, None)):
    """Each step is its sequences' spans of positions, their rows and their angles."""
    cache, results = backend.cache(tables.size, kv_heads, shape.head_dim), []
    cache.view(np.uint8)[...] = 0xFF
    for spans, qkv, angles in steps:
        layout, state = layout_of(spans, tables), stream(len(qkv))
        queries = backend.rotate_and_cache(
            fenced(qkv), fenced(angles), cache, layout, state, shape, *norms, 1e-6
        )
        results += [queries, state.flags, backend.attention(fenced(queries), cache, layout, shape)]
    return results


@seeded
def test_rotary_and_attention(builds, rng):
    size, kv_heads = int(rng.choice([2, 6, 32, 40, 64, 256])), int(rng.integers(1, 3))
    head_map = np.repeat(np.arange(kv_heads), rng.integers(1, 3, kv_heads)).astype(np.int32)
    heads, cap, window = len(head_map), rng.choice([0, 0, 9.0]), rng.choice([0, 0, 1, 33, 600])
    gains = np.abs(floats(rng, heads + kv_heads, size // 2)) * np.float32(rng.choice([1, 9]))
    sinks = sink_states(floats(rng, heads) * 16) if rng.random() < 0.5 else None
    shape = AttentionShape(head_map, size, 0.0, float(cap), int(window), gains, sinks)
    lengths = [int(rng.choice([513, 520, 1030]) if size < 64 else 200), int(rng.integers(2, 140))]
    cuts = [length - int(rng.integers(1, min(length, 30))) for length in lengths]
    norms = floats(rng, 2, size) if rng.random() < 0.5 else (None, None)
    steps = []
    for spans in ([(0, cut) for cut in cuts], list(zip(cuts, lengths, strict=True))):
        rows = sum(end - begin for begin, end in spans)
        qkv = floats(rng, rows, heads + 2 * kv_heads, size)
        qkv[:, -kv_heads:] *= np.float32(2.0 ** rng.integers(-9, 9, (rows, kv_heads, 1)))
        steps.append((spans, qkv.reshape(rows, -1), floats(rng, rows, size)))
    tables = rng.permutation(34).reshape(2, 17)
    results = agree(builds, lambda b: attend(b, shape, kv_heads, steps, tables, norms))
    assert np.isfinite(bf16.widen(results[-1])).all()


@pytest.mark.parametrize("scores", [2.0**-60, 1.0, 2.0**35], ids=["flat", "usual", "huge"])
def test_attention_at_the_limits_of_scores_and_values(builds, scores):
    rng, rows = np.random.default_rng(0), 150
    qkv = floats(rng, rows, 3, 32)
    qkv[:, :2] *= np.float32(scores)
    sizes = rng.choice([0, 255 * 2.0**-57, 255, 255 * 2.0**32], (rows, 1))
    qkv[:, 2], qkv[64:128, 2] = sizes * rng.choice([-1, 1], (rows, 32)), 255
    shape = AttentionShape(np.int32([0]), 32, 0.0, 0.0, 0, np.ones((2, 16), np.float32))
    steps = [([(0, rows)], qkv.reshape(rows, -1), np.full((rows, 32), 0.5, np.float32))]
    _, flags, out = agree(builds, lambda b: attend(b, shape, 1, steps, np.int32([[0, 1, 2]])))
    assert not flags.any()
    assert np.isfinite(bf16.widen(out)).all()


def test_a_sink_takes_its_share_of_the_attention(builds):
    qkv = np.zeros((3, 6, 4), np.float32)
    qkv[:, -1] = 1
    sinks = sink_states(np.float32([0, 3, -1e30, 1e30]))
    gains = np.ones((5, 2), np.float32)
    shape = AttentionShape(np.zeros(4, np.int32), 4, 0.0, 0.0, 0, gains, sinks)
    steps = [([(0, 3)], qkv.reshape(3, -1), np.ones((3, 4), np.float32))]
    *_, out = agree(builds, lambda b: attend(b, shape, 1, steps, np.int32([[0]])))
    seen = np.float32([[1], [2], [3]])
    same(out[:, ::4], bf16.rounded(seen / (seen + np.float32([1, 8, 0, np.inf]))))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 2.0**40])
@pytest.mark.parametrize("column", [0, 4, 8], ids=["query", "key", "value"])
def test_a_head_that_is_too_large_flags_its_own_row_and_reaches_no_other(builds, column, bad):
    qkv, angles = np.ones((5, 12), np.float32), np.ones((5, 4), np.float32)
    qkv[2, column] = bad
    shape = AttentionShape(np.int32([0]), 4, 0.0, 0.0, 0, np.ones((2, 2), np.float32))
    steps = [([(0, 5)], qkv, angles)]
    _, flags, out = agree(builds, lambda b: attend(b, shape, 1, steps, np.int32([[0]])))
    assert flags.tolist() == [0, 0, 1, 0, 0]
    assert np.isfinite(bf16.widen(out)).all()


def test_exp2_is_as_close_as_stated():
    x = np.linspace(-40, 0, 40001, dtype=np.float32)
    assert np.abs(numbers.exp2(x) / np.exp2(np.float64(x)) - 1).max() < 1.02e-4
    assert (numbers.exp2(x[::1000].round()) == 2.0 ** np.arange(-40, 1)).all()


def test_a_matrix_of_the_other_arithmetic_is_refused(builds):
    matrix = CpuBackend().matrix([np.zeros((3, 4), np.float32)])
    with pytest.raises(ValueError, match="another arithmetic's"):
        builds[0].matmul(np.zeros((1, 4), np.uint16), matrix)


@pytest.mark.parametrize("isa", instruction_sets(2))
def test_any_instruction_set_may_be_asked_of_either_arithmetic(isa, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_ISA", isa)
    assert chosen_instruction_set(2) == isa
    without = {"amx": "avx512_bf16", "avx512_vnni": "avx512", "neon_bf16": "neon"}
    assert chosen_instruction_set(1) == without.get(isa, isa)
