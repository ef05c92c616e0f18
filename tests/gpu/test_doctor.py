"""`lockstep doctor`, on the CPU and on the stand-in GPU."""

import os
import re
import time

import numpy as np
import pytest
from msgspec.structs import replace

from lockstep.cluster.doctor import quick_rank as doctor_rank
from lockstep.cluster.doctor.processes import Place, RankFailedError, in_processes
from lockstep.kernels.checks.accuracy import check_accuracy
from lockstep.kernels.checks.invariance import check_invariance
from lockstep.kernels.checks.speed import Sizes
from lockstep.workers.loading.synthetic import SMALL, MadeUpWeights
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
    for check in ("attention", "slices by TP", "all-reduce", "model: chunk", "TP 3 against 1"):
        assert re.search(f"ok .*{check}", text), text


def test_a_model_of_the_users_is_checked(capsys, family_model):
    code, text = run_doctor(capsys, "--model", str(model := family_model("gemma2")))
    assert code == 0 and f"{model} at TP 1" in text, text
    assert re.search("ok +model: prefill against decode", text)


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


def _spoil(method, when=lambda *_: True, change=lambda out: np.bitwise_xor(out, 1, out=out)):
    from lockstep.kernels.cpu.backend import CpuBackend

    def spoilt(self, *arguments):
        out = getattr(CpuBackend, method)(self, *arguments)
        if when(*arguments):
            change(out.view(f"u{out.itemsize}"))
        return out

    return type("Spoilt", (CpuBackend,), {method: spoilt})()


def failing(findings):
    return {finding.name.removeprefix("kernels: ") for finding in findings if not finding.passed}


@pytest.mark.parametrize(
    ("method", "check"),
    [
        *((name.replace(" ", "_"), name) for name in ("matmul", "gated matmul", "exact matmul")),
        *(("add_norm", "norm"), ("rotate_and_cache", "rotary"), ("attention", "attention")),
        ("digests", "digest"),
    ],
)
def test_a_wrong_kernel_fails_its_check(method, check):
    assert check in failing(check_accuracy(_spoil(method, change=lambda out: out[-2:].fill(0))))


@pytest.mark.parametrize(
    ("method", "when", "checks"),
    [
        ("matmul", lambda x, *_: len(x) == 17, {"batch"}),
        ("gated_matmul", lambda _, matrix, __: matrix.outputs < 96, {"slices by TP"}),
        ("exact_matmul", lambda _, __, borders, ___: len(borders) == 2, {"slices by TP"}),
        ("attention", lambda x, *_: len(x) == 5, {"chunk", "batch"}),
        ("attention", lambda x, *_: len(x) == 1, {"prefill against decode", "slices by TP"}),
    ],
)
def test_a_last_bit_that_depends_on_the_step_fails_its_check(method, when, checks):
    backend = _spoil(method, when)
    assert failing(check_invariance(backend, backend)) == checks


def _check_timings(place):
    ceiling, *timings = doctor_rank.time_kernels(place, TINY_SIZES)
    assert "GB/s" in ceiling and len({timing.kernel for timing in timings}) == 9, timings
    assert all(0 < timing.share < np.inf for timing in timings), timings


def test_every_cpu_kernel_gets_a_share_of_the_ceiling():
    _check_timings(Place(0, 1, False, None))


@interpreted
def test_the_doctors_gpu_checks_run_on_the_stand_in(tmp_path):
    place = Place(0, 1, True, None)
    source = MadeUpWeights(TINY_SPEC).write(tmp_path)
    with quick_start():
        setup = WorkerSetup(source, TINY_SPEC, 2, device="cuda", max_requests=1)
        collectives, (_, findings) = doctor_rank.examine_model(place, setup)
    assert len(collectives) == 3 and not failing(collectives + findings), collectives + findings
    assert "model: graph against eager" in {finding.name for finding in findings}
    _check_timings(place)
