"""A rank on the stand-in GPU: its start-up check, its memory, its graphs and its copies."""

import logging
from unittest import mock

import numpy as np
import pytest

from lockstep.cluster.errors import HostRefusedError
from lockstep.cluster.replica.blueprint import Host
from lockstep.cluster.replica.rank_check import check_identities
from lockstep.kernels.gpu.simulated.tensor_core import Adder
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.messages import Sampling
from lockstep.workers.startup.sizing import WORKING_MEMORY, DoesNotFitError, footprint
from tests import models
from tests.gpu.apart import interpreted
from tests.gpu.ranks import bits, gpu_ranks, quick_start, scores

SHORT = {"max_length": 6, "token_budget": 8, "max_requests": 1}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    shape = {"num_hidden_layers": 1, "intermediate_size": 128, "num_attention_heads": 2}
    return models.write_model(tmp_path_factory.mktemp("small"), num_key_value_heads=1, **shape)


def job(prompt, tokens, **sampling):
    return list(prompt), Sampling(3, tokens, models.VOCABULARY, ignore_eos=True, **sampling)


def without(*names):
    """Leaves out checks of the kernels alone, where a test is about those of the model."""
    from lockstep.workers.startup import gpu_start

    return mock.patch.multiple(gpu_start, **dict.fromkeys(names, lambda *_: []))


@pytest.mark.slow
@interpreted
def test_a_sound_gpu_passes_the_start_up_check_with_all_its_tiles(small):
    import triton

    [worker] = gpu_ranks(small, **SHORT | {"enforce_eager": False}).workers
    assert not worker.decoder.backend.one_tile
    assert worker.decoder.backend.gpu.counts["replays"] > 0
    assert worker.readiness.identity.device_class == f"cuda-sm90-t{triton.__version__}-k1"


@pytest.mark.slow
@interpreted
def test_a_gpu_of_the_same_class_that_rounds_otherwise_is_refused_by_its_results(small):
    def identity():
        with without("check_accuracy", "check_invariance"):
            return gpu_ranks(small, **SHORT).workers[0].readiness.identity

    def dot(_, a, b, total, sound=Adder.dot):
        return sound(Adder(8, 24), a, b, total)

    usual = identity()
    with mock.patch.object(Adder, "dot", dot):
        other = identity()
    assert usual.fingerprint(9) == other.fingerprint(9)
    assert usual.model_result != other.model_result
    host = Host("node", "host", "127.0.0.1", 1, 1, "0")
    with pytest.raises(HostRefusedError, match="would give other bits: its kernel result"):
        check_identities([other], [host], pinned=usual)


@pytest.mark.slow
@interpreted
def test_tiles_that_round_differently_give_way_to_one_tile(small):
    def dot(self, a, b, total, sound=Adder.dot):
        return sound(self, a, b, total) * (1 + 2**-20 * (b.shape == (64, 16) and len(a) == 64))

    with (
        mock.patch.object(Adder, "dot", dot),
        mock.patch.object(logging.getLogger("lockstep"), "warning") as warning,
        without("check_accuracy", "check_invariance"),
    ):
        [worker] = gpu_ranks(small, **SHORT).workers
    assert worker.decoder.backend.one_tile
    assert "model: prefill against decode" in warning.call_args.args[2]


@interpreted
def test_no_rank_serves_if_one_would_break_the_promise(small):
    from lockstep.kernels.checks.findings import Finding
    from lockstep.workers.startup import gpu_start

    def check_model(decoder, *_):
        return np.zeros(1), [], [Finding("model: chunk", decoder.group.rank == 0, "planted")]

    with (
        without("check_accuracy", "check_invariance"),
        mock.patch.object(gpu_start, "check_model", check_model),
        pytest.raises(gpu_start.UnfitGpuError, match="another rank failed"),
    ):
        gpu_ranks(small, 2, **SHORT)


@interpreted
def test_a_graph_that_misses_its_inputs_is_refused(small):
    from lockstep.kernels.gpu.transfers import Staging
    from lockstep.workers.startup.gpu_start import UnfitGpuError

    def send(self, last_rows=None, sound=Staging.send):
        return sound(self) if last_rows is None else self.device

    with (
        without("check_accuracy", "check_invariance"),
        mock.patch.object(Staging, "send", send),
        pytest.raises(UnfitGpuError, match="run: model: graph against eager"),
    ):
        gpu_ranks(small, **SHORT | {"enforce_eager": False, "max_length": 2})


@interpreted
def test_wrong_kernels_are_refused_before_any_load():
    from lockstep.workers.startup.gpu_start import UnfitGpuError
    from lockstep.workers.worker import Seat, open_backend

    def dot(self, a, b, total, sound=Adder.dot):
        return sound(self, a, b, total * 0)

    with (
        mock.patch.object(Adder, "dot", dot),
        pytest.raises(UnfitGpuError, match=r"matmul: error .* attention: error"),
    ):
        open_backend(Seat(gpu=0))


@interpreted
def test_graphs_give_eager_bits_with_padding_drafts_and_collectives(small):
    jobs = [job([5, 6, 5, 6, 5], 4, allowed_token_ids=(5, 6)), job([9], 2), job([70, 3], 2)]
    with quick_start():
        eager, graphs = gpu_ranks(small), gpu_ranks(small, 2, enforce_eager=False, max_requests=3)
    wanted = bits(scores(eager, jobs))
    assert bits(scores(graphs, jobs, speculation=Speculation())) == wanted
    rows = [sum(chunk.count for chunk in step.chunks) for step in graphs.steps if step.chunks]
    assert any(chunk.drafts for step in graphs.steps for chunk in step.chunks)
    assert rows[0] > 4 and 3 in rows, rows
    for worker in graphs.workers:
        assert worker.runner.graph_sizes == [1, 2, 4]
        assert worker.decoder.backend.gpu.counts["replays"] == sum(n <= 4 for n in rows)
    assert not eager.workers[0].decoder.backend.gpu.counts["replays"]


@interpreted
def test_a_step_waits_for_the_device_once_however_many_pieces_of_logits(small):
    jobs = [job(range(3, 9), 2, prompt_logprobs=1)]
    with quick_start():
        ranks = gpu_ranks(small, 2)
    wanted = bits(scores(ranks, jobs))
    for worker in ranks.workers:
        worker.runner.piece = 2
        worker.decoder.backend.gpu.counts.clear()
    assert bits(scores(ranks, jobs)) == wanted
    assert [w.decoder.backend.gpu.counts["waits"] for w in ranks.workers] == [2, 2]


@interpreted
def test_an_overflow_in_the_reduce_scatter_form_fails_its_own_request_alone(small):
    jobs = [job([4, 5, 6], 1), job([7, 8, 99, 10], 1)]
    with quick_start():
        ranks = gpu_ranks(small, 2)
    wanted = bits(scores(ranks, jobs[:1]))
    for worker in ranks.workers:
        worker.decoder.scatter_rows = 1
    # Rank 0 holds the token, and rank 1 gets its row.
    ranks.workers[0].decoder._weights.embedding.weights[99] = float("inf")
    [sound], [failed] = ranks.updates(jobs)
    assert bits([sound.scores]) == wanted
    assert "position 2" in failed.error, failed.error
    assert ranks.workers[1].decoder.group._group.counts["_reduce_scatter_base"] == 2


@pytest.mark.slow
@interpreted
def test_the_cache_gets_what_the_measured_peak_leaves_of_the_share(small):
    from lockstep.kernels.gpu.backend import GpuBackend
    from lockstep.kernels.gpu.simulated.stand_in import StandInGpu
    from lockstep.workers.startup import gpu_start

    total, peak, steps = 4 << 30, 700 << 20, []

    def blocks(others=0, **changes):
        def embed(self, table, rows, scale, sound=GpuBackend.embed):
            steps.append(len(rows))
            return sound(self, table, rows, scale)

        steps.clear()
        with (
            without("check_accuracy"),
            mock.patch.object(gpu_start.GpuStart, "_keep_promise", lambda *a: a[2].allocate(3)),
            mock.patch.object(GpuBackend, "embed", embed),
            mock.patch.object(
                StandInGpu, "memory", lambda _: (total - others - peak * len(steps), total)
            ),
        ):
            ranks = gpu_ranks(small, **SHORT | changes)
        assert steps == [8]
        return ranks.workers[0].readiness.blocks, 64 * footprint(ranks.spec, 1).kv_bytes_per_token

    count, size = blocks(gpu_memory_utilization=0.5)
    assert count == (total // 2 - peak - WORKING_MEMORY) // size + 3  # The trial had three blocks.
    assert blocks(others=2 << 30)[0] == count
    assert blocks(kv_cache_bytes=7 * size, gpu_memory_utilization=0.01)[0] == 7
    with pytest.raises(DoesNotFitError, match=r"955\.\d MiB to work in.* 819\.2 MiB free"):
        blocks(gpu_memory_utilization=0.2)


@interpreted
def test_running_out_in_the_trial_step_says_what_to_lower(small):
    import torch

    from lockstep.workers.startup.gpu_start import GpuStart

    with (
        quick_start(),
        mock.patch.object(GpuStart, "_peak", side_effect=torch.OutOfMemoryError),
        pytest.raises(DoesNotFitError, match="8 tokens; lower max_num_batched_tokens"),
    ):
        gpu_ranks(small, **SHORT)
