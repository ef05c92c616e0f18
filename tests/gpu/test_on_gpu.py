"""On real GPUs, at whatever number the host has. Every rank is a process of its own."""

import pytest
from msgspec.structs import replace

from lockstep.cluster.doctor import quick as doctor
from lockstep.cluster.doctor import quick_rank as doctor_rank
from lockstep.cluster.settings import Settings
from lockstep.kernels.checks.findings import failures
from lockstep.workers.synthetic import LLAMA_8B, SMALL, MadeUpWeights
from lockstep.workers.worker import WorkerSetup
from tests.gpu import scenarios

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

ON_GPUS = Settings(device="cuda", placement_timeout=900)
SPECS = {
    "every feature": SMALL,
    "8B's layers": replace(LLAMA_8B, layers=LLAMA_8B.layers[:2], vocab_size=32003),
    "wide heads": replace(SMALL, head_dim=256, kv_heads=16, activation="gelu_tanh"),
    "odd sizes": replace(SMALL, hidden_size=200, intermediate_size=1100, head_dim=80),
}


@pytest.fixture(autouse=True)
def gpus():
    import torch

    return min(torch.cuda.device_count(), 16) or pytest.skip("there is no GPU")


def test_kernels_follow_their_formulas_and_keep_a_rows_bits():
    [[_, (findings, notes)]] = doctor.in_processes(ON_GPUS, 1, doctor_rank.examine_kernels)
    assert findings and not failures(findings), failures(findings)
    assert not notes  # One tile would keep the promise, but slowly.


def test_nccl_runs_inside_a_cuda_graph(gpus):
    for findings in doctor.in_processes(ON_GPUS, gpus, scenarios.collectives_in_a_graph):
        assert len(findings) == 3 and not failures(findings), failures(findings)


@pytest.mark.parametrize("name", SPECS)
def test_answers_keep_their_bits_across_batch_chunk_graph_and_tp(name, gpus, tmp_path):
    source, spec = MadeUpWeights(SPECS[name]).write(tmp_path), SPECS[name]
    results = []
    for ranks, eager in ((1, True), (gpus, False)):
        setup = WorkerSetup(source, spec, 1200, device="cuda", enforce_eager=eager)
        lengths = [1100, 300, 65, 64, 2, *range(10, 26)]
        for one_tile, *runs in doctor.in_processes(
            ON_GPUS, ranks, scenarios.answers, setup, lengths, 12
        ):
            assert not one_tile
            results += runs
    assert results == [results[0]] * (2 + 2 * gpus)


def test_the_doctor_passes(gpus):
    sections = list(doctor.diagnose(Settings(device="cuda", tensor_parallel_size=gpus)))
    findings = [finding for section in sections for finding in section.findings]
    assert not failures(findings), failures(findings)
    assert "model: graph against eager" in {finding.name for finding in findings}
    assert sections[-1].timings
