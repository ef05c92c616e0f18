"""Routing and the grouped matmuls under the interpreter, against the reference's bits."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from lockstep.kernels import bf16, host
from lockstep.kernels.checks.extras import EXTRAS, check_extras
from lockstep.kernels.checks.findings import failures
from lockstep.kernels.checks.inputs import blank_stream
from lockstep.kernels.experts import Clamp, ExpertWeights, Router
from lockstep.kernels.grid import group_borders
from lockstep.kernels.interface import TAIL, Layout
from lockstep.kernels.reference import numbers
from tests.gpu.apart import interpreted
from tests.gpu.test_kernels import F, agreed, assert_same_bits, backends, spread, watching

ROUTERS = [
    Router(1, 1),
    Router(5, 5, renormalised=False, shared="gated"),
    Router(60, 4, scale=2.5, shared="plain"),
    Router(7, 3, "sigmoid", renormalised=False, scale=0.3, shared="gated"),
    Router(15, 4, "sigmoid", groups=5, kept_groups=2),
    Router(6, 4, "sigmoid", groups=3, kept_groups=1),  # More are chosen than the kept group has.
    Router(1024, 32, "sigmoid", groups=2, kept_groups=2),
]


def routed(backend, logits, router, correction=None, slots=None):
    """The routes, and a stream with their flags."""
    up, stream = backend.upload, blank_stream(backend, len(logits))
    layout = Layout(None, None, up(np.int32(range(len(logits)) if slots is None else slots)), None)
    correction = None if correction is None else up(correction)
    return backend.route(up(F(logits)), router, correction, stream, layout), stream


def rows_of(count, hidden):
    x = spread(count, hidden)
    return bf16.narrow(numbers.grids(x, group_borders([0, hidden])))


def experts_of(ids, hidden, borders, activation="silu", biased=False):
    """As gpt-oss has them: transposed, and with the gate's and the up projection's in turn."""
    columns = borders[-1] - borders[0]
    both = spread(len(ids), hidden, 2 * columns).swapaxes(1, 2)
    down = bf16.narrow(spread(len(ids), columns, hidden)).swapaxes(1, 2)
    biases = (spread(len(ids), 2 * columns), spread(len(ids), hidden)) if biased else ()
    return ExpertWeights(ids[0], borders, both[:, ::2], both[:, 1::2], down, activation, *biases)


@pytest.mark.parametrize("router", ROUTERS)
@interpreted
def test_routes_with_ties_extremes_and_logits_that_are_not_finite(router):
    logits = spread(12, router.logits) * 4
    logits[0], logits[1], logits[2] = 0, np.rint(logits[1] / 4), -87.5  # Its sigmoid is subnormal.
    logits[3, ::2], logits[3, 1::2], logits[4], logits[5] = 3e38, -3e38, -200, logits[5] * 50
    logits[6, 0], logits[7, -1], logits[8, router.experts // 2] = np.nan, np.inf, -np.inf
    corrections = [None, np.rint(spread(router.experts) * 4) / 4]

    def work(backend):
        for correction in corrections[: 1 + (router.scoring == "sigmoid")]:
            routes, stream = routed(backend, logits, router, correction)
            yield from (routes.experts, routes.weights, stream.flags)

    ids, _, flags, *_ = agreed(work)
    assert np.flatnonzero(flags).tolist() == [6, 7, 8]
    assert ids[0, : router.chosen].tolist() == list(range(router.chosen))


# Tensor cores, architecture and rows, and the pairs in a tile of each matmul.
TILES = [
    (True, 90, 5, [16, 16]),
    (True, 90, 70, [64, 64]),
    (True, 90, 131, [128, 64]),
    (True, 80, 131, [128, 64]),
    (False, 90, 18, [16, 16]),
]


@pytest.mark.parametrize(("tensor_cores", "architecture", "rows", "heights"), TILES)
@interpreted
def test_every_tile_with_an_idle_expert_and_one_that_gets_every_row(
    tensor_cores, architecture, rows, heights
):
    logits, x = spread(rows, 4), rows_of(rows, 20)
    logits[:, 1], logits[:, 2] = -99, 9
    weights = experts_of(range(4), 20, [0, 37])
    weights.gate[1], weights.down[1] = np.nan, 0x7FC0  # Reading them would flag a row.

    def work(backend):
        routes, stream = routed(backend, logits, Router(4, 2))
        return [backend.expert_sums(backend.upload(x), [backend.experts(weights)], routes, stream)]

    with watching("experts") as launches:
        [sums] = agreed(work, tensor_cores, architecture=architecture)
    assert [c.kwargs["ROWS"] for c in launches.call_args_list if "ROWS" in c.kwargs] == heights
    assert sums[:, :-TAIL].any(1).all() and not sums[:, -TAIL:].any()


@pytest.mark.parametrize(
    ("hidden", "borders", "activation", "biased", "processors"),
    [
        (150, [0, 256, 300], Clamp(0.7, 1.702), True, 0),
        (24, [0, 128, 384, 390], "silu", True, 99),  # Programs share the slices.
        (600, [256, 266], "gelu_tanh", False, 0),  # More than one band of outputs.
    ],
)
@interpreted
def test_some_slices_of_some_experts_and_a_shared_one(
    hidden, borders, activation, biased, processors
):
    router, x = Router(5, 2, shared="gated"), rows_of(6, hidden)
    logits, x[1, -1] = spread(6, 6), 0x7FC0
    logits[2, 0], logits[3, [0, 4]], logits[4, [2, 3]] = np.nan, 9, 9
    held = experts_of([2, 3], hidden, borders, activation, biased), experts_of([5], hidden, [0, 9])

    def work(backend):
        routes, stream = routed(backend, logits, router)
        own = list(map(backend.experts, held))
        return [backend.expert_sums(backend.upload(x), own[:n], routes, stream) for n in range(3)]

    with watching("experts") as launches:
        none, some, every = agreed(work, processors=processors)
    assert launches.call_args_list[3].args[1][1] == (3 if processors else 1)
    assert np.flatnonzero(none).tolist() == [2 * (hidden + TAIL) + hidden]
    assert some[4].any() and not some[3].any()
    assert np.flatnonzero(every[:, -TAIL]).tolist() == [1, 2]


@interpreted
def test_a_slice_that_overflows_counts_as_zero_and_flags_only_its_experts_rows():
    weights, x = experts_of(range(2), 16, [0, 128, 140]), rows_of(4, 16)
    weights.down[1, 3, 128:] = bf16.narrow(F([2.0**39]))

    def work(backend):
        routes, stream = routed(backend, [[1, 0], [0, 1]] * 2, Router(2, 1, scale=64.0))
        return [backend.expert_sums(backend.upload(x), [backend.experts(weights)], routes, stream)]

    [sums] = agreed(work, processors=0)
    assert sums[:, -TAIL].tolist() == [0, 1, 0, 1] and sums[:, 3].all()


@interpreted
def test_a_graph_follows_other_routes_and_skips_rows_of_padding():
    (gpu, reference), router, x = backends(), Router(6, 2, shared="plain"), rows_of(20, 16)
    held = experts_of(range(1, 6), 16, [0, 8]), experts_of([6], 16, [0, 8])
    own, stream = list(map(gpu.experts, held)), blank_stream(gpu, 20)
    given, rows = gpu.upload(np.full((20, 6), np.nan, F)), gpu.upload(x)
    layout = Layout(None, None, gpu.upload(np.full(20, -1, np.int32)), None)

    def block():
        routes = gpu.route(given, router, None, stream, layout)
        return routes.experts, gpu.expert_sums(rows, own, routes, stream)

    replay, results = gpu.gpu.capture(block, None)
    for real, logits in ((3, spread(3, 6)), (17, spread(17, 6)), (20, np.tile(range(6), (20, 1)))):
        given[:real], layout.slots[:real] = gpu.upload(F(logits)), 0
        replay()
        (ids, sums), wanted = map(gpu.download, results), routed(reference, logits, router)
        alone = reference.expert_sums(x[:real], list(map(reference.experts, held)), *wanted)
        assert_same_bits(sums[:real], alone)
        assert (ids[real:] == -1).all() and not sums[real:].any()


@pytest.mark.parametrize(("rows", "experts", "height"), [(1, 9, 16), (40, 3, 16), (1100, 5, 1)])
@interpreted
def test_every_pair_is_in_one_tile_whatever_the_skew(rows, experts, height):
    import torch

    from lockstep.kernels.gpu.experts.sorting import sort

    rng, held = np.random.default_rng(rows), range(1, 1 + experts)
    for skew in (-99, 0, 0.3, 99):
        merits = rng.normal(size=(rows, experts + 2)) + skew * np.arange(experts + 2)
        ids = np.int32(np.argsort(merits, 1)[:, :3])
        found = sort(torch.from_numpy(ids), held, 3 * rows, height)
        order = found.order.tolist()
        got = [
            (held[nth], pair)
            for nth, begin, end in found.tiles.tolist()
            for pair in order[begin : min(begin + height, end)]
        ]
        assert got == sorted((id, pair) for pair, id in enumerate(ids.flat) if id in held)
        assert found.count.item() == len(got)


@interpreted
def test_an_experts_offset_passes_two_to_the_31_elements():
    import torch

    from lockstep.kernels.gpu import experts

    def as_the_last(*arguments, sound=experts.sort):
        pairs = sound(*arguments)
        pairs.tiles[:, 0] = count - 1
        return pairs

    def work(backend):
        own = backend.experts(experts_of([0], 64, [0, 64]))
        for name in ("gate_up", "down") if hasattr(own, "down") else ():
            one = getattr(own, name).values
            # Pages that are never touched take no memory.
            memory = torch.from_numpy(host.pages(count * one.nbytes)).view(torch.bfloat16)
            memory[-one.numel() :] = one.view(-1)
            setattr(own, name, replace(getattr(own, name), values=memory.view(-1, 64)))
        routes, stream = routed(backend, [[0]], Router(1, 1))
        return [backend.expert_sums(backend.upload(rows_of(1, 64)), [own], routes, stream)]

    count = (1 << 19) + 9
    with mock.patch.object(experts, "sort", as_the_last):
        assert agreed(work)[0].any()


@interpreted
def test_slices_that_cut_a_group_are_refused():
    weights = replace(experts_of([0], 16, [0, 200]), borders=[0, 64, 200])
    with pytest.raises(ValueError, match=r"multiples of 128, and their borders are \[0, 64, 200\]"):
        backends()[0].experts(weights)


@interpreted
def test_the_check_at_start_has_the_pinned_answers_in_every_tile():
    gpu, _ = backends()
    with watching("experts") as launches:
        findings = list(check_extras(gpu, gpu.tile_rows, EXTRAS))
    assert len(findings) == 9 and not failures(findings), findings
    tiles = {
        (call.args[0], *(call.kwargs[name] for name in ("OUTPUTS", "ROWS", "RAGGED")))
        for call in launches.call_args_list
        if "ROWS" in call.kwargs
    }
    assert len(tiles) == 2 * 3 * 2
