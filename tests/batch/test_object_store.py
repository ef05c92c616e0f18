"""Jobs on an S3-compatible server on loopback."""

import gzip
import logging
import os
import signal
import time

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from lockstep.api.batch import lock
from lockstep.api.batch.storage import Location, StorageError
from tests.batch import jobs
from tests.batch.test_processes import start_and_signal


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        files = fsspec.filesystem("s3", use_listings_cache=False)
        files.mkdir("bucket")
        yield files
    server.stop()


@pytest.fixture(autouse=True)
def _short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)


def test_a_killed_job_resumes_despite_its_lease(s3, llm, tiny, tmp_path, out):
    path = jobs.write_rows(tmp_path / "in", jobs.good_rows(300, longest=100))
    jobs.run(llm, path, out)
    s3.pipe_file("bucket/in.jsonl.gz", gzip.compress(path.read_bytes()))
    input, output = "s3://bucket/in.jsonl.gz", "s3://bucket/jobs/out.jsonl"
    words = ["run-batch", "-i", input, "-o", output, "--model", str(tiny), "--device", "cpu"]
    words += ["--date", jobs.DATE, "--served-model-name", "m"]
    code = start_and_signal(words, lambda: len(s3.glob(f"{output}.lockstep/part-*")), 0.1)
    assert code == -signal.SIGKILL and s3.exists(f"{output}.lockstep/lease")

    assert 0 < jobs.run(llm, input, output).resumed < 300
    assert s3.cat_file(output) == out.read_bytes()
    assert s3.find("bucket/jobs") == [output[5:], f"{output[5:]}.lockstep/job.json"]
    assert jobs.run(llm, input, output).resumed == 300


def test_a_live_lease_is_refused(s3, llm, rows, monkeypatch):
    with lock.hold(Location.of("s3://bucket/held.lockstep")) as check:
        monkeypatch.setattr(lock, "LEASE_SECONDS", 10.0)
        with pytest.raises(lock.BusyError, match=f"process {os.getpid()}"):
            jobs.run(llm, rows, "s3://bucket/held")
        check()


def test_a_job_that_was_taken_for_dead_stops_and_leaves_the_new_lease(s3):
    with lock.hold(Location.of("s3://bucket/taken")) as check, pytest.raises(lock.BusyError):
        for _ in range(300):
            s3.pipe_file("bucket/taken/lease", b"another's")
            time.sleep(0.1)
            check()
    assert s3.cat_file("bucket/taken/lease") == b"another's"


def test_a_mistyped_bucket_is_an_error_and_is_not_created(s3, rows):
    with pytest.raises(StorageError, match=r"cannot write s3://buckte/.*does not exist"):
        jobs.run(None, rows, "s3://buckte/out")
    assert not s3.exists("buckte")


def test_a_file_system_with_folders_works_too(llm, rows, undisturbed, monkeypatch):
    jobs.interrupt(llm, monkeypatch, rows, "memory://jobs/out")
    assert jobs.run(llm, f"file://{rows}", "memory://jobs/out").resumed
    assert fsspec.filesystem("memory").cat_file("jobs/out") == undisturbed


def test_an_unusable_url_is_named_without_its_secrets():
    with pytest.raises(ValueError, match="cannot use nothing://host/out") as caught:
        Location.of("nothing://user:secret@host/out?signature=secret")
    assert "secret" not in str(caught.value)
