"""The parts of `lockstep doctor --full`: its report, its flags and the checks' own sharpness."""

import json
import os
import re
import time
from unittest import mock

import pytest

from lockstep.cluster.doctor.full.case import CannotRunError, Case, Context
from lockstep.kernels.checks.findings import Finding
from tests.gpu.apart import compiled


def _passes(context):
    report = json.loads((context.folder / "report.json").read_text())  # as a cut would leave it
    states = [case["state"] for case in report["cases"][:3]]
    yield Finding("so far", True, f"{report['verdict']}: {states}")


def _shows_nothing(_):
    yield "a note"


def _lacks_hardware(_):
    raise CannotRunError("this host has one GPU")


def _hangs(_):
    yield Finding("before the hang", True, "")
    time.sleep(600)


def _raises(_):
    yield 1 / 0


def _crashes(_):
    os.write(2, b"NCCL WARN as C prints it\n")
    os.abort()


@pytest.mark.slow
@compiled
def test_the_check_goes_on_after_any_failure_and_reports_its_cause(tmp_path):
    from lockstep.cluster.doctor.full.run import FullCheck

    works = _passes, _shows_nothing, _lacks_hardware, _hangs, _raises, _crashes, _passes
    steps = {"step": [Case(work.__name__, work) for work in works]}
    check = FullCheck(steps, [], Context("rehearsal", tmp_path, None), tmp_path, 300)

    def before_next(done):
        check._child._patience = 2 if done.name == "_lacks_hardware" else 300

    with mock.patch.dict(os.environ):
        check.run(before_next)
    report = json.loads((tmp_path / "report.json").read_text())
    _, first, _, _, hung, raised, crashed, _ = report["cases"]
    states = ["passed", "passed", "failed", "cannot run here", *["failed"] * 3, "passed"]
    assert [case["state"] for case in report["cases"]] == states, report
    assert report["verdict"] == "failed"
    assert first["findings"][0]["detail"] == "unfinished: ['passed', 'running', 'not run']"
    assert hung["findings"] and "no result for 2 s" in hung["errors"][0]
    assert "in _hangs" in hung["output"]
    assert "in _raises" in raised["errors"][0] and "ZeroDivisionError" in raised["errors"][0]
    assert "NCCL WARN" in crashed["output"] and "in _crashes" in crashed["output"]
    log = (tmp_path / "output.log").read_text()
    assert "NCCL WARN" in log and "ZeroDivisionError" in log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rehearse"], "--rehearse needs --full"),
        (["--full", "-tp", "2"], "chooses tensor_parallel_size for itself"),
        (["--full", "--rehearse", "--compile-for", "90"], "only one of"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(capsys, arguments, message):
    from lockstep.api.cli.main import main

    assert main(["doctor", *arguments]) == 2
    assert message in capsys.readouterr().err


@compiled
def test_every_family_has_a_case():
    from lockstep.cluster.doctor.full.steps.families import CONFIGS
    from lockstep.workers.model.families import FAMILIES

    assert {config["model_type"] for config in CONFIGS.values()} == set(FAMILIES)


@compiled
def test_a_goal_is_met_or_missed():
    from lockstep.cluster.doctor.full.steps.speed import goal

    assert goal("it", 0.9, 0.9).endswith("is met: 90%")
    assert goal("it", 0.899, 0.9).endswith("is MISSED: 89%")


@compiled
def test_each_familys_made_up_checkpoint_opens(tmp_path):
    from lockstep.cluster.doctor.full.steps import families, models
    from lockstep.workers.loading.checkpoint import Checkpoint
    from lockstep.workers.model.sharding import Shard

    for name in families.CONFIGS:
        small = families.config_of(name, Context("rehearsal", tmp_path, None))
        source, spec = models.write_model(Context("dry", tmp_path, None), small)
        assert Checkpoint(source.weight_files(), spec).tensors.keys() == Shard(spec).parts().keys()


def test_one_bit_of_a_logprob_changes_the_hash():
    from lockstep.cluster.doctor.full.steps.answers import same_hash

    assert same_hash([7, -0.5], [7, -0.5]).passed
    found = same_hash([7, -0.5], [7, -0.5 - 2**-24])
    assert not found.passed and len(set(re.findall("[0-9a-f]{16}", found.detail))) == 2


@pytest.mark.slow
@compiled
def test_the_worst_cases_reach_every_tile_and_loop_that_serves_the_large_models():
    from lockstep.cluster.doctor.full.compiling import binaries_of
    from lockstep.cluster.doctor.full.steps import STEPS
    from lockstep.kernels.checks.worst_cases import check_worst_cases
    from tests.gpu.machine_code import launches

    def with_tensor_cores(binaries):
        telling = "ACTIVATION", "SPLIT", "DEPTH", "OUTPUTS", "ROWS", "QUERIES", "VALUES"
        return {
            (binary.kernel, *(binary.constants.get(name, "given") for name in telling))
            for binary in binaries.values()
            if binary.constants.get("TENSOR_CORES")
        }

    checked = launches(90, lambda backend: check_worst_cases(backend, backend.tile_rows))
    served = with_tensor_cores(binaries_of(STEPS["binaries"][0], Context("dry", None, None)))
    assert len(served) >= 11 and not served - with_tensor_cores(checked)


@pytest.mark.parametrize(
    ("script", "passed"),
    [
        ("echo the workload has finished; echo ERROR SUMMARY: 0 errors", True),
        ("echo the workload has finished; echo ERROR SUMMARY: 3 errors; exit 1", False),
        ("echo ERROR SUMMARY: 0 errors", False),
        (None, None),
    ],
)
@compiled
def test_the_sanitizer_passes_only_a_clean_and_whole_run(tmp_path, script, passed):
    from lockstep.cluster.doctor.full.steps import sanitizer

    results = sanitizer.run(Context("gpu", tmp_path, None))
    with mock.patch.dict(os.environ, PATH=str(tmp_path), CUDA_HOME=str(tmp_path)):
        if script is None:
            with pytest.raises(CannotRunError, match="not installed"):
                next(results)
            return
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
        [finding] = results
    assert finding.passed == passed and "ERROR SUMMARY" in finding.detail
