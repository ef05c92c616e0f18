"""`lockstep doctor`, on the CPU and on the stand-in GPU."""

import os
import re
import time
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from lockstep.cluster.doctor import cpu, quick
from lockstep.cluster.doctor import quick_rank as doctor_rank
from lockstep.cluster.doctor.processes import Place, RankFailedError, in_processes
from lockstep.cluster.settings import Settings
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.checks.speed import Ceiling, Sizes
from lockstep.kernels.cpu.backend import instruction_sets
from lockstep.workers.loading.synthetic import LLAMA_8B, SMALL, MadeUpWeights
from lockstep.workers.worker import WorkerSetup
from tests.gpu.apart import interpreted
from tests.gpu.ranks import quick_start

TINY_SIZES = Sizes(2, 2, 4, 64, 128, 2, 1, 16, 50)
TINY_SPEC = replace(
    SMALL,
    vocab_size=50,
    hidden_size=64,
    intermediate_size=64,
    head_dim=16,
    heads=2,
    kv_heads=1,
    layers=SMALL.layers[:1],
)


def run_doctor(capsys, *arguments):
    from lockstep.api.cli.main import main

    code = main(["doctor", "--device", "cpu", "--skip-speed", *arguments])
    return code, "".join(capsys.readouterr())


def test_a_sound_host_passes(capsys):
    code, text = run_doctor(capsys, "-tp", "3")
    assert code == 0 and "FAILED" not in text, text
    assert re.search("ok +arithmetic 2: worst cases: attention", text), text
    assert re.search("ok +arithmetic 2: worst cases: experts", text), text
    for check in ("a layer's trace", "model: chunk", "model: TP 3 against 1"):
        assert len(re.findall(f"ok +arithmetic [12]: {check}", text)) == 2, text
    assert re.search("ok +collective: all-reduce", text), text
    assert f"{instruction_sets(2)[0]}, " in text


def test_a_model_of_the_users_is_checked(capsys, family_model):
    model = family_model("gemma2")
    code, text = run_doctor(capsys, "--model", str(model), "--arithmetic", "2")
    assert code == 0 and f"{model} at TP 1" in text, text
    assert re.search("ok +arithmetic 2: model: prefill against decode", text)
    assert "arithmetic 1: model" not in text


def test_a_mixture_is_checked_with_whole_experts_on_each_rank(capsys, family_model):
    # Four ranks are more than its experts have slices.
    model = str(family_model("mixtral"))
    code, text = run_doctor(capsys, "--model", model, "-tp", "4", "--enable-expert-parallel")
    assert code == 0 and re.search("ok +arithmetic 2: model: TP 4 against 1", text), text


def test_too_many_ranks_are_refused(capsys):
    code, text = run_doctor(capsys, "-tp", "17")
    assert code == 2 and "allows 1 to 16" in text


def test_a_failure_gives_a_failing_exit_code(capsys, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_ISA", "none-such")
    code, text = run_doctor(capsys)
    assert code == 1 and "2 of 2 checks FAILED" in text and "none-such" in text, text


def _one_rank_ends(place):
    if place.rank == 1:
        os._exit(7)
    yield time.sleep(600)


def _one_rank_raises(place):
    yield 1 // (1 - place.rank)


def _one_rank_hangs(place):
    yield time.sleep(600 * place.rank)


@pytest.mark.parametrize(
    ("work", "wait", "message"),
    [
        (_one_rank_ends, 300, "rank 1 of 2: it ended with code 7"),
        (_one_rank_raises, 300, r"(?s)rank 1 of 2: ZeroDivisionError.*in _one_rank_raises"),
        (_one_rank_hangs, 0.5, "1] gave no sign"),
    ],
)
def test_a_rank_that_ends_or_hangs_is_named(work, wait, message):
    with pytest.raises(RankFailedError, match=message):
        in_processes(2, False, wait, work)


def _check_timings(place, arithmetic=2):
    ceiling, *timings = doctor_rank.time_kernels(place, arithmetic, TINY_SIZES)
    assert "GB/s" in ceiling and len({timing.kernel for timing in timings}) == 9, timings
    assert all(0 < timing.share < np.inf for timing in timings), timings


@pytest.mark.parametrize("arithmetic", [1, 2])
def test_every_cpu_kernel_gets_a_share_of_the_ceiling(arithmetic):
    with mock.patch.object(doctor_rank, "_cpu_ceiling", lambda: Ceiling(1e9, 1e9)):
        _check_timings(Place(0, 1, False, None), arithmetic)


def test_the_cpus_ceiling_is_measured():
    ceiling = doctor_rank._cpu_ceiling()
    assert 0 < ceiling.bytes_per_second < np.inf and 0 < ceiling.operations_per_second < np.inf


def _in_this_process(ranks, on_gpu, _, work, *arguments):
    return [list(work(Place(0, ranks, on_gpu, None), *arguments))]


def _gpu_report():
    """Each finding by its name, and all the notes."""
    settings = Settings(device="cuda", max_cudagraph_capture_size=1)
    with mock.patch.multiple(quick, in_processes=_in_this_process, SMALL=TINY_SPEC, _LENGTH=2):
        sections = list(quick.diagnose(settings, speed=False))
    notes = " ".join(note for section in sections for note in section.notes)
    return {found.name: found.passed for s in sections for found in s.findings}, notes


@pytest.mark.slow
@interpreted
def test_the_doctor_checks_a_gpu_and_compares_it_with_the_cpu():
    from lockstep.workers.startup import gpu_start

    def check_gpu(backend, _):
        return [Finding("planted", not backend.tensor_cores, "a lost bit")]

    with quick_start(), mock.patch.object(gpu_start, "check_gpu", check_gpu):
        found, notes = _gpu_report()
    assert all(found.values()), found
    assert "The tensor cores FAILED (planted: a lost bit)" in notes
    assert "collective: reduce-scatter" in found
    for name in (
        "planted",
        "model: graph against eager",
        "model: the GPU against the CPU's kernels",
    ):
        assert f"arithmetic 2: {name}" in found, found
    _check_timings(Place(0, 1, True, None))


def test_the_doctor_notices_a_gpu_that_differs_from_the_cpu(tmp_path):
    setup = WorkerSetup(MadeUpWeights(TINY_SPEC).write(tmp_path), TINY_SPEC, 3, arithmetic=2)
    _, trace = doctor_rank.trace_on_cpu(None, setup)
    section, other = quick.Section(""), trace.copy()
    other[1, 0] ^= 1
    with mock.patch.object(quick, "in_processes", _in_this_process):
        for gpu in (trace, other):
            quick._against_the_cpu(section, Settings(), setup, gpu)
    assert [found.passed for found in section.findings] == [True, False]


def test_a_model_too_large_for_the_reference_is_said_to_be_left_out(monkeypatch):
    monkeypatch.setattr(cpu, "has_extension", lambda: False)
    assert cpu.why_not_on_cpu(SMALL) is None
    assert re.match(r"NOT compared .* 15\.0 GiB .* CPU extension", cpu.why_not_on_cpu(LLAMA_8B))
