"""Answers and jobs are taken up in the arithmetic in which they were stored.

samples/v1/cuda is what the first release wrote on its stand-in for a GPU. It is never made again.
"""

import json
import shutil
import weakref
from pathlib import Path

import pytest

from lockstep import LLM, ModelError, SamplingParams
from lockstep.api.batch.records import FileError
from lockstep.api.batch.state import RefusedError
from lockstep.api.cli.main import main
from lockstep.api.verify import verify
from lockstep.workers.worker import Worker
from tests import models
from tests.batch import jobs

V1 = Path(__file__).parent / "samples/v1"
RELEASE = "Lockstep 0.1.0 as released, at commit a51c491, can"


def receipt_from(llm, prompt="Hi"):
    params = SamplingParams(seed=1, max_tokens=4, ignore_eos=True)
    return llm.generate(prompt, params, use_tqdm=False)[0].receipt()


def tampered(receipt):
    first, second, *rest = receipt["token_ids"]
    return receipt | {"token_ids": [first, second ^ 1, *rest]}


@pytest.fixture(scope="module")
def mixed(llm, llm_2):
    """Answers, each with the status that it deserves."""
    one, two = receipt_from(llm), receipt_from(llm_2)
    return [
        ({"error": {"message": "too long"}}, "skipped"),
        (two, "verified"),
        (one, "verified"),
        (jobs.results(V1 / "cuda/finished.jsonl")[0], "not_checkable"),
        (tampered(one), "wrong"),
        (tampered(two), "wrong"),
        (jobs.results(V1 / "receipts.jsonl")[0], "verified"),
        (two, "verified"),
    ]


@pytest.fixture
def loads(monkeypatch):
    """For each model that is loaded: its arithmetic, its device, and how many others are held."""
    seen, held, load = [], weakref.WeakSet(), Worker.__init__

    def watched(self, setup, group, seat):
        seen.append((setup.arithmetic, setup.device, len(held)))
        if setup.device == "cuda":
            raise ModelError("this GPU is made up")
        load(self, setup, group, seat)
        held.add(self.decoder)

    monkeypatch.setattr(Worker, "__init__", watched)
    return seen


@pytest.fixture
def gpu_host(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)


@pytest.fixture
def command(tiny, tmp_path, capsys):
    def run(rows, *flags, model=tiny):
        path = rows if isinstance(rows, Path) else jobs.write_rows(tmp_path / "saved", rows)
        code = main(["verify", str(path), f"--model={model}", "--json", *flags])
        return code, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize("flags", [[], ["--arithmetic=1"]])
def test_a_file_of_both_is_checked_by_one_model_at_a_time(mixed, command, loads, caplog, flags):
    code, verdicts = command([row for row, _ in mixed], "--device=cpu", *flags)
    assert code == 3
    assert [(v["record"], v["status"]) for v in verdicts] == [
        (line, status) for line, (_, status) in enumerate(mixed, 1)
    ]
    assert loads == [(2, "cpu", 0), (1, "cpu", 0)]
    assert ("set to 1, but some answers are in arithmetic 2" in caplog.text) == bool(flags)


@pytest.mark.parametrize("version", [1, 2])
def test_a_running_engine_has_another_check_the_other_version(llm, llm_2, mixed, loads, version):
    running, rows = [llm, llm_2][version - 1], (row for row, _ in mixed)
    own = receipt_from(running)
    assert running.verify(own)[0] and loads == []
    assert [verdict.status for verdict in running.verify(rows)] == [s for _, s in mixed]
    assert loads == [(3 - version, "cpu", 0)]
    assert receipt_from(running) == own


def test_a_second_engine_that_cannot_start_costs_only_its_answers(llm, mixed, monkeypatch):
    monkeypatch.setattr(llm.llm_engine.args, "kv_cache_memory_bytes", 1 << 50)
    two, one = llm.verify([row for row, _ in mixed[1:3]])
    assert one and two.status == "not_checkable"
    assert "arithmetic 2" in two.reason and "does not fit" in two.reason


def test_a_model_that_cannot_be_loaded_is_the_commands_error(mixed, command, tmp_path):
    assert command([mixed[1][0]], model=tmp_path / "nowhere") == (2, [])


def test_a_file_that_is_cut_between_the_versions_does_not_pass(llm, mixed, tmp_path):
    path = jobs.write_rows(tmp_path / "saved", [mixed[2][0], mixed[1][0]])
    verdicts = verify(path, llm.llm_engine.args, llm.llm_engine)
    assert next(verdicts)
    jobs.write_rows(path, [mixed[2][0]])
    with pytest.raises(FileError, match="cut short"):
        next(verdicts)


def test_each_version_loads_the_model_as_its_own_receipts_had_it(tiny, command):
    overrides = {"tie_word_embeddings": True}
    with LLM(tiny, device="cpu", hf_overrides=overrides, arithmetic=2) as untied:
        two = receipt_from(untied)
    rows = [*jobs.results(V1 / "corrected/tied-head/finished.jsonl"), two]
    assert command(rows, "--device=cpu", f"--hf-overrides={json.dumps(overrides)}")[0] == 0


def test_a_gpu_host_checks_version_1_on_its_cpu_unless_told_otherwise(command, gpu_host, loads):
    assert command(V1 / "receipts.jsonl")[0] == 0
    code, verdicts = command(V1 / "receipts.jsonl", "--device=cuda")
    assert (code, len(verdicts), loads) == (4, 3, [(1, "cpu", 0)])
    assert all("arithmetic 1 runs on CPUs only" in verdict["reason"] for verdict in verdicts)


def test_a_receipt_of_a_cuda_class_names_the_release_for_it(llm, llm_2, command, loads):
    code, verdicts = command(V1 / "cuda/finished.jsonl")
    assert (code, [verdict["id"] for verdict in verdicts]) == (4, ["a", "b"])
    reasons = [verdict["reason"] for verdict in verdicts]
    reasons += [v.reason for each in (llm, llm_2) for v in each.verify(V1 / "cuda/finished.jsonl")]
    assert all("'cuda-sm90-t3.7.1-k1'" in r and f"{RELEASE} check it" in r for r in reasons)
    assert loads == []


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_batch(model, rows, output, *flags):
    files = ["-i", str(rows), "-o", str(output), f"--model={model}", "--served-model-name=m"]
    return main(["run-batch", *files, "--receipts", *flags])


@pytest.mark.parametrize(("name", "verb"), [("stopped", "resume"), ("finished", "check")])
def test_a_job_of_a_cuda_class_names_the_release_for_it(tiny, tmp_path, capsys, loads, name, verb):
    folder = shutil.copytree(V1 / "cuda", tmp_path / "job")
    before, words = files_in(folder), (tiny, folder / "rows.jsonl", folder / f"{name}.jsonl")
    assert (run_batch(*words), files_in(folder), loads) == (2, before, [])
    assert f"{RELEASE} {verb} it" in capsys.readouterr().err
    assert run_batch(*words, "--overwrite", "--device=cpu") == 0


def test_a_job_of_version_1_goes_on_in_it_on_a_gpu_host(tiny, tmp_path, capsys, gpu_host, loads):
    folder = shutil.copytree(V1, tmp_path / "job")
    words = tiny, folder / "rows.jsonl", folder / "out.jsonl"
    for flag, cause in [
        ("--arithmetic=2", "began with arithmetic 1, and arithmetic is now 2"),
        ("--device=cuda", "arithmetic 1 runs on CPUs only"),
    ]:
        assert run_batch(*words, flag) == 2
        assert cause in capsys.readouterr().err
    assert (run_batch(*words, "--max-failed-rows=2"), loads) == (0, [(1, "cpu", 0)])
    assert (folder / "out.jsonl").read_bytes() == (V1 / "finished.jsonl").read_bytes()


@pytest.fixture
def stopped_in_2(llm_2, tmp_path, out, monkeypatch):
    rows = jobs.write_rows(tmp_path / "in", [{"prompt": "a", "max_tokens": n} for n in (1, 6)])
    jobs.interrupt(llm_2, monkeypatch, rows, out, 2, receipts=True)
    return rows


def test_a_job_of_version_2_goes_on_in_it_on_a_cpu(tiny, llm, llm_2, stopped_in_2, out, tmp_path):
    rows, whole = stopped_in_2, tmp_path / "whole"
    with pytest.raises(RefusedError, match="began with arithmetic 2, and arithmetic is now 1"):
        jobs.run(llm, rows, out, receipts=True)
    for _ in ("resumed", "finished"):
        assert run_batch(tiny, rows, out, "--device=cpu") == 0
    jobs.run(llm_2, rows, whole, receipts=True)
    assert out.read_bytes() == whole.read_bytes()
    named = {row["response"]["body"]["system_fingerprint"] for row in jobs.results(out)}
    assert named == {llm_2.fingerprint}
    assert run_batch(tiny, rows, out, "--device=cpu", "--overwrite") == 0
    assert llm.fingerprint.encode() in out.read_bytes()


@pytest.mark.parametrize(
    ("fingerprint", "cause"),
    [
        ("ls3-any-" + "0" * 24, "another version of the arithmetic, 3"),
        ("ls1-cuda-sm80-t3.6.0-k1-" + "0" * 24, "up to commit 00388e2, can resume"),
        (None, "in the model's fingerprint"),
    ],
)
def test_a_job_with_another_fingerprint_says_so(llm_2, stopped_in_2, out, fingerprint, cause):
    path = jobs.state_folder(out) / "job.json"
    basis = json.loads(path.read_text())["basis"]
    models.edit_json(path, basis=basis | {"fingerprint": fingerprint})
    with pytest.raises(RefusedError, match=cause):
        jobs.run(llm_2, stopped_in_2, out, receipts=True)
