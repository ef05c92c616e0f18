"""Files that version 1 wrote. Every later release must read them, so they are never made again."""

import hashlib
import json
import shutil
import struct
from pathlib import Path

from tests.batch import jobs

V1 = Path(__file__).parent / "samples/v1"


def test_receipts_of_version_1_verify(llm):
    assert [verdict.status for verdict in llm.verify(V1 / "receipts.jsonl")] == ["verified"] * 3


def test_an_unfinished_job_of_version_1_resumes(llm, tmp_path):
    folder = shutil.copytree(V1, tmp_path / "job")
    summary = jobs.run(llm, folder / "rows.jsonl", folder / "out.jsonl", receipts=True, date=None)
    assert (summary.rows, summary.resumed, summary.failed) == (6, 3, 2)
    # If this fails since rows are now written otherwise, ROW_FORMAT must go up.
    assert (folder / "out.jsonl").read_bytes() == (V1 / "finished.jsonl").read_bytes()


def test_a_finished_job_of_version_1_is_known_and_verifies(llm, tmp_path):
    folder = shutil.copytree(V1, tmp_path / "job")
    summary = jobs.run(llm, folder / "rows.jsonl", folder / "finished.jsonl", receipts=True)
    assert (summary.resumed, summary.failed) == (6, 2)
    statuses = sorted(verdict.status for verdict in llm.verify(V1 / "finished.jsonl"))
    assert statuses == ["skipped"] * 2 + ["verified"] * 4


def test_the_hashes_are_as_the_docs_describe_them():
    state = json.loads((V1 / "out.jsonl.lockstep/job.json").read_text())
    rows = enumerate((V1 / "rows.jsonl").read_bytes().splitlines(), 1)
    described = b"".join(b"%d %d %b" % (line, len(text), text) for line, text in rows)
    assert state["basis"]["input"] == hashlib.sha256(described).hexdigest()
    [part] = V1.glob("out.jsonl.lockstep/part-*")
    digest = hashlib.sha256(state["job"].encode() + part.read_bytes()).hexdigest()
    assert part.name.endswith(digest[:32])

    [choice] = jobs.results(V1 / "finished.jsonl")[0]["response"]["body"]["choices"]
    receipt = choice["receipt"]
    bits = [struct.pack("<f", logprob) for logprob in choice["logprobs"]["token_logprobs"]]
    packed = receipt["sampling"]["seed"].to_bytes(8, "little") + b"".join(bits)
    assert receipt["logprob_digest"] == hashlib.sha256(packed).hexdigest()
    assert receipt["logprob_marks"] == bytes(b[0] ^ b[1] ^ b[2] ^ b[3] for b in bits).hex()
