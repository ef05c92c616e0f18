"""Stopping a job anywhere, and what may and may not happen to its files."""

import datetime
import errno
import itertools
import json
import random
import shutil

import pytest

from lockstep import LLM, ClusterError
from lockstep.api.batch import job, lock, parts, storage
from lockstep.api.batch.parts import Parts, Result
from lockstep.api.batch.state import RefusedError
from lockstep.api.batch.storage import Location, StorageError
from tests import models
from tests.batch import jobs


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_a_disk_that_fills_at_any_write_loses_nothing(
    llm, rows, tmp_path, undisturbed, monkeypatch
):
    monkeypatch.setattr(parts, "_PART_BYTES", len(undisturbed) // 4)
    monkeypatch.setattr(Parts, "save_if_due", lambda self: None)
    write, resumed = storage._write_durably, []
    for room in itertools.count():
        out, left = tmp_path / f"out-{room}", iter(range(room))

        def filling(path, pieces, left=left):
            content = b"".join(pieces)
            if next(left, None) is None:
                write(path, [content[: len(content) // 2]])
                raise OSError(errno.ENOSPC, "No space left on device")
            write(path, [content])

        with monkeypatch.context() as patch:
            patch.setattr(storage, "_write_durably", filling)
            try:
                jobs.run(llm, rows, out)
                break
            except StorageError as error:
                assert "No space left on device" in str(error)
        assert not out.exists() or out.read_bytes() == undisturbed
        resumed.append(jobs.run(llm, rows, out).resumed)
        assert out.read_bytes() == undisturbed
        assert {path.name for path in jobs.state_folder(out).iterdir()} == {"job.json", "lock"}
    # The state, each part, the output, and the state again.
    assert resumed[:2] == [0, 0] and 0 < resumed[2] < resumed[3] < 40 and resumed[-2:] == [40, 40]


def test_a_cluster_fault_stops_the_job_and_fails_no_row(llm, rows, out, undisturbed, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ClusterError):
        poll, steps = llm.llm_engine.poll, itertools.count()

        def failing(timeout):
            if next(steps) == 12:
                raise ClusterError("no replica came back")
            return poll(timeout)

        patch.setattr(llm.llm_engine, "poll", failing)
        jobs.run(llm, rows, out)
    assert 0 < jobs.run(llm, rows, out).resumed < 40
    assert out.read_bytes() == undisturbed


def test_a_damaged_part_is_done_again(llm, rows, out, undisturbed, monkeypatch):
    jobs.interrupt(llm, monkeypatch, rows, out)
    for part in jobs.state_folder(out).glob("part-*"):
        part.write_bytes(part.read_bytes().replace(b"length", b"lenxth"))
    jobs.run(llm, rows, out)
    assert out.read_bytes() == undisturbed


def test_a_job_resumes_from_other_paths(llm, tiny, rows, out, undisturbed, monkeypatch, tmp_path):
    jobs.interrupt(llm, monkeypatch, rows, out)
    there = tmp_path / "there"
    shutil.copytree(jobs.state_folder(out), jobs.state_folder(there / "results"))
    (there / "rows").write_text(rows.read_text().replace("\n", "\r\n"), "utf-16")
    with LLM(shutil.copytree(tiny, there / "model"), device="cpu", max_num_seqs=3) as other:
        assert jobs.run(other, there / "rows", there / "results", model_name=None).resumed
    assert (there / "results").read_bytes() == undisturbed


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seed": 1}, r"--seed \(from 0 to 1\)"),
        ({"date": "2027-01-01"}, "--date"),
        ({"receipts": True}, "--receipts"),
        ({"defaults": {"top_k": 3}}, "the sampling flags"),
        ({"protocol": {"reasoning_parser": "qwen3"}}, "reasoning"),
        ({}, "the input"),
    ],
)
def test_other_options_are_refused_before_the_model_loads(
    llm, rows, out, monkeypatch, options, named
):
    jobs.interrupt(llm, monkeypatch, rows, out)
    if not options:
        rows.write_bytes(rows.read_bytes().replace(b"Row 39", b"Row 93"))
    before = snapshot(out.parent)
    with pytest.raises(RefusedError, match=named):
        jobs.run(None, rows, out, **options)
    assert snapshot(out.parent) == before


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hf_overrides": {"rms_norm_eps": 1e-3}}, "the model's fingerprint"),
        ({"chat_template": "{{ messages }}"}, "the chat template"),
        ({"max_model_len": 512}, "max_model_len"),
        ({"max_logprobs": 1}, "max_logprobs"),
        ({"override_generation_config": {"top_k": 3}}, "the generation config"),
        ({}, "the tokenizer"),
    ],
)
def test_another_engine_is_refused(llm, tiny, rows, out, monkeypatch, tmp_path, settings, named):
    jobs.interrupt(llm, monkeypatch, rows, out)
    if not settings:
        models.write_tokenizer(tmp_path / "tokenizer", add_bos=False)
        settings = {"tokenizer": tmp_path / "tokenizer"}
    before = snapshot(out.parent)
    with (
        LLM(tiny, device="cpu", **settings) as other,
        pytest.raises(RefusedError, match=f"differs from this one in {named}"),
    ):
        jobs.run(other, rows, out)
    assert snapshot(out.parent) == before


def test_the_templates_date_is_the_day_that_the_job_started(tiny, rows, out, monkeypatch):
    class Day(datetime.date):
        today = iter([datetime.date(2031, 5, 6), datetime.date(2031, 5, 7)]).__next__

    monkeypatch.setattr(job, "date", Day)
    template = "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}"
    with LLM(tiny, device="cpu", cpus_per_rank=1, chat_template=template) as llm:
        jobs.interrupt(llm, monkeypatch, rows, out, steps=2, date=None, receipts=True)
        jobs.run(llm, rows, out, date=None, receipts=True)
    choices = [row["response"]["body"]["choices"][0] for row in jobs.results(out)]
    prompts = [choice["receipt"]["prompt_token_ids"] for choice in choices if "message" in choice]
    assert {llm.get_tokenizer().decode(prompt)[:10] for prompt in prompts} == {"2031-05-06"}


def test_a_finished_job_is_left_as_it_is(llm, rows, out):
    jobs.run(llm, rows, out)
    before = snapshot(out.parent)
    summary = jobs.run(llm, rows, out)
    assert (summary.resumed, summary.tokens) == (40, 0) and snapshot(out.parent) == before


def test_nothing_is_overwritten_unless_asked(llm, rows, out, undisturbed, monkeypatch):
    def refused():
        out.write_text("somebody's work")
        with pytest.raises(RefusedError, match="--overwrite"):
            jobs.run(llm, rows, out)
        assert out.read_text() == "somebody's work"

    refused()
    assert not jobs.state_folder(out).exists()
    jobs.interrupt(llm, monkeypatch, rows, out, overwrite=True, seed=1)
    assert not out.exists()
    assert jobs.run(llm, rows, out, overwrite=True).resumed == 0
    assert out.read_bytes() == undisturbed
    refused()  # A finished output that was edited.
    out.unlink()
    jobs.interrupt(llm, monkeypatch, rows, out)
    refused()  # One that appeared while the job was down.


def test_overwrite_keeps_the_old_output_if_the_model_does_not_load(rows, out):
    out.write_text("old")

    def start():
        raise ClusterError("no room")

    with pytest.raises(ClusterError):
        job.run_job(job.Job(input=str(rows), output=str(out), overwrite=True), start)
    assert out.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("in.jsonl", "is the input too"),
        ("link", "is the input too"),
        (".", "must be a file"),
        ("/dev/null", "must be a file"),
        ("out.jsonl.gz", "not compressed"),
        ("ray/runtime_resources/working_dir_files/_ray_pkg_1/out", "Ray job's working directory"),
    ],
)
def test_an_output_that_would_be_lost_or_do_harm_is_refused(rows, tmp_path, name, cause):
    (tmp_path / "link").symlink_to(rows)
    with pytest.raises(RefusedError, match=cause):
        jobs.run(None, rows, tmp_path / name, overwrite=True)


@pytest.mark.parametrize(
    ("content", "cause"), [('{"lockstep_batch": 3}', "has version 3"), ('{"lockst', "is damaged")]
)
def test_a_state_that_cannot_be_read_is_refused(rows, out, content, cause):
    jobs.state_folder(out).mkdir()
    (jobs.state_folder(out) / "job.json").write_text(content)
    with pytest.raises(RefusedError, match=cause):
        jobs.run(None, rows, out)


def test_a_live_jobs_output_is_refused_even_with_overwrite(llm, rows, out):
    jobs.state_folder(out).mkdir()
    with (
        lock.hold(Location.of(jobs.state_folder(out))),
        pytest.raises(lock.BusyError, match=r"a live job \(process \d+ on"),
    ):
        jobs.run(llm, rows, out, overwrite=True)
    assert jobs.run(llm, rows, out).rows == 40


@pytest.mark.parametrize("seed", range(5))
def test_rows_come_out_in_order_however_they_were_saved(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(parts, "_MERGE_BYTES", 100)
    monkeypatch.setattr(parts, "_PART_BYTES", 120)
    chance, lines = random.Random(seed), [json.dumps(row).encode() + b"\n" for row in range(1, 301)]
    finished = sorted(range(300), key=lambda at: at + chance.choice([0, 5, 40, 300]))
    for share in (finished[:200], finished[100:]):  # Two writers did some rows twice.
        saved = Parts(Location.of(tmp_path), "job", 300, lambda: None)
        for at in share:
            saved.add(Result(at + 1, at % 7 == 0, lines[at]))
        saved.save()
    assert (saved.done, saved.failed) == (300, 43)
    assert list(saved.in_order()) == lines
