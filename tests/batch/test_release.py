"""What the first release wrote for requests whose results have since been corrected.

Each folder has a job's input, the finished job and the job stopped after its first row. A row whose
id starts with "same" is one that no correction touches. These files are never made again.
"""

import json
import shutil
from pathlib import Path

import pytest

from lockstep import LLM
from lockstep.api.batch.state import RefusedError
from lockstep.api.cli.main import main
from tests import models
from tests.batch import jobs

SAMPLES = Path(__file__).parent / "samples/v1/corrected"
JOBS = ["plain", "qwen3", "hermes", "deepseek_r1"]


def copy_of(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / name)


def state_of(output):
    return json.loads((jobs.state_folder(output) / "job.json").read_text())


def run(llm, output, **options):
    protocol = state_of(output)["basis"]["protocol"]
    rows = output.with_name("rows.jsonl")
    return jobs.run(llm, rows, output, receipts=True, protocol=protocol, **options)


def lines_by_id(path):
    return {json.loads(line)["custom_id"]: line for line in path.read_text().splitlines()}


def doubtful(verdicts):
    assert any(verdicts)
    return [verdict for verdict in verdicts if verdict.status not in ("verified", "skipped")]


@pytest.mark.parametrize("file", [*(f"{job}/finished.jsonl" for job in JOBS), "content-parts.json"])
def test_its_receipts_verify_under_the_rules_of_their_version(smol, file):
    assert doubtful(smol.verify(SAMPLES / file)) == []


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_it_stopped_goes_on_in_its_own_format(smol, tmp_path, name, caplog):
    output = copy_of(name, tmp_path) / "stopped.jsonl"
    assert run(smol, output).resumed >= 1
    then, now = lines_by_id(SAMPLES / name / "finished.jsonl"), lines_by_id(output)
    assert list(now) == list(then)
    for row, line in now.items():
        if row.startswith("same"):
            assert line == then[row]
        assert "identity" not in (json.loads(line)["response"] or {}).get("body", {})
    assert doubtful(smol.verify(output)) == []
    assert caplog.text.count("may differ") == 1


def test_the_rest_of_its_job_is_tokenised_as_the_file_says(smol, tmp_path, monkeypatch, caplog):
    output = copy_of("plain", tmp_path) / "stopped.jsonl"
    jobs.interrupt(smol, monkeypatch, output.with_name("rows.jsonl"), output, 1, receipts=True)
    state = state_of(output)
    assert (state["lockstep_batch"], state["basis"]["row_format"]) == (2, 1)
    run(smol, output)
    assert caplog.text.count("may differ") == 1

    def prompt_end(path):
        [choice] = json.loads(lines_by_id(path)["numbered list"])["response"]["body"]["choices"]
        return choice["receipt"]["prompt_token_ids"][-2:]

    assert prompt_end(SAMPLES / "plain/finished.jsonl") == [216, 33]
    assert prompt_end(output) == [256, 33]


def test_a_job_that_it_finished_opens_and_is_left_alone(smol, tmp_path):
    output = copy_of("plain", tmp_path) / "finished.jsonl"
    before = output.read_bytes(), state_of(output)
    summary = run(smol, output)
    assert (summary.resumed, summary.failed) == (summary.rows, 2)
    assert (output.read_bytes(), state_of(output)) == before


def test_its_job_is_still_held_to_its_tokenizer_and_template(llm, tmp_path):
    output = shutil.copytree(SAMPLES.parent, tmp_path / "job") / "out.jsonl"
    path, basis = jobs.state_folder(output) / "job.json", state_of(output)["basis"]
    models.edit_json(path, basis=basis | {"chat_template": "0" * 64})
    with pytest.raises(RefusedError, match="in the chat template;"):
        run(llm, output, same_tokenizer=True)
    models.edit_json(path, basis=basis | {"tokenizer": "0" * 64})
    with pytest.raises(RefusedError, match=r"in the tokenizer, .* --same-tokenizer"):
        run(llm, output)
    run(llm, output, same_tokenizer=True)
    assert output.read_bytes() == (SAMPLES.parent / "finished.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("name", "family", "overrides"),
    [
        ("tied-head", "llama", {"tie_word_embeddings": True}),
        ("rope-theta", "llama", {"rope_theta": 5e6}),
        ("rope-parameters", "llama3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    ],
)
def test_a_model_that_it_misread_is_loaded_its_way(
    family_model, tmp_path, caplog, name, family, overrides
):
    caplog.set_level("INFO", "lockstep")  # as `main` does, but put back afterwards
    folder, model = copy_of(name, tmp_path), family_model(family)
    finished, stopped = folder / "finished.jsonl", folder / "stopped.jsonl"
    with LLM(model, device="cpu", hf_overrides=overrides) as corrected:
        verdict = corrected.verify(finished)[0]
    assert verdict.status == "not_checkable" and "set load_as_v1" in verdict.reason

    flags = [f"--model={model}", "--device=cpu", f"--hf-overrides={json.dumps(overrides)}"]
    assert main(["verify", str(finished), *flags]) == 0
    files = ["-i", str(folder / "rows.jsonl"), "-o", str(stopped)]
    assert main(["run-batch", *files, "--receipts", *flags]) == 0
    assert stopped.read_bytes() == finished.read_bytes()
