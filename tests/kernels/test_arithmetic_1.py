"""Every build of arithmetic 1 against its reference, bit for bit, on ragged shapes."""

import ctypes
import math
import platform

import numpy as np
import pytest

from lockstep.kernels import bf16
from lockstep.kernels.checks import known_answer
from lockstep.kernels.cpu.backend import CpuBackend
from lockstep.kernels.interface import TAIL, AttentionShape
from tests.kernels import reference as ref
from tests.kernels.arrays import fenced, floats, halves, layout_of, same, seeded, stream


def ragged(rng):
    rows = rng.choice([1, 2, 3, 4, 5, 6, 7, 13, 50, 200])
    return rows, 2 * rng.integers(1, 40), rng.integers(1, 150)


@seeded
def test_matmul(backends, rng):
    rows, inputs, outputs = ragged(rng)
    x, w, bias = floats(rng, rows, inputs), floats(rng, outputs, inputs), floats(rng, outputs)
    plain, cut = ref.chain(ref.bf16(x), ref.bf16(w)), rng.integers(outputs)
    for backend in backends:
        same(backend.matmul(halves(x), backend.matrix([w])), plain)
        stacked = backend.matrix([w[:cut], halves(w[cut:])], bias)
        same(backend.matmul(halves(x), stacked, 3.0), ref.soft_cap(plain + bias, 3.0))


@pytest.mark.parametrize("rows", [24, 25, 29, 30, 193])
@pytest.mark.parametrize("inputs", [8, 64, 66, 136])
def test_tall_matmul_over_pieces_of_its_inputs(backends, rows, inputs):
    rng = np.random.default_rng([rows, inputs])
    x, w = floats(rng, rows, inputs), floats(rng, 16 * 23, inputs)
    expected = ref.chain(ref.bf16(x), ref.bf16(w))
    for backend in backends:
        same(backend.matmul(halves(x), backend.matrix([w])), expected)


@seeded
def test_gated_matmul(backends, rng):
    rows, inputs, outputs = ragged(rng)
    x, bias = floats(rng, rows, inputs) * rng.choice([1, 60]).item(), floats(rng, 2 * outputs)
    w = floats(rng, 2 * outputs, inputs)
    gate, up = np.split(ref.chain(ref.bf16(x), ref.bf16(w)) + bias, 2, axis=1)
    for kind in ("silu", "gelu_tanh"):
        expected = ref.bf16(ref.activate(gate, kind) * up)
        for backend in backends:
            matrix = backend.gated_matrix(w[:outputs], w[outputs:], bias)
            same(backend.gated_matmul(halves(x), matrix, kind), expected)


@seeded
def test_exact_matmul(backends, rng):
    rows, inputs, outputs = ragged(rng)
    x, w = floats(rng, rows, inputs), floats(rng, outputs, inputs)
    x[rng.integers(rows)] *= 2.0**-16  # Results below the integers' last place.
    x[rng.integers(rows)] *= 2.0**24  # Results about the limit.
    x[rng.integers(rows), rng.integers(inputs)] = rng.choice([np.nan, np.inf, 1e30, 1.0])
    borders = np.unique([0, inputs, *2 * rng.integers(0, inputs // 2, 5)]).astype(np.int32)
    sums, flags = ref.exact_matmul(ref.bf16(x), ref.bf16(w), borders)
    for backend in backends:
        state = stream(rows)
        state.flags[0] = 1
        actual = backend.exact_matmul(halves(x), backend.projection(w, borders), state)
        assert (actual[:, :outputs] == sums).all()
        assert actual[:, outputs].tolist() == [1, *flags[1:]]
        assert not actual[:, outputs + 1 :].any()


@seeded
def test_add_norm(backends, rng):
    rows, width = rng.choice([1, 3, 90]), 2 * rng.integers(1, 100)
    residual, (weight, bias, post) = floats(rng, rows, width), floats(rng, 3, width)
    sums = rng.integers(-(2**55), 2**55, (rows, width + TAIL)) >> rng.integers(0, 40, (rows, 1))
    sums[0, 0] = 2**54 + 2**30 + 1  # Through float64, this would be rounded twice.
    sums[:, width] = rng.integers(0, 3, rows)
    bias, post = (v if rng.random() < 0.5 else None for v in (bias, post))
    deltas = [ref.from_sums(row[:width]) + (0 if bias is None else bias) for row in sums]
    added = residual + [d if post is None else ref.norm(d, post, 1e-5) for d in deltas]
    before, after = ([ref.norm(row, weight, 1e-5) for row in x] for x in (residual, added))
    checksums = set()
    for backend in backends:
        state = stream(rows, residual=residual)
        same(backend.add_norm(state, weight, 1e-5), ref.bf16(np.array(before)))
        same(backend.add_norm(state, weight, 1e-5, sums, bias, post), ref.bf16(np.array(after)))
        same(state.residual, added)
        assert (state.flags == (sums[:, width] != 0)).all()
        checksums.add(state.checksums.tobytes())
    assert len(checksums) == 1


@seeded
def test_rotary_and_attention(backends, rng):
    size, kv_heads = rng.choice([2, 6, 16, 40, 80]), rng.integers(1, 3)
    head_map = np.repeat(np.arange(kv_heads), rng.integers(1, 5, kv_heads)).astype(np.int32)
    heads, cap, window = len(head_map), rng.choice([0, 2.0]), rng.choice([0, 0, 1, 33, 600])
    shape = AttentionShape(head_map, int(size), 0.7, float(cap), int(window))
    lengths = [int(rng.choice([513, 520, 1030])), int(rng.integers(2, 140))]
    cuts = [length - int(rng.integers(1, min(length, 30))) for length in lengths]
    qkv = [floats(rng, n, heads + 2 * kv_heads, size) for n in lengths]
    angles = [floats(rng, n, size) for n in lengths]
    q_norm, k_norm = floats(rng, 2, size) if rng.random() < 0.5 else (None, None)
    tables = rng.permutation(34).reshape(2, 17)

    def turned(s, position, head, weight):
        x = qkv[s][position, head]
        x = x if weight is None else ref.norm(x, weight, 1e-6)
        return ref.bf16(ref.rotate(x, angles[s][position]))

    expected = {}
    for s, length in enumerate(lengths):
        head = rng.integers(heads)
        keys = np.array([turned(s, p, heads + head_map[head], k_norm) for p in range(length)])
        values = ref.bf16(qkv[s][:, heads + kv_heads + head_map[head]])
        for p in (0, cuts[s] - 1, cuts[s], length - 1):
            query = turned(s, p, head, q_norm)
            expected[s, p, head] = ref.attend(
                query, keys[: p + 1], values[: p + 1], 0.7, cap, window
            )

    for backend in backends:
        cache = backend.cache(34, int(kv_heads), int(size))
        cache[...] = 0xFFFF
        for spans in ([(0, cut) for cut in cuts], list(zip(cuts, lengths, strict=True))):
            layout = layout_of(spans, tables)
            x, turns = (
                np.vstack([v[slice(*span)] for v, span in zip(of, spans, strict=True)])
                for of in (qkv, angles)
            )
            state = stream(len(x))
            queries = backend.rotate_and_cache(
                fenced(x.reshape(len(x), -1)),
                fenced(turns),
                cache,
                layout,
                state,
                shape,
                q_norm,
                k_norm,
                1e-6,
            )
            out = backend.attention(fenced(queries), cache, layout, shape).reshape(
                len(x), heads, -1
            )
            assert not state.flags.any()
            assert not np.isnan(bf16.widen(out)).any()
            for (s, p, head), result in expected.items():
                if p in range(*spans[s]):
                    same(out[layout.starts[s] + p - spans[s][0], head], result)


@pytest.mark.parametrize("column", [4, 8], ids=["key", "value"])
def test_what_is_not_finite_flags_its_own_row_and_reaches_no_other(backends, column):
    qkv, angles = np.ones((5, 12), np.float32), np.ones((5, 4), np.float32)
    qkv[2, column] = np.inf
    shape, layout = (
        AttentionShape(np.int32([0]), 4, 1.0, 0.0, 0),
        layout_of([(0, 5)], np.int32([[0]])),
    )
    for backend in backends:
        cache, state = backend.cache(1, 1, 4), stream(5)
        queries = backend.rotate_and_cache(qkv, angles, cache, layout, state, shape, None, None, 0)
        assert state.flags.tolist() == [0, 0, 1, 0, 0]
        assert np.isfinite(bf16.widen(backend.attention(queries, cache, layout, shape))).all()


def test_weights_of_every_stored_type_round_alike(backends):
    every_half = np.arange(1 << 16, dtype=np.uint16).reshape(-1, 64)
    ties = (every_half.astype(np.uint32) << 16 | 0x8000).view(np.float32)
    for stored in (every_half, every_half.view(np.float16), ties):
        expected = ref.bf16(bf16.widen(stored) if stored.dtype == np.uint16 else np.float32(stored))
        same(bf16.rounded(stored), expected)
        rows = np.arange(-1, len(stored) + 1, dtype=np.int32)
        embedded = backends[0].embed(backends[0].matrix([stored]), rows, 1.0).residual
        same(embedded, np.pad(expected, ((1, 1), (0, 0))))


def test_exp_is_close_to_the_real_one():
    x = np.linspace(-86, 88, 20001, dtype=np.float32)
    assert np.abs(ref.exp(x) / np.exp(np.float64(x)) - 1).max() < 3e-7


def test_every_build_gives_the_known_answer(backends):
    assert {known_answer.answer(backend) for backend in backends} == {known_answer.CPU_ANSWER}


def test_the_callers_rounding_mode_neither_matters_nor_changes():
    libm, upward = (
        ctypes.CDLL("libm.so.6"),
        {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()],
    )
    rng = np.random.default_rng(0)
    x, w = halves(floats(rng, 9, 64)), floats(rng, 64, 64)
    expected = ref.chain(bf16.widen(x), ref.bf16(w))
    one, tiny = 1.0, math.ldexp(1, -60)
    libm.fesetround(upward)
    try:
        backend = CpuBackend(2)
        actual = backend.matmul(x, backend.matrix([w]))
        still_upward = one + tiny > 1
    finally:
        libm.fesetround(0)
    same(actual, expected)
    assert still_upward


def test_shapes_and_indices_are_checked(backends):
    backend, x = backends[0], np.zeros((1, 4), np.uint16)
    with pytest.raises(ValueError, match="x has the wrong shape"):
        backend.matmul(x, backend.matrix([np.zeros((3, 6), np.float32)]))
    shape = AttentionShape(np.int32([0]), 4, 1.0, 0.0, 0)
    with pytest.raises(ValueError, match="outside the cache"):
        backend.attention(x, backend.cache(1, 1, 4), layout_of([(0, 1)], np.int32([[1]])), shape)
