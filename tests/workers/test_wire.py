"""32-bit sums give the bits of 64-bit ones, in about half the bytes."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from lockstep.kernels.interface import TAIL
from lockstep.kernels.narrow import Packing
from lockstep.scheduler.messages import Sampling
from lockstep.workers.collectives import TorchGroup
from lockstep.workers.wire import WIDE_STEPS, NarrowWire
from tests import models
from tests.golden import GOLDEN, golden, smol_jobs
from tests.models import SMOL
from tests.threaded import ThreadedRanks

FORMS = pytest.mark.parametrize("scattered", [False, True], ids=["all-reduce", "reduce-scatter"])
LARGEST = 2**52  # that a rank's slices can add up to


def joined(size, group=TorchGroup):
    address = TorchGroup.open("127.0.0.1")
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: group(address, rank, size, "127.0.0.1"), range(size)))


def check_sums(groups, new_backend, scattered):
    """Parts at the limit, just past it and huge; a full side buffer, and one part more."""
    size, rows, width = len(groups), len(groups) ** 2 + 1, 48 + TAIL
    packing = Packing(rows, width, 0, size, size if scattered else 1)
    backends, limit = [new_backend() for _ in groups], packing.limit  # One for each thread.
    wires = [NarrowWire(group, backends[group.rank], 1) for group in groups]

    def through(parts):
        def rank(wire, group, own):
            backend = backends[group.rank]
            sums = backend.upload(own.copy())
            wire.begin()
            if scattered:
                sums = group.gather_rows(wire.reduce_scatter(sums, 0), rows)
            else:
                wire.all_reduce(sums, 0)
            return wire.complete(), np.array_equal(backend.download(sums), parts.sum(0))

        with ThreadPoolExecutor(size) as pool:
            return set(pool.map(rank, wires, groups, parts))

    small = np.random.default_rng(size).integers(-limit, limit, (size, rows, width))
    small[:, :, 1], small[:, :, 2] = limit, -limit
    edges = small.copy()
    edges[:, 0, 5:9] = limit + 1, -limit - 1, LARGEST, -LARGEST
    edges[:, -1, -1], edges[1, -1, 0] = 2**31, -(2**32) - 1
    full = small.copy()
    full[-1, -1, 3 : 3 + packing.room] = LARGEST - np.arange(packing.room)
    over = full.copy()
    over[-1, -1, 0] = limit + 1
    assert through(small) == through(edges) == through(full) == {(True, True)}
    assert through(over) == {(False, False)}
    assert through(over) == {(True, True)}  # The block now goes in 64 bits.
    return lambda: through(over)


@FORMS
@pytest.mark.parametrize("size", [2, 3, 5])
def test_sums_are_exact_or_every_rank_knows_that_they_are_not(size, scattered):
    from lockstep.kernels.cpu.backend import CpuBackend

    again = check_sums(joined(size), lambda: CpuBackend(arithmetic=2), scattered)
    if size == 2:
        later = [again() for _ in range(WIDE_STEPS)]
        assert later == [{(True, True)}] * (WIDE_STEPS - 1) + [{(False, False)}]


class Counted:
    """What one rank sends in a ring, which is the least that each collective can take."""

    def __init__(self, group):
        self._real, self._size, group._group = group._group, group.size, self
        self.sent = Counter()

    def __getattr__(self, name):
        def call(*arguments):
            whole = arguments[0][0] if name == "allreduce" else arguments[name != "_allgather_base"]
            passes = 2 if name == "allreduce" else 1
            self.sent[name, str(whole.dtype)] += passes * whole.nbytes * (1 - 1 / self._size)
            return getattr(self._real, name)(*arguments)

        return call


def narrow_ranks(model, size, scattered, **options):
    ranks = ThreadedRanks(model, size, gloo=True, arithmetic=2, **options)
    for worker in ranks.workers:
        worker.decoder.narrow_rows, worker.decoder.scatter_rows = 1, int(scattered) or None
    return ranks


def completions(ranks):
    """A list that gets, for each narrow step, whether it was complete."""
    wire, seen = ranks.workers[0].decoder.wire, []
    wire.complete = lambda wait, real=wire.complete: seen.append(real(wait)) or seen[-1]
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("size", "scattered"), [(2, True), (3, True), (5, False)])
def test_golden_hashes(size, scattered):
    ranks = narrow_ranks(SMOL, size, scattered)
    seen = completions(ranks)
    assert ranks.digests(smol_jobs()[::5]) == golden("smol", 2)[::5]
    assert len(seen) == sum(bool(step.chunks) for step in ranks.steps) and any(seen)


@FORMS
@pytest.mark.slow
def test_a_long_prefill_takes_about_half_the_bytes(scattered):
    ranks = narrow_ranks(SMOL, 2, scattered)
    counted, seen = Counted(ranks.workers[0].decoder.group), completions(ranks)
    text = [token for prompt in GOLDEN["prompts"] for token in prompt["ids"]]
    ranks.digests([((text * 20)[:2048], Sampling(0, 1, 49152))], budget=2048)
    in_bf16 = 2 * len(ranks.spec.layers) * 2048 * ranks.spec.hidden_size * 2  # once, at TP 2
    print(ratio := counted.sent.total() / in_bf16, counted.sent)
    assert seen == [True] and 1.5 < ratio <= (1.7 if scattered else 2.2)


def write_massive_model(folder):
    """Token 9 makes a few parts too large for 32 bits, token 10 most of them, and 11 is flagged."""
    shape = {"intermediate_size": 192, "num_attention_heads": 3, "num_key_value_heads": 3}
    path = models.write_model(folder, **shape) / "model.safetensors"
    tensors = load_file(path)
    table, mlp = tensors["model.embed_tokens.weight"], "model.layers.0.mlp."
    gate, up, down = (tensors[f"{mlp}{name}_proj.weight"] for name in ("gate", "up", "down"))
    # Each of these tokens, and no other, turns one neuron on: one on each of three ranks.
    for nth, (token, outputs, weight) in enumerate([(9, 2, -999), (10, 48, 9999), (11, 1, 2**30)]):
        neuron = 64 * nth
        table[:, nth], tensors["model.layers.0.self_attn.o_proj.weight"][nth] = 0, 0
        table[token, nth] = 100
        gate[neuron] = up[neuron] = 0
        gate[neuron, nth] = up[neuron, nth] = 1
        down[:outputs, neuron] = weight
    save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def massive(tmp_path_factory):
    return write_massive_model(tmp_path_factory.mktemp("massive"))


def outcomes(ranks, *prompts, tokens=1):
    sampling = Sampling(1, tokens, models.VOCABULARY, ignore_eos=True, prompt_logprobs=0)
    return [
        ([score for update in own for score in update.prompt_scores + update.scores], own[-1].error)
        for own in ranks.updates([(prompt, sampling) for prompt in prompts])
    ]


def check_large_parts(ranks, alone):
    """Each call is one step."""
    few, flagged, seen = [5, 9, 6, 7, 8, 5], [6, 9, 11, 5], completions(ranks)
    for prompts in [(few, flagged), (few, flagged, [10, 4], [7, 10]), (few, [10, 10, 9, 4])]:
        got = outcomes(ranks, *prompts)
        assert got == outcomes(alone, *prompts)
        assert [bool(error) for _, error in got] == [prompt == flagged for prompt in prompts]
    assert seen == [True, False, True]  # By the last, that block is sent in 64 bits.


@FORMS
def test_large_parts_a_full_side_buffer_and_flags_change_no_bit(massive, scattered):
    check_large_parts(narrow_ranks(massive, 3, scattered), ThreadedRanks(massive, arithmetic=2))


@FORMS
def test_a_later_stage_repeats_its_step_from_the_rows_that_it_was_handed(tiny, scattered):
    ranks, prompt = narrow_ranks(tiny, 2, scattered, stages=2), range(5, 25)
    for worker in ranks.workers[2:]:
        wire = worker.decoder.wire
        wire.complete = lambda wait, real=wire.complete: not real(wait)
    wanted = outcomes(ThreadedRanks(tiny, arithmetic=2), prompt, tokens=3)
    assert outcomes(ranks, prompt, tokens=3) == wanted
