"""A job's input at an http URL, on a web server that has less patience than a long job needs."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import pytest

from lockstep.api.batch.source import Source
from lockstep.api.batch.storage import Location, StorageError
from tests.batch import jobs


@pytest.fixture
def web(rows):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = rows.read_bytes()
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content[:100])
                time.sleep(server.pause)
                self.wfile.write(content[100 : server.end])

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.pause, server.end = 200, 0, None
        server.url = f"http://127.0.0.1:{server.server_port}/rows.jsonl?signature=secret"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_job_needs_nothing_of_the_server_once_it_has_begun(llm, web, out, undisturbed):
    class Starting:
        def __enter__(self):
            web.status = 403  # The signature has expired.
            return llm.llm_engine

        def __exit__(self, *error):
            pass

    job = jobs.Job(input=web.url, output=str(out), date=jobs.DATE, model_name="m")
    jobs.run_job(job, Starting)
    assert out.read_bytes() == undisturbed


def test_a_download_may_outlast_aiohttps_usual_limit(web, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.05))
    web.pause = 0.3
    Location.of(web.url).fs.clear_instance_cache()
    assert Source(Location.of(web.url)).rows == 40


def test_a_download_that_is_cut_off_is_not_taken_for_the_input(web):
    web.end = 500
    with pytest.raises(StorageError, match=r"cannot read http://\S+/rows.jsonl: ") as raised:
        Source(Location.of(web.url))
    assert "secret" not in str(raised.value)
