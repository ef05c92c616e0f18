"""A rank on the stand-in GPU: its start-up check, its memory, its graphs and its copies."""

import logging
from unittest import mock

import pytest

from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.gpu.simulated.tensor_core import Adder
from lockstep.kernels.quantise import FORMATS
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.messages import Sampling
from lockstep.workers.startup.sizing import WORKING_MEMORY, DoesNotFitError, footprint
from tests import models
from tests.gpu.apart import interpreted
from tests.gpu.ranks import bits, gpu_ranks, quick_start, scores
from tests.threaded import ThreadedRanks

SHORT = {"max_length": 6, "token_budget": 8, "graph_rows": 1}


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


def warnings():
    return mock.patch.object(logging.getLogger("lockstep"), "warning")


def said(warning):
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


@pytest.mark.slow
@interpreted
def test_a_sound_gpu_keeps_its_tensor_cores_and_has_the_cpus_identity(small):
    from lockstep.kernels.gpu.simulated.interpreter import adding_with

    # The rehearsal starts with an H100's adder. This one has a bit less than an A100's.
    with warnings() as warning, adding_with(Adder(8, 23)):
        [worker] = gpu_ranks(small, **SHORT | {"enforce_eager": False}).workers
    assert worker.decoder.backend.tensor_cores and not said(warning)
    assert worker.decoder.backend.gpu.counts["replays"] > 0
    [on_cpu] = ThreadedRanks(small, arithmetic=2).workers
    assert worker.readiness.identity == on_cpu.readiness.identity
    assert on_cpu.readiness.identity.model_result


@pytest.mark.slow
@interpreted
def test_tensor_cores_that_keep_too_few_bits_give_way_to_float32_with_the_same_answers(small):
    from lockstep.kernels.gpu.backend import GpuBackend
    from lockstep.kernels.gpu.simulated.interpreter import adding_with

    jobs, cpu = [job([5, 60, 7], 2, logprobs=2)], ThreadedRanks(small, arithmetic=2)
    with (
        warnings() as warning,
        adding_with(Adder(16, 22)),
        mock.patch.object(GpuBackend, "tile_rows", (1,)),
        without("check_model"),
    ):
        gpu = gpu_ranks(small, **SHORT)
        assert bits(scores(gpu, jobs)) == bits(scores(cpu, jobs))
    [message] = said(warning)
    assert "trying plain float32" in message and not gpu.workers[0].decoder.backend.tensor_cores
    for kernel in ("matmul", "gated matmul", "exact matmul", "attention's scores"):
        assert f"worst cases: {kernel}" in message
    assert "worst cases: attention's sums" in message
    assert gpu.workers[0].readiness.identity == cpu.workers[0].readiness.identity


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    shape = {"num_hidden_layers": 1, "intermediate_size": 32, "num_attention_heads": 2}
    shape |= {"hidden_size": 32, "head_dim": 16}
    folder = tmp_path_factory.mktemp("mixture")
    return models.write_model(folder, "gpt_oss", num_key_value_heads=1, **shape)


@pytest.mark.slow
@interpreted
def test_a_quantised_mixture_starts_with_its_own_checks_and_replays_graphs(mixture):
    from lockstep.workers.startup import gpu_start

    jobs = [job([5, 60, 7], 2, logprobs=2), job([9], 3), job([70, 3], 2)]
    with (
        warnings() as warning,
        mock.patch.object(gpu_start, "check_gpu", return_value=[]) as check_gpu,
        mock.patch.object(gpu_start, "failures", wraps=gpu_start.failures) as judged,
        without("check_head", "check_wire"),
    ):
        changes = {"max_length": 5, "enforce_eager": False, "graph_rows": 4}
        gpu = gpu_ranks(mixture, 2, expert_parallel=True, quantization="int8", **SHORT | changes)
    assert not said(warning) and check_gpu.call_args.args[1] == [
        "experts",
        "sinks",
        FORMATS["int8"],
    ]
    assert {"routing", "experts"} < {found.name for found in judged.call_args.args[0]}
    counts = gpu.workers[1].decoder.backend.gpu.counts
    counts.clear()
    cpu = ThreadedRanks(mixture, arithmetic=2, quantization="int8")
    assert bits(scores(gpu, jobs)) == bits(scores(cpu, jobs))
    assert counts["replays"] == 2


@pytest.mark.slow
@interpreted
def test_a_gpu_that_is_wrong_in_both_modes_is_refused_before_any_load():
    from lockstep.kernels.checks import known_answer
    from lockstep.kernels.gpu.backend import GpuBackend
    from lockstep.workers.startup.gpu_start import UnfitGpuError
    from lockstep.workers.worker import Seat, open_backend

    def gated_matmul(self, *arguments, sound=GpuBackend.gated_matmul, **named):
        return sound(self, *arguments, **named) * 1.01

    with (
        warnings() as warning,
        mock.patch.object(GpuBackend, "gated_matmul", gated_matmul),
        mock.patch.object(GpuBackend, "tile_rows", (1,)),
        mock.patch.object(known_answer, "answer", return_value=known_answer.ANSWERS[2]),  # slow
        pytest.raises(UnfitGpuError, match="without its tensor cores: worst cases: gated matmul"),
    ):
        open_backend(Seat(gpu=0), 2)
    assert len(said(warning)) == 1


@pytest.mark.slow
@interpreted
def test_a_fault_in_one_ranks_binary_for_the_model_makes_the_group_fall_back(small):
    from lockstep.kernels.gpu.backend import GpuBackend
    from lockstep.workers.startup.probe import Probe

    faulty = []

    def exact_matmul(self, *arguments, sound=GpuBackend.exact_matmul):
        faulty.append(self)
        sums = sound(self, *arguments)
        sums[0, 0] += self.tensor_cores and self is faulty[0]
        return sums

    with (
        warnings() as warning,
        mock.patch.object(GpuBackend, "exact_matmul", exact_matmul),
        mock.patch.object(Probe, "compare", return_value=[]),
        without("check_gpu", "check_head"),
    ):
        workers = gpu_ranks(small, 2, **SHORT | {"max_length": 2}).workers
    assert not any(worker.decoder.backend.tensor_cores for worker in workers)
    first, second = sorted(said(warning))
    assert "(another rank failed" in first and "(exact matmul: 1 of" in second


@interpreted
def test_no_rank_serves_if_one_would_break_the_promise(small):
    from lockstep.workers.startup import gpu_start

    def check_model(_, decoder, *__):
        return [Finding("model: chunk", decoder.group.rank == 0, "planted")]

    with (
        without("check_gpu", "check_head"),
        mock.patch.object(gpu_start, "check_model", check_model),
        pytest.raises(gpu_start.UnfitGpuError, match="another rank failed") as refusal,
    ):
        gpu_ranks(small, 2, **SHORT)
    assert refusal.value.by_peer


@pytest.mark.slow
@interpreted
def test_a_graph_that_misses_its_inputs_is_refused(small):
    from lockstep.kernels.gpu.transfers import Staging
    from lockstep.workers.startup.gpu_start import UnfitGpuError

    def send(self, last_rows=None, sound=Staging.send):
        return sound(self) if last_rows is None else self.device

    with (
        without("check_gpu", "check_head"),
        mock.patch.object(Staging, "send", send),
        pytest.raises(UnfitGpuError, match="cores: model: graph against eager"),
    ):
        gpu_ranks(small, **SHORT | {"enforce_eager": False, "max_length": 2})


@interpreted
def test_graphs_give_eager_bits_with_padding_drafts_and_collectives(small):
    jobs = [job([5, 6, 5, 6, 5], 4, allowed_token_ids=(5, 6)), job([9], 2), job([70, 3], 2)]
    with quick_start():
        eager, graphs = gpu_ranks(small), gpu_ranks(small, 2, enforce_eager=False, graph_rows=3)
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
    ranks.workers[0].decoder.weights.embedding.weights.values[99] = float("inf")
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
            without("check_gpu"),
            mock.patch("lockstep.workers.worker.model_result", return_value=""),
            mock.patch.object(gpu_start.GpuStart, "_keep_promise", lambda *a: a[2].allocate(3)),
            mock.patch.object(GpuBackend, "embed", embed),
            mock.patch.object(
                StandInGpu, "memory", lambda _: (total - others - peak * len(steps), total)
            ),
        ):
            ranks = gpu_ranks(small, **SHORT | changes)
        assert steps == [8]
        size = 64 * footprint(ranks.spec, 1, 2).kv_bytes_per_token
        return ranks.workers[0].readiness.pages, size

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
