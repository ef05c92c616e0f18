"""scripts/check-gpu as a user runs it, from a copy of the checkout on a host that has little."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lockstep.cluster.doctor.full.steps import hybrids
from lockstep.kernels.checks.extras import FORMATS, name_of

ROOT = Path(__file__).parents[2]
ABSENT = ("ray", "zmq", "llguidance", "fastapi", "uvicorn", "aiohttp", "sentencepiece", "lockstep")

FAULTS = {  # Only the cases named for it can reach each of these.
    "a mask at heads of 128": (
        "kernels/gpu/attention.py",
        "<= (position - earliest)",
        "<= (position - earliest + SIZE // 128 * (group - 1))",
    ),
    "a draw above 65,536": (
        "kernels/gpu/sampler/draw.py",
        "return start + tl.sum((tl.cumsum(weight, 0)",
        "return start % 65536 + tl.sum((tl.cumsum(weight, 0)",
    ),
    "experts that count from 0": (
        "kernels/gpu/experts/weights.py",
        "range(weights.first, weights.first + count)",
        "range(count)",
    ),
    "a lost bit of 4-bit floats": (
        "kernels/gpu/formats/decoding.py",
        "float_of((codes & 7) << 22",
        "float_of((codes & 6) << 22",
    ),
    "a shard's offset": (
        "workers/model/sharding.py",
        "self.vocab_start = rank * self.vocab_width",
        "self.vocab_start = rank * (spec.vocab_size // ranks)",
    ),
    "a graph's stale input": (
        "workers/step/graphs.py",
        "padded[tuple(map(",
        "values = values[:, :1] if (values.ndim, values.dtype) == (2, np.int32) else values; "
        "padded[tuple(map(",
    ),
}
CHAINED = (  # What Triton's compiler makes of `span += tl.dot(w, tokens)`.
    "kernels/gpu/matmul.py",
    "span = tl.fma(span, kept, exact_dot(w, tokens, TENSOR_CORES))",
    "span = tl.dot(w, tokens, span * kept)",
)
ONE_GPU = "cluster/doctor/full/rehearsal.py", "REHEARSED_GPUS = 2", "REHEARSED_GPUS = 1"


@pytest.fixture
def checkout(tmp_path):
    for folder in ("api", "cluster", "kernels", "scheduler", "scripts", "src", "workers"):
        unbuilt = shutil.ignore_patterns("*.so", "csrc")
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=unbuilt)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "site").mkdir()
    for entry in Path(pytest.__file__).parents[1].iterdir():
        if not entry.name.startswith(ABSENT):
            (tmp_path / "site" / entry.name).symlink_to(entry)
    return tmp_path


def run(checkout, *arguments, script="check-gpu"):
    """Its exit code, what it printed, and the report."""
    python = [sys.executable, "-S"]  # So that it finds no Lockstep but the copy.
    ran = subprocess.run(
        [*python, checkout / "scripts" / script, *arguments, "--out", checkout / "out"],
        env=os.environ | {"PYTHONPATH": str(checkout / "site"), "CUDA_VISIBLE_DEVICES": ""},
        cwd=checkout / "site",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    report = checkout / "out/report.json"
    assert report.exists(), ran.stdout
    return ran.returncode, ran.stdout, json.loads(report.read_text())


def plant(checkout, *faults):
    for name, sound, wrong in faults:
        source = (checkout / name).read_text()
        assert source.count(sound) == 1, name
        (checkout / name).write_text(source.replace(sound, wrong))


def cases(report, state):
    return {case["name"]: case for case in report["cases"] if case["state"] == state}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_step_rehearses_with_no_ray_zmq_or_extension(checkout):
    code, text, report = run(checkout, "--rehearse", "--speed", "--sanitize")
    assert (code, report["verdict"], report["left_out"]) == (0, "passed", []), text
    assert len(cases(report, "passed")) == len(report["cases"]) >= 25, text
    assert "no ray" in report["versions"][1] and "says nothing about one" in text
    hashes = re.findall(r"the GPU's hash is (\w+), and that of the numpy reference (\w+)", text)
    assert len(hashes) >= 10 and all(gpu == cpu for gpu, cpu in hashes), text
    assert "of cuBLAS's time" in text and re.search("ok +two steps in flight", text), text
    assert re.findall(r"the goal of (\d+)% of (\w+)", text) == [("85", "cuBLAS"), ("90", "memory")]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_each_planted_fault_is_caught_by_its_step(checkout):
    plant(checkout, *FAULTS.values(), ONE_GPU)
    code, text, report = run(checkout, "--rehearse", "--only", "job", "binaries", "shards")
    assert (code, report["verdict"]) == (1, "failed"), text

    failed = cases(report, "failed")
    wrong = {n: [f["name"] for f in c["findings"] if not f["passed"]] for n, c in failed.items()}
    for name in ("Llama-3.1-8B", "a TP 8 shard of Llama-3.1-70B"):
        *steps, _ = failed[name]["findings"]
        assert steps and all(re.fullmatch("attention: [^;]*", f["detail"]) for f in steps), text
    step, _ = failed["an eighth of gpt-oss-120b's experts"]["findings"]
    assert re.fullmatch("experts: [^;]*", step["detail"]), text
    assert wrong["the sampler"] == ["sampler: 4 rows of 128256 ids"], text
    for ranks in (2, 3, 8):
        assert "every rank against TP 1" in wrong[f"TP {ranks} on one GPU"], text
    for held in ("slices of", "whole"):
        assert "every rank against TP 1" in wrong[f"{held} experts on one GPU"], text
    assert "without graphs, in chunks, through preemption" in wrong["the main job"], text
    assert "against the CPU" in wrong["the main job"], text
    sound = {"this host", "NCCL's collectives", "experts in graphs"}
    sound |= {"a TP 2 shard of Qwen3-30B-A3B", "a TP 8 shard of Mixtral-8x7B"}
    sound |= set(hybrids.SHARDS)
    sound |= {name_of(form) for form in FORMATS if form.values != "fp4"}
    assert set(cases(report, "passed")) == sound, text
    assert list(cases(report, "cannot run here")) == ["TP across GPUs", "two stages"], text


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_groups_that_are_chained_are_caught(checkout):
    plant(checkout, CHAINED)
    code, text, report = run(checkout, "--rehearse", "--only", "grids")
    [failed] = cases(report, "failed").values()
    wrong = [found["name"] for found in failed["findings"] if not found["passed"]]
    assert (code, wrong) == (1, ["worst cases: matmul", "worst cases: gated matmul"]), text


@pytest.mark.parametrize("script", ["check-gpu", pytest.param("bench-gpu", marks=pytest.mark.slow)])
def test_it_fails_without_a_gpu(checkout, script):
    code, text, report = run(checkout, script=script)
    assert (code, report["verdict"]) == (1, "failed") and "--rehearse" in text, text
    assert list(cases(report, "failed")) == ["this host"] and not cases(report, "passed")
    steps = {case["step"] for case in cases(report, "not run").values()}
    assert ("speed" in steps, "job" in steps) == (script == "bench-gpu", script == "check-gpu")
