"""What a job writes for each row."""

import json
import logging

import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion

from lockstep import LLM, ClusterError, SamplingParams
from lockstep.api.batch import parts
from lockstep.api.cli.main import main
from tests.batch import jobs

MESSAGES = [{"role": "user", "content": "b"}]


def answers(llm, folder, rows, **options):
    jobs.run(llm, jobs.write_rows(folder / "in", rows), folder / "out", overwrite=True, **options)
    return [row["response"]["body"] for row in jobs.results(folder / "out")]


def test_bad_rows_fail_alone_with_their_line_and_cause(llm, tmp_path, out):
    rows, lines = jobs.with_bad_rows(60)
    summary = jobs.run(llm, jobs.write_rows(tmp_path / "in", rows), out)
    results = jobs.results(out)
    assert (summary.rows, summary.failed, len(results)) == (60, len(lines), 60)
    assert len({result["id"] for result in results}) == 60
    for line, (_, code, cause) in zip(lines, jobs.BAD_ROWS, strict=True):
        error = BatchError.model_validate(results[line - 1]["error"])
        assert (error.line, error.code, results[line - 1]["response"]) == (line, code, None)
        assert error.message.startswith(f"line {line}: ") and cause in error.message
    for row, result in zip(rows, results, strict=True):
        if isinstance(row, dict):
            assert result["custom_id"] == row.get("custom_id", row.get("id"))
            assert (result["error"], result["response"]["status_code"]) == (None, 200)
            shape = ChatCompletion if "messages" in row.get("body", row) else Completion
            assert shape.model_validate(result["response"]["body"]).usage.completion_tokens
    assert not llm.llm_engine.has_unfinished_requests()


def test_a_rows_answer_is_the_offline_answer_for_its_seed(llm, tmp_path):
    [body] = answers(llm, tmp_path, [{"prompt": "Once", "logprobs": 0, "ignore_eos": True}])
    [offline] = llm.generate("Once", SamplingParams(seed=body["seed"], ignore_eos=True))[0].outputs
    [choice] = body["choices"]
    assert choice["text"] == offline.text
    assert choice["logprobs"]["token_logprobs"] == offline.token_logprobs


def test_a_seed_follows_from_the_jobs_seed_and_the_id_or_else_the_place(llm, tmp_path):
    a, b, plain = {"id": "a", "prompt": "x"}, {"id": "b", "prompt": "x"}, {"prompt": "x"}
    first = answers(llm, tmp_path, [a, b, plain, plain, plain | {"seed": 9}])
    assert len({body["seed"] for body in first}) == 5 and first[4]["seed"] == 9
    assert answers(llm, tmp_path, [b, a, plain]) == [first[1], first[0], first[2]]
    assert answers(llm, tmp_path, [a], seed=1)[0]["seed"] != first[0]["seed"]


def test_a_row_overrides_the_defaults_unless_its_field_is_null(llm, tmp_path):
    rows = [{"prompt": "x"}, {"prompt": "x", "max_tokens": 5}, {"prompt": "x", "max_tokens": None}]
    bodies = answers(llm, tmp_path, rows, defaults={"max_tokens": 3, "ignore_eos": True})
    assert [body["usage"]["completion_tokens"] for body in bodies] == [3, 5, 3]


def test_a_misspelt_field_is_logged_once_and_as_text(llm, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "lockstep"):
        answers(llm, tmp_path, [{"prompt": "x", "temprature": 0, "\x1b[2J\n": 1}] * 3)
    [misspelt, odd] = caplog.messages
    assert "'temprature' is ignored; did you mean temperature?" in misspelt and odd.isprintable()


def test_a_slow_row_holds_nobody_up(tiny, tmp_path, out, monkeypatch):
    slow = {"prompt": "slow", "max_tokens": 1000, "ignore_eos": True}
    path = jobs.write_rows(tmp_path / "in", [slow] + [{"prompt": "x", "max_tokens": 1}] * 500)
    add, order, queued = parts.Parts.add, [], []

    def watched(self, result):
        order.append(result.row)
        queued.append(llm.llm_engine.get_num_unfinished_requests())
        add(self, result)

    monkeypatch.setattr(parts.Parts, "add", watched)
    with LLM(tiny, device="cpu", cpus_per_rank=1, max_num_seqs=4) as llm:
        jobs.run(llm, path, out)
    assert 1 in order[-8:] and max(queued) <= 16
    lengths = [row["response"]["body"]["usage"]["completion_tokens"] for row in jobs.results(out)]
    assert lengths == [1000] + [1] * 500


def test_a_row_too_large_for_this_cluster_waits_for_a_larger_one(llm, tiny, tmp_path, out):
    rows = [{"prompt": "a"}, {"prompt": "b", "max_tokens": 900}, {"prompt": "c"}]
    path = jobs.write_rows(tmp_path / "in", rows)
    with LLM(tiny, device="cpu", cpus_per_rank=1, kv_cache_memory_bytes=64 << 10) as small:
        with pytest.raises(ClusterError, match=r"could not run 1 of the rows.*line 2.*KV cache"):
            jobs.run(small, path, out)
        assert not out.exists()
        assert jobs.run(small, path, tmp_path / "given-up", fail_unrunnable_rows=True).failed == 1
    assert jobs.results(tmp_path / "given-up")[1]["error"]["code"] == "unrunnable"
    summary = jobs.run(llm, path, out)
    assert (summary.resumed, summary.failed) == (2, 0)


def test_ranks_that_die_under_a_row_make_no_error_row(llm, rows, out, undisturbed, monkeypatch):
    poll = llm.llm_engine.poll

    def blaming(timeout):
        outputs = poll(timeout)
        for output in outputs:
            if output.request_id.startswith("line 7,"):
                output.error, output.error_code = "this request crashed", "crashed_ranks"
        return outputs

    with monkeypatch.context() as patch, pytest.raises(ClusterError, match="line 7: this request"):
        patch.setattr(llm.llm_engine, "poll", blaming)
        jobs.run(llm, rows, out)
    assert jobs.run(llm, rows, out).resumed == 39 and out.read_bytes() == undisturbed


def test_a_table_that_pandas_wrote_gives_the_same_answers(llm, tmp_path):
    clean = [{"id": 7, "prompt": "a", "max_tokens": 3}, {"messages": MESSAGES, "max_tokens": 2}]
    table = [
        {"id": 7.0, "prompt": "a", "messages": None, "max_tokens": 3.0, "url": "a column"},
        {"id": None, "prompt": None, "messages": MESSAGES, "max_tokens": 2.0, "url": None},
    ]
    assert answers(llm, tmp_path, table) == answers(llm, tmp_path, clean)


def test_the_command_takes_a_config_and_exits_by_the_failed_rows(tiny, tmp_path, out, capsys):
    path = jobs.write_rows(tmp_path / "in", [{"prompt": "a"}, b"{oops", {"prompt": "c"}])
    config = tmp_path / "c.yaml"
    config.write_text(f"model: {tiny}\ndevice: cpu\nserved_model_name: [small, other]\nport: 1\n")
    words = ["run-batch", "-i", str(path), "-o", str(out), "--config", str(config), "--n", "2"]
    assert main(words) == 3
    assert "3 rows: 2 answered, 1 failed" in capsys.readouterr().out
    body = jobs.results(out)[0]["response"]["body"]
    assert (body["model"], len(body["choices"])) == ("small", 2)
    assert main(words) == 3
    assert main([*words, "--max-failed-rows", "1"]) == 0
    for wrong in (["--seed", "1"], ["--temperature", "-1"], ["--date", "2026-02-30"]):
        assert main(words + wrong) == 2
    assert json.loads((jobs.state_folder(out) / "job.json").read_text())["basis"]["seed"] == 0
