"""`lockstep check` and `lockstep bench serve`, against us and against servers that drift."""

import json
import math
import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lockstep.api.cli.main import main
from tests.server.running import KEY


@contextmanager
def fake(answer):
    """`answer(body, crowded, repeated)` gives tokens with logprobs, or the status of an error."""
    seen = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            raw = self.rfile.read(int(self.headers["Content-Length"]))
            body = json.loads(raw)
            seen.update([raw] + ["crowd"] * ("seed" not in body))
            time.sleep(0.02)
            status, reply = answer(body, seen["crowd"] > 0, seen[raw] > 1), {}
            if not isinstance(status, int):
                entries = [{"token": token, "logprob": logprob} for token, logprob in status]
                choice = {"message": {"content": "".join(token for token, _ in status)}}
                choice["logprobs"] = {"content": entries} if body.get("logprobs") else None
                status, reply = 200, {"choices": [choice]}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # The crowd hangs up at the end.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def check(url, *flags):
    return main(["check", "--base-url", url, "--probes=4", "--concurrency=3", *flags])


def changes(capsys):
    phases = json.loads(capsys.readouterr().out)["phases"]
    return [(p["answers"], p["texts_changed"], p["logprobs_changed"]) for p in phases]


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_it_finds_no_drift_in_us(server, capsys, route):
    assert check(server.url, "--api-key", KEY, "--route", route) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [["repeated", "4", "0", "0"], ["under", "load", "8", "0", "0"]]


def test_it_finds_a_token_that_changes_under_load(capsys):
    with fake(lambda _, crowded, __: [("a", -1), ("b", -2), ("cd"[crowded], -3)]) as url:
        assert check(url, "--model=m") == 1
    output = capsys.readouterr().out
    assert "under load: a text first differs at token 2 of probe 0: 'c' became 'd'" in output
    assert "repeated:" not in output


def test_it_finds_the_last_bit_of_a_logprob_that_changes_on_a_repeat(capsys):
    with fake(lambda _, __, repeated: [("a", math.nextafter(-1, 0) if repeated else -1.0)]) as url:
        assert check(url, "--model=m", "--json") == 1
    assert changes(capsys) == [(4, 0, 4), (8, 0, 8)]


def test_it_compares_texts_where_logprobs_are_refused(capsys):
    with fake(lambda body, crowded, _: 400 if "logprobs" in body else [("ab"[crowded], 0)]) as url:
        assert check(url, "--model=m", "--json") == 1
    assert changes(capsys) == [(4, 0, 0), (8, 8, 0)]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda *_: [], "every answer is empty"),
        (lambda *_: 200, "is not a completion"),
        (lambda _, crowded, __: 500 if crowded else [("a", 0)], "answered 500"),
    ],
)
def test_a_server_that_cannot_be_checked_is_not_passed(capsys, answer, words):
    with fake(answer) as url:
        assert check(url, "--model=m") == 2
    assert words in capsys.readouterr().err


def test_a_server_that_is_not_there_or_wants_a_key(server, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert check(f"http://127.0.0.1:{closed.getsockname()[1]}") == 2
    assert "did not answer" in capsys.readouterr().err
    assert check(server.url, "--api-key=wrong") == 2
    assert "answered 401" in capsys.readouterr().err


def test_bench_serve_counts_what_the_server_counts(server, capsys):
    before = server.metric("vllm:generation_tokens_total")
    flags = ["--num-prompts=6", "--input-len=20", "--output-len=10", "--request-rate=100", "--json"]
    assert main(["bench", "serve", "--base-url", server.url, "--api-key", KEY, *flags]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["completed"], figures["failed"]) == (6, 0)
    assert round(figures["generated_tokens_per_second"] * figures["seconds"]) == 60
    assert server.metric("vllm:generation_tokens_total") - before == 60 + 4  # with the warm-up
    first, whole = (figures["milliseconds"][name] for name in ("first_token", "whole_request"))
    assert 0 < first["p50"] <= first["p99"] <= whole["p99"]
