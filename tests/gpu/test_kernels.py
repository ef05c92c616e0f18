"""Each Triton kernel under the interpreter, against the reference's bits."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest

from lockstep.kernels import bf16, host
from lockstep.kernels.checks.sampler import RESULTS, random_batch
from lockstep.kernels.grid import group_borders
from lockstep.kernels.interface import TAIL, AttentionShape, Layout, WideNorms
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.attention import sink_states
from lockstep.kernels.reference.backend import ReferenceBackend
from lockstep.kernels.sampling import NOT_FINITE, NOTHING_TO_DRAW
from tests.gpu.apart import interpreted

F = np.float32
STALE = 2.0**31
both_ways = pytest.mark.parametrize("tensor_cores", [True, False])


def backends(tensor_cores=True, **chip):
    from lockstep.kernels.gpu.backend import GpuBackend
    from lockstep.kernels.gpu.device import Gpu

    backend = GpuBackend(Gpu(0))
    backend.tensor_cores = tensor_cores
    vars(backend.gpu).update(chip)
    return backend, ReferenceBackend()


def assert_same_bits(got, wanted):
    """But for the payloads of NaN."""
    assert got.size and got.itemsize == wanted.itemsize
    if got.dtype == np.uint16:
        got, wanted = bf16.widen(got), bf16.widen(wanted)
    if got.dtype == F:
        got, wanted = (np.where(np.isnan(v), F(np.nan), v) for v in (got, wanted))
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), wanted.view(f"u{got.itemsize}"))


def agreed(work, *options, **chip):
    """The arrays that `work(backend)` gives, which must be the same on both backends."""
    got, wanted = ([b.download(v) for v in work(b)] for b in backends(*options, **chip))
    for pair in zip(got, wanted, strict=True):
        assert_same_bits(*pair)
    return wanted


def spread(*shape, seed=0):
    """Sizes that differ by column, so that units do, and that adding groups' sums rounds."""
    rng = np.random.default_rng([seed, *shape])
    return F(rng.normal(size=shape) * 2.0 ** rng.integers(-7, 2, shape[-1]))


def stream_of(backend, rows):
    return backend.embed(
        backend.matrix([np.zeros((1, 16), F)]), backend.upload(np.zeros(rows, "i4")), 1
    )


def watching(module):
    """Notes the launches of a module's kernels."""
    return mock.patch(f"lockstep.kernels.gpu.{module}.launch", wraps=_launch)


def _launch(*arguments, **options):
    from lockstep.kernels.gpu.functions import launch

    launch(*arguments, **options)


@pytest.mark.parametrize("kind", [np.float32, np.float16, np.uint16])
@interpreted
def test_weights_are_put_on_their_grids_piece_by_piece(kind):
    table = spread(9, 300)
    table[0, :5] = -0.0, 2.0**-51, -(2.0**-50), 1 + 2.0**-8, 1 + 3 * 2.0**-8
    table[1, :128], table[2] = 0, table[2] * 2.0**-48
    table[3, [0, 130, 299]] = np.nan, -np.inf, 2.0**40 - 2.0**30  # The last rounds up to 2^40.
    table[4, 7] = 255 * 2.0**32
    with np.errstate(over="ignore"):
        table = bf16.narrow(table) if kind is np.uint16 else table.astype(kind)

    def work(backend):
        matrix = backend.matrix([table[:2], np.asfortranarray(table[2:])], outputs=11)
        return [backend.embed(matrix, backend.upload(np.arange(-1, 13, dtype="i4")), 3).residual]

    with mock.patch("lockstep.kernels.gpu.grids._LOAD_ELEMENTS", 1000):
        [rows] = agreed(work)
    assert np.isnan(rows[4]).all() and np.isfinite(rows[:4]).all()


# Tensor cores, architecture and rows: one for each tile.
TILES = [(True, 90, 3), (True, 90, 17), (True, 90, 130), (True, 80, 130), (False, 90, 18)]


@pytest.mark.parametrize(("tensor_cores", "architecture", "rows"), TILES)
@pytest.mark.parametrize(("inputs", "processors"), [(24, 99), (2200, 1), (2200, 99), (1024, 99)])
@interpreted
def test_matmuls(tensor_cores, architecture, rows, inputs, processors):
    outputs = 75 if inputs == 24 else 11
    weights, bias, x = spread(2 * outputs, inputs), spread(2 * outputs), spread(rows, inputs)
    weights[2, -1], x[1, 0] = np.inf, np.nan
    weights[3], x[2] = weights[3] * 2.0**36, x[2] * 2.0**36
    with np.errstate(all="ignore"):
        x = bf16.narrow(numbers.grids(x, group_borders([0, inputs])))
    plain = inputs == 1024

    def work(backend):
        own, added = backend.upload(x), None if plain else bias
        gated = backend.gated_matrix(weights[:outputs], weights[outputs:], added)
        yield backend.matmul(own, backend.matrix([weights], added), 0 if plain else 30)
        if processors > 1:  # It never splits.
            yield backend.gated_matmul(own, gated, "silu" if plain else "gelu_tanh")

    with watching("matmul") as launches:
        result, *_ = agreed(work, tensor_cores, architecture=architecture, processors=processors)
    assert launches.call_args_list[0].kwargs["SPLIT"] == (inputs == 2200 and processors > 1)
    assert np.isnan(result).sum() == rows + 2 * outputs - 1


@pytest.mark.parametrize(("tensor_cores", "architecture", "rows"), TILES[:3] + TILES[4:])
@pytest.mark.parametrize("processors", [0, 1, 99])
@pytest.mark.parametrize(
    "borders", [(80, 160, 170, 555), (128, 256, 640, 768), (64, 128, 192, 256)]
)
@interpreted
def test_projections(tensor_cores, architecture, rows, processors, borders):
    inputs = borders[-1] - borders[0]
    weights, x = spread(70 if rows == 3 else 9, inputs), spread(rows, inputs)
    x[1, -1], x[-1, 3] = np.nan, 2.0**39

    def work(backend):
        matrix, own = backend.projection(weights, borders), backend.upload(bf16.narrow(x))
        return [backend.exact_matmul(own, matrix, stream_of(backend, rows))]

    with watching("projection") as launches:
        [sums] = agreed(work, tensor_cores, architecture=architecture, processors=processors)
    assert processors == 1 or launches.call_args.kwargs["SPLIT"] == (processors > 0)
    assert np.flatnonzero(sums[:, -TAIL]).tolist() == [1, rows - 1]


@pytest.mark.parametrize("outputs", [5, 4100])
@interpreted
def test_a_slice_rounds_to_even_or_flags_its_row(outputs):
    halves = [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.75]
    firsts = [h * 2.0**-20 for h in halves] + [255 * 2.0**19, -255 * 2.0**19, 2.0**27, np.nan, 1]
    x = np.zeros((len(firsts), 8), F)
    x[:, ::2] = np.array(firsts)[:, None]

    def work(backend):
        stream = stream_of(backend, len(x))
        stream.flags[-1] = 1
        matrix = backend.projection(np.ones((outputs, 8), np.float16), range(0, 9, 2))
        return [backend.exact_matmul(backend.upload(bf16.narrow(x)), matrix, stream)]

    [sums] = agreed(work, processors=65)
    assert sums[:7, 0].tolist() == [0, 8, 8, 0, -8, -8, 4]
    assert np.flatnonzero(sums[:, -TAIL]).tolist() == [9, 10, 11]


@pytest.mark.parametrize("width", [48, 300, 4200])
@interpreted
def test_norms(width):
    table, (weight, bias, post_norm) = spread(5, width), spread(3, width)
    table[1], table[2, -1] = 0, np.inf
    sums = np.pad(np.int64(np.float64(spread(5, width, seed=1)) * 2**28 + 1), ((0, 0), (0, TAIL)))
    sums[3, width] = 2
    outlier = np.where(np.arange(width) == 0, F(2.0**60), weight)

    def work(backend):
        up = backend.upload
        stream = backend.embed(backend.matrix([table]), up(np.arange(5, dtype="i4")), 1.7)
        yield backend.add_norm(stream, up(outlier), 1e-6)
        yield backend.add_norm(stream, up(weight), 1e-5, up(sums))
        yield backend.add_norm(stream, up(weight), 1e-5, up(sums), up(bias), up(post_norm))
        yield from (stream.residual, stream.flags, stream.checksums)

    assert agreed(work)[-2].tolist() == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(("width", "keys"), [(72, 24), (2048, 2048)])
@interpreted
def test_norms_across_heads(width, keys):
    qkv, weights = spread(5, width + keys + 12), (spread(width), spread(keys, seed=1))
    qkv[1], qkv[2, 0], qkv[3, width] = 0, np.nan, np.inf

    def work(backend):
        norms = WideNorms(*map(backend.upload, weights), range(36, 60), range(keys - 12, keys))
        return [backend.norm_across_heads(backend.upload(qkv), norms, 1e-5)]

    assert np.isnan(agreed(work)[0]).sum(1).tolist() == [0, 0, 24, 0, 0]


class Context:
    """One sequence's positions from `first` on. Every other slot of a GPU's cache is stale."""

    def __init__(
        self, backend, qkv, head_map, size, first=0, norms=(None, None), cache=None, **options
    ):
        self.backend, self.first, up = backend, first, backend.upload
        kv_heads, end = max(head_map) + 1, first + len(qkv)
        self.cache = backend.cache(end // 64 + 1, kv_heads, size) if cache is None else cache
        if cache is None and not isinstance(backend, ReferenceBackend):
            assert not self.cache.any()
            self.cache.fill_(STALE)
        self.table = np.int32(options.get("table", np.arange(end // 64 + 1)[::-1]))
        gains = up(np.abs(spread(len(head_map) + kv_heads, size // 2)) + F(0.5))
        cap, window = options.get("cap", 0), options.get("window", 0)
        sinks = up(sink_states(F(options["sinks"]))) if "sinks" in options else None
        self.shape = AttentionShape(up(np.int32(head_map)), size, 0, cap, window, gains, sinks)
        self.stream, layout = stream_of(backend, len(qkv)), self.layout([range(first, end)])
        norms = [None if norm is None else up(norm) for norm in norms]
        angles = up(spread(len(qkv), size, seed=2))
        self.queries = backend.rotate_and_cache(
            up(qkv), angles, self.cache, layout, self.stream, self.shape, *norms, 1e-6
        )

    def layout(self, spans):
        at = np.int32([position for span in spans for position in span])
        starts, slots = np.cumsum([0, *map(len, spans)]), self.table[at // 64] * 64 + at % 64
        arrays = starts, at, slots, np.tile(self.table, (len(spans), 1))
        return Layout(*(self.backend.upload(np.int32(v)) for v in arrays))

    def attend(self, *spans):
        queries = self.queries[[at - self.first for span in spans for at in span]]
        return self.backend.attention(queries, self.cache, self.layout(spans), self.shape)


@pytest.mark.parametrize("size", [24, 80, 128, 256])
@pytest.mark.parametrize("normed", ["", "q", "k", "qk"])
@interpreted
def test_heads_are_turned_rounded_and_cached(size, normed):
    from lockstep.kernels.gpu.cache import parts

    qkv = spread(9, 7, size)
    qkv[1, 0, 0], qkv[3, 4, -1], qkv[5, 6, 1] = np.nan, np.inf, 2.0**40
    qkv[2], qkv[4], qkv[6, 5, 0] = 0, qkv[4] * 2.0**-47, 255 * 2.0**32
    norms = [spread(size, seed=ord(kind)) if kind in normed else None for kind in "qk"]
    got, wanted = (Context(b, qkv.reshape(9, -1), [0, 0, 1], size, 60, norms) for b in backends())
    gpu = got.backend
    assert_same_bits(gpu.download(got.queries), wanted.queries)
    assert_same_bits(gpu.download(got.stream.flags), wanted.stream.flags)
    assert np.flatnonzero(wanted.stream.flags).tolist() == [1, 3, 5]

    keys, integers, units = (part.float().numpy() for part in parts(got.cache))
    held = np.concatenate([keys, integers, units[..., None]], 3).swapaxes(1, 2).reshape(128, 2, -1)
    slots = wanted.layout([range(60, 69)]).slots
    assert_same_bits(held[slots], wanted.cache.reshape(held.shape)[slots])
    assert np.isfinite(held).all() and (np.delete(held, slots, 0)[..., :-1] == STALE).all()
    assert got.cache.nbytes == 128 * 2 * (4 * size + 4)


@pytest.mark.parametrize(
    ("tensor_cores", "architecture", "processors"),
    [(True, 90, 0), (True, 90, 99), (True, 80, 99), (False, 90, 0)],
)
@pytest.mark.parametrize(
    ("size", "head_map", "options"),
    [
        (24, [0, 1, 1], {}),
        (80, [0, 0], {"window": 150, "cap": 20.0, "first": 331}),
        (128, [0, 0, 0], {"window": 3, "first": 478}),
        (256, [0], {"window": 70, "first": 411}),
        (16, [0, 0, 1], {"window": 40, "first": 440, "sinks": [-60.5, 3.3, 7]}),
    ],
)
@interpreted
def test_attention(tensor_cores, architecture, processors, size, head_map, options):
    qkv = spread(530 - options.get("first", 0), (len(head_map) + 2 * head_map[-1] + 2) * size)
    qkv[:, -size:] *= 2.0 ** np.random.default_rng(0).integers(-12, 12, (len(qkv), 1))
    qkv[-5, :size] *= 2.0**20  # Scores so far apart that most shares are zero.

    def work(backend):
        context = Context(backend, qkv, head_map, size, **options)
        return [context.attend(range(500, 530), range(0), range(480, 481), range(511, 513))]

    with watching("attention") as launches:
        [out] = agreed(work, tensor_cores, architecture=architecture, processors=processors)
    assert launches.call_count == (2 if processors else 1)
    assert np.isfinite(bf16.widen(out)).all()


@pytest.mark.parametrize(
    ("lengths", "slots", "programs"),
    [
        pytest.param([9] * 200 + [32000] + [70] * 55, 99, {200: 13}, marks=pytest.mark.slow),
        ([600, 5, 3000, 1100, 1500], 5, {0: 2, 3: 3}),  # The others find no room in the slots.
    ],
)
@interpreted
def test_a_graph_shares_long_contexts_among_programs(lengths, slots, programs):
    from lockstep.kernels.gpu import attention

    def assignment(*arguments, sound=attention.assignment):
        sequence, *_ = found = sound(*arguments)
        working.update([int(sequence)] if sequence >= 0 else [])
        return found

    working, (gpu, reference), qkv = Counter(), backends(processors=16), spread(192, 64)
    table = np.append(np.arange(3), np.random.default_rng(0).integers(3, size=497))
    got, wanted = (Context(b, qkv, [0, 0], 16, table=table) for b in (gpu, reference))
    rows, spans = [at % 192 for at in lengths], [range(at - 1, at) for at in lengths]
    queries, layout = got.queries[rows], got.layout([range(1)] * len(lengths))
    with mock.patch.multiple(attention, assignment=assignment, _MOST_PARTS_BYTES=slots * 256):
        replay, out = gpu.gpu.capture(
            lambda: gpu.attention(queries, got.cache, layout, got.shape), None
        )
        layout.positions.copy_(got.layout(spans).positions)
        replay()
    assert working == dict.fromkeys(range(len(lengths)), 1) | programs
    alone = reference.attention(
        wanted.queries[rows], wanted.cache, wanted.layout(spans), wanted.shape
    )
    assert_same_bits(gpu.download(out), alone)


@both_ways
@interpreted
def test_more_heads_than_a_tile_has_queries_may_share_a_key(tensor_cores):
    agreed(lambda b: [Context(b, spread(3, 73 * 16), [0] * 71, 16).attend(range(3))], tensor_cores)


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
    for field in RESULTS:
        assert_same_bits(getattr(got, field), getattr(wanted, field))


@interpreted
def test_cuts_are_found_among_few_tokens_of_a_row_that_many_programs_take():
    from lockstep.kernels.gpu.sampler import draw

    def from_list(row, logits, width, count, *others, sound=draw._draw_from_list):
        listed.append(int(count))
        return sound(row, logits, width, count, *others)

    rng, listed = np.random.default_rng(0), []
    logits, batch = F(rng.normal(0, 4, (4, 20000))), random_batch(rng, 4, 20000)
    logits[2] /= 100  # Every token is likely.
    logits[3, 5:] -= 100  # The cut lies below every level but the last.
    for name, value in {"temperature": 1, "min_weight": 0, "mask": -1, "vocabulary": 20000}.items():
        batch.rows[name] = value
    batch.rows["top_p"], batch.rows["top_k"] = [14 << 60, 0, 14 << 60, 0], [0, 40, 0, 40]
    with mock.patch.object(draw, "_draw_from_list", from_list), watching("sampler") as launches:
        got, wanted = (backend.sample(backend.upload(logits), batch) for backend in backends())
    assert [call.args[1] for call in launches.call_args_list] == [(4, 5)] * 3 + [(4,)]
    assert max(listed[:2]) < 1000 and min(listed[2:]) > 15000, listed
    for field in RESULTS:
        assert_same_bits(getattr(got, field), getattr(wanted, field))


@interpreted
def test_offsets_pass_two_to_the_31_elements():
    import torch

    from lockstep.kernels.gpu.formats.loading import Weights
    from lockstep.kernels.gpu.matmul import GpuMatrix

    (backend, reference), qkv, page = backends(), spread(70, 64), 64 * 34
    # Pages that are never touched take no memory. Units, too, lie past 2^31 of their size.
    memory = torch.from_numpy(host.pages(4_000_000 * page)).view(torch.bfloat16)
    cache = memory.view(-1, 1, page)
    far = Context(backend, qkv, [0, 0], 16, cache=cache, table=[len(cache) - 1, len(cache) - 3])
    wanted = Context(reference, qkv, [0, 0], 16).attend(range(70))
    assert_same_bits(backend.download(far.attend(range(70))), wanted)
    assert cache[-1].any()

    table, row = memory.view(-1, 64), bf16.narrow(spread(64))
    table[-1] = backend.upload(row)
    last = backend.upload(np.int32([len(table) - 1]))
    stream = backend.embed(GpuMatrix(Weights(table, 64), None, len(table)), last, 1.0)
    assert_same_bits(backend.download(stream.residual)[0], bf16.widen(row))


@interpreted
def test_the_kernels_of_qwen_3_5_and_gemma_4():
    from lockstep.kernels.checks import hybrids
    from lockstep.kernels.gpu.backend import GpuBackend
    from lockstep.kernels.gpu.device import Gpu
    from tests.kernels.test_hybrids import HEADS

    backend, reference = GpuBackend(Gpu(0)), ReferenceBackend()
    for name, case in hybrids.CASES.items():
        assert np.array_equal(case(backend), case(reference)), name
    for head in HEADS:
        got, wanted = (hybrids.delta_rule(own, head, 1) for own in (backend, reference))
        assert np.array_equal(got, wanted), head
