"""Real jobs, killed with SIGKILL."""

import os
import random
import signal
import subprocess
import time

import pytest

from tests.batch import jobs

pytestmark = pytest.mark.slow


def start_and_signal(words, parts_saved, delay, number=signal.SIGKILL, **options):
    """Signals a job some time after it has saved a new part. Returns its exit code."""
    before = parts_saved()
    # Two requests at a time, so that it has far to go.
    with subprocess.Popen([*jobs.LOCKSTEP, *words, "--max-num-seqs", "2"], **options) as process:
        try:
            while parts_saved() <= before and process.poll() is None:
                time.sleep(0.02)
            time.sleep(delay)
            process.send_signal(number)
            return process.wait()
        finally:
            process.kill()


def test_killed_three_times_and_resumed_at_each_size(llm, tiny, tmp_path, out):
    rows, bad = jobs.with_bad_rows(300, longest=100)
    path = jobs.write_rows(tmp_path / "in", rows)
    jobs.run(llm, path, tmp_path / "undisturbed", receipts=True)

    model = ["--model", str(tiny), "--device", "cpu", "--cpus-per-rank", "1"]
    words = ["run-batch", "-i", str(path), "-o", str(out), *model, "--receipts"]
    words += ["--date", jobs.DATE, "--served-model-name", "m"]
    chance = random.Random(8)
    for ranks in (1, 1, 2):
        code = start_and_signal(
            [*words, "-tp", str(ranks)],
            lambda: len(list(jobs.state_folder(out).glob("part-*"))),
            chance.uniform(0.05, 0.3),
        )
        assert code == -signal.SIGKILL and not out.exists()
    last = subprocess.run([*jobs.LOCKSTEP, *words, "-tp", "3"], capture_output=True, text=True)
    assert last.returncode == 3, last.stderr
    assert 100 < int(last.stdout.partition("This run did ")[2].split()[0]) < 300
    assert out.read_bytes() == (tmp_path / "undisturbed").read_bytes()

    # Most of these receipts were made at TP 3, in one batch.
    checked = subprocess.run(
        [*jobs.LOCKSTEP, "verify", "-", "--quiet", *model],
        input=out.read_text(),
        capture_output=True,
        text=True,
        env=os.environ | {"LOCKSTEP_ISA": "portable"},
    )
    bodies = [row["response"]["body"] for row in jobs.results(out) if row["response"]]
    answers = sum(len(body["choices"]) for body in bodies)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert checked.stdout.splitlines()[-1] == (
        f"{answers} verified, 0 wrong, 0 not checkable here, {len(bad)} error rows skipped"
    )
