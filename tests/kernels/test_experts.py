"""Routing, experts and wide norms: every build against the reference, bit for bit."""

import numpy as np
import pytest

from lockstep.kernels import bf16
from lockstep.kernels.cpu.backend import CpuBackend
from lockstep.kernels.experts import MOST_CHOSEN, MOST_EXPERTS, Clamp, ExpertWeights, Router, Routes
from lockstep.kernels.interface import TAIL, WideNorms
from tests.kernels.arrays import agree, fenced, floats, on_grids, seeded, spread, stream

ROUTERS = [
    Router(1, 1),
    Router(7, 3),
    Router(60, 4, renormalised=False, shared="gated"),
    Router(MOST_EXPERTS, MOST_CHOSEN, shared="gated"),
    Router(13, 13, "sigmoid", renormalised=False),
    Router(160, 8, "sigmoid", scale=2.5, shared="plain"),
    Router(24, 5, "sigmoid", scale=1.3, groups=4, kept_groups=2, shared="plain"),
    Router(10, 6, "sigmoid", groups=5, kept_groups=3),
]


def routed(builds, logits, router, correction=None):
    def work(backend):
        state = stream(len(logits))
        routes = backend.route(fenced(np.float32(logits)), router, correction, state, None)
        return routes.experts, routes.weights, state.flags

    return agree(builds, work)


@pytest.mark.parametrize("router", ROUTERS, ids=lambda r: f"{r.chosen} of {r.experts}")
def test_route(builds, router):
    rng = np.random.default_rng(router.experts)
    logits = floats(rng, 40, router.logits) * np.float32(rng.choice([1, 5, 200], (40, 1)))
    logits[:10] = np.rint(logits[:10])  # Ties, and both zeros.
    logits[10], logits[11] = -200, rng.choice([-3e38, 3e38], router.logits)
    logits[[20, 21, 22], [0, -1, router.experts // 2]] = np.nan, np.inf, -np.inf
    corrections = [None, fenced(np.float32(20 + rng.integers(3, size=router.experts) / 8))]
    for correction in corrections[: 1 + (router.scoring == "sigmoid")]:
        experts, weights, flags = routed(builds, logits, router, correction)
        assert np.flatnonzero(flags).tolist() == [20, 21, 22]
        assert np.isfinite(weights).all()
        assert {len(set(row)) for row in experts} == {router.choices}


def test_of_tied_experts_and_groups_the_lower_ids_win(builds):
    experts, weights, _ = routed(builds, [[0, 2, -0.0, 2, 0], [-0.0, 0, 0, 0, 0]], Router(5, 3))
    assert experts.tolist() == [[1, 3, 0], [0, 1, 2]]
    assert (weights[1] == np.float32(1 / 3)).all()
    # The best expert of all lies in the worst group.
    router = Router(8, 3, "sigmoid", groups=4, kept_groups=2)
    assert routed(builds, [[9, -9, 1, 2, 2, 1, 1, 2]], router)[0].tolist() == [[3, 4, 2]]


def made_up_experts(rng, count, hidden, borders, activation="silu", biased=False):
    inner = borders[-1]
    gate, up = (spread(rng, count * inner, hidden).reshape(count, inner, hidden) for _ in "gu")
    down = spread(rng, count * hidden, inner).reshape(count, hidden, inner)
    biases = (floats(rng, count, 2 * inner), floats(rng, count, hidden)) if biased else ()
    return ExpertWeights(0, borders, gate, up, down, activation, *biases)


def part_of(whole, ids, slices):
    """As a rank would hold it."""
    borders = whole.borders[slices.start : slices.stop + 1]
    own, ids, inner = slice(borders[0], borders[-1]), slice(ids.start, ids.stop), whole.borders[-1]
    biases = [None, None]
    if whole.down_bias is not None:
        both = whole.gate_up_bias[ids].reshape(-1, 2, inner)[..., own]
        biases = both.reshape(len(both), -1), None if borders[0] else whole.down_bias[ids]
    matrices = whole.gate[ids, own], whole.up[ids, own], whole.down[ids, :, own]
    return ExpertWeights(whole.first + ids.start, borders, *matrices, whole.activation, *biases)


def summed(builds, x, held, routes):
    def work(backend):
        state = stream(len(x))
        state.flags[1:2] = 1
        return [backend.expert_sums(x, list(map(backend.experts, held)), routes, state)]

    return agree(builds, work)[0]


def random_routes(rng, rows, count, choices):
    """Expert 0 gets every row, and expert 1 none."""
    others = [2 + rng.permutation(count - 2)[: choices - 1] for _ in range(rows)]
    experts = np.int32([rng.permutation([0, *own]) for own in others])
    return Routes(fenced(experts), fenced(np.float32(rng.random((rows, choices)))))


@seeded
def test_expert_sums_however_they_are_held(builds, rng):
    rows, hidden = rng.choice([1, 2, 7, 20, 70, 210]), int(rng.choice([2, 48, 130, 272]))
    borders = [[0, 2], [0, 128, 134], [0, 128, 384, 428]][rng.integers(3) if rows < 50 else 1]
    activation = ["silu", "gelu_tanh", Clamp(0.5, 1.702)][rng.integers(3)]
    whole = made_up_experts(rng, 5, hidden, borders, activation, rng.random() < 0.5)
    x, routes = spread(rng, rows, hidden), random_routes(rng, rows, 5, 3)
    routes.weights[rng.integers(rows)] *= 2.0**-16  # Results below the integers' last place.
    routes.weights[rng.integers(rows)] *= rng.choice([2.0**12, 2.0**26])  # Past 32 bits, or all.
    x, slices = on_grids(x), range(len(borders) - 1)
    wanted = summed(builds, x, [whole], routes)
    assert wanted[:, :hidden].any()
    by_experts = [part_of(whole, ids, slices) for ids in (range(1), range(1, 2), range(2, 5))]
    by_slices = [part_of(whole, range(5), range(nth, nth + 1)) for nth in slices]
    for held in (by_experts, by_slices):
        np.testing.assert_array_equal(summed(builds[:2], x, held, routes), wanted)


def test_a_rank_whose_experts_get_no_row_gives_zeros(builds):
    rng = np.random.default_rng(0)
    held = part_of(made_up_experts(rng, 5, 48, [0, 16]), range(1, 2), range(1))
    sums = summed(builds, on_grids(floats(rng, 3, 48)), [held], random_routes(rng, 3, 5, 2))
    assert np.argwhere(sums).tolist() == [[1, 48]]  # The flag that the row came with.


@pytest.mark.parametrize("activation", ["silu", Clamp(7.0, 1.702)], ids=["silu", "clamped"])
def test_a_nan_reaches_only_the_rows_that_have_it_or_choose_it(builds, activation):
    rng = np.random.default_rng(0)
    whole = made_up_experts(rng, 5, 48, [0, 128, 140], activation)
    x, routes = floats(rng, 30, 48), random_routes(rng, 30, 5, 2)
    sound = summed(builds, on_grids(x), [whole], routes)
    x[4, 9] = whole.gate[1] = whole.down[1] = whole.up[3, 130, 0] = np.nan
    sums = summed(builds, on_grids(x), [whole], routes)
    spoilt = (routes.experts == 3).any(1) | (np.arange(30) == 4)
    np.testing.assert_array_equal(sums[~spoilt], sound[~spoilt])
    assert sums[spoilt, -TAIL].all()
    assert 5 < spoilt.sum() < 25


def test_transposed_and_interleaved_weights_are_read_as_they_lie(builds):
    rng = np.random.default_rng(0)
    both, down = bf16.narrow(floats(rng, 3, 20, 2 * 18)), bf16.narrow(floats(rng, 3, 18, 20))
    views = [v.swapaxes(1, 2) for v in (both[..., ::2], both[..., 1::2], down)]
    x, routes = on_grids(floats(rng, 4, 20)), random_routes(rng, 4, 3, 2)
    strided, plain = (
        summed(builds, x, [ExpertWeights(0, [0, 18], *matrices)], routes)
        for matrices in (views, map(np.ascontiguousarray, views))
    )
    np.testing.assert_array_equal(strided, plain)


@seeded
def test_norm_across_heads(builds, rng):
    queries, keys, values = (int(n) for n in 2 * rng.integers(2, 150, 3))
    own = [range(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in (queries, keys)]
    norms = WideNorms(floats(rng, queries), floats(rng, keys), *own)
    qkv = floats(rng, rng.choice([1, 50]), queries + keys + values)
    agree(builds, lambda backend: [backend.norm_across_heads(qkv, norms, 1e-5)])


@pytest.mark.parametrize(
    "router",
    [Router(MOST_EXPERTS + 1, 1), Router(4, 5), Router(9, 2, "sigmoid", groups=2)],
    ids=["too many", "too few", "unequal groups"],
)
def test_a_router_that_would_read_outside_its_logits_is_refused(router):
    logits = np.zeros((1, router.logits), np.float32)
    with pytest.raises(ValueError, match=r"router|experts"):
        CpuBackend(arithmetic=2).route(logits, router, None, stream(1), None)
