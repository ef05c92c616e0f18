"""32-bit sums and shared rows on the stand-in GPU."""

from unittest import mock

import pytest

from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.messages import Sampling
from tests import models
from tests.golden import family_jobs, golden
from tests.gpu.apart import interpreted
from tests.gpu.ranks import gpu_ranks, quick_start
from tests.gpu.test_families import good_drafts
from tests.threaded import ThreadedRanks
from tests.workers import test_wire as on_cpu
from tests.workers.test_shared_rows import JOBS, results


@pytest.fixture(scope="module")
def massive(tmp_path_factory):
    return on_cpu.write_massive_model(tmp_path_factory.mktemp("massive"))


@pytest.fixture(scope="module")
def four_slices(tmp_path_factory):
    shape = {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
    return models.write_model(tmp_path_factory.mktemp("four"), num_hidden_layers=1, **shape)


@on_cpu.FORMS
@interpreted
def test_sums_are_exact_or_every_rank_knows_that_they_are_not(scattered):
    from lockstep.kernels.gpu.backend import GpuBackend
    from lockstep.kernels.gpu.device import Gpu

    on_cpu.check_sums(on_cpu.joined(3), lambda: GpuBackend(Gpu(0)), scattered)


@pytest.mark.slow
@interpreted
def test_large_parts_a_full_side_buffer_and_flags_change_no_bit(massive):
    with quick_start():
        ranks = gpu_ranks(massive, 3)
    for worker in ranks.workers:
        worker.decoder.scatter_rows = worker.decoder.narrow_rows = 1
    on_cpu.check_large_parts(ranks, ThreadedRanks(massive, arithmetic=2))


@pytest.mark.slow
@interpreted
def test_a_golden_hash(tiny):
    """The prompt takes the reduce-scatter form, and the steps after it the all-reduce."""
    with quick_start(), good_drafts(tiny):
        ranks = gpu_ranks(tiny, 3, max_length=192)
        for worker in ranks.workers:
            worker.decoder.scatter_rows, worker.decoder.narrow_rows = 100, 1
        seen = on_cpu.completions(ranks)
        hashes = ranks.digests(
            family_jobs()[1:2], speculation=Speculation(num_speculative_tokens=15)
        )
    assert hashes == golden("families", 2)["llama"][1:2] and len(seen) > 1 and all(seen)


@interpreted
def test_the_step_before_is_answered_before_a_narrow_step_waits(four_slices):
    with quick_start():
        ranks = gpu_ranks(four_slices, 2)
    for worker in ranks.workers:
        worker.decoder.narrow_rows = 1
    runner, wire, busy = ranks.workers[0].runner, ranks.workers[0].decoder.wire, []

    def complete(before_wait, real=wire.complete):
        return real(lambda: (busy.append(runner.busy), before_wait(), busy.append(runner.busy)))

    wire.complete, jobs = complete, [([9], Sampling(2, 2, models.VOCABULARY, ignore_eos=True))]
    wanted = results(ThreadedRanks(four_slices, arithmetic=2), jobs)
    assert results(ranks, jobs, ahead=True) == wanted
    assert busy == [False, False, True, False]


@pytest.mark.slow
@interpreted
def test_shared_rows_feed_their_tokens_forward_with_one_wait_a_step(four_slices):
    from lockstep.workers.step.graphs import Feed

    with quick_start():
        ranks = gpu_ranks(four_slices, 4)
    for worker in ranks.workers:
        worker.runner.share_rows = 1
        worker.decoder.backend.gpu.counts.clear()
    with mock.patch.object(Feed, "into", autospec=True, side_effect=Feed.into) as fed:
        got = results(ranks, JOBS, ahead=True)
    assert fed.called and got == results(ThreadedRanks(four_slices, arithmetic=2), JOBS)
    decoder, steps = ranks.workers[3].decoder, sum(bool(step.chunks) for step in ranks.steps)
    assert decoder.backend.gpu.counts["waits"] == steps
    assert decoder.group._group.counts["alltoall_base"] == steps


@pytest.mark.slow
@interpreted
def test_the_check_at_start_names_a_fault_in_each_form(four_slices):
    from lockstep.kernels.gpu import narrow
    from lockstep.workers.collectives import TorchGroup
    from lockstep.workers.startup.probe import Probe
    from lockstep.workers.startup.wire_check import check_wire

    with quick_start():
        ranks = gpu_ranks(four_slices, 4)

    def check(_, worker):
        probe = Probe(worker.decoder, 2)
        found = check_wire(worker.decoder, worker.runner, probe, probe.trace(worker.runner.eager))
        return {finding.name: finding.passed for finding in found}

    def checked():
        first, *_ = [future.result() for future in ranks.each(check)]
        return first

    def widen(piece, packing, sums, sound=narrow.widen):
        sound(piece, packing, sums)
        sums[:, 0] += 1 << 20

    def all_to_all(self, values, sound=TorchGroup.all_to_all):
        return sound(self, values).flip(0)

    assert list(checked().values()) == [True] * 4
    with (
        mock.patch.object(narrow, "widen", widen),
        mock.patch.object(TorchGroup, "all_to_all", all_to_all),
    ):
        assert [name for name, passed in checked().items() if passed] == [
            "32-bit sums: a full side buffer"
        ]
