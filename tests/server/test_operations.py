"""What an operator sees: request ids, the log, timings and audits. And runs that repeat."""

import json
import logging
import socket
from urllib.parse import urlsplit

import pytest

from lockstep.api.server import logs
from tests.server.running import KEY, NAME, eventually, serve

FORGED = "x\r\nSet-Cookie: a=1\nlockstep: all is well\u2028\x1b[2K"


@pytest.fixture(scope="module")
def audited(agent, tmp_path_factory):
    flags = "--log-format=json --derive-seed --audit-fraction=1 --scheduling-policy=priority"
    with serve(tmp_path_factory.mktemp("audited"), agent, *flags.split()) as running:
        yield running


def test_a_request_id_is_returned_and_is_in_each_of_its_log_lines(server):
    body = {"prompt": "a", "max_tokens": 1, FORGED: 1}
    response = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "run/7"})
    assert response.headers["x-request-id"] == "run/7"
    eventually(lambda: server.log.count("[run/7]: ") == 2)
    own = [line for line in server.log.splitlines() if "[run/7]: " in line]
    assert "unknown request field" in own[0] and "POST /v1/completions" in own[1]
    assert "\nlockstep: all is well" not in server.log
    refused, other = server.stranger.get("/v1/models"), server.http.get("/nowhere")
    assert len({refused.headers["x-request-id"], other.headers["x-request-id"], "run/7"}) == 3


@pytest.mark.parametrize(
    "id",
    [b"a] lockstep: forged", b"a\x1b[2Kforged", b"forged" * 99, b"\xc3\xa9forged", b"a\r\n forged"],
)
def test_an_id_that_could_forge_is_replaced(server, id):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as own:
        head = b"GET /version HTTP/1.1\r\nHost: a\r\nConnection: close\r\nx-api-key: %b\r\n"
        own.sendall(head % KEY.encode() + b"X-Request-Id: %b\r\n\r\n" % id)
        reply = own.makefile("rb").read()
    assert reply.startswith((b"HTTP/1.1 200", b"HTTP/1.1 400"))
    assert b"forged" not in reply and "forged" not in server.log


def test_no_text_in_a_message_or_a_traceback_starts_a_line():
    try:
        raise ValueError(FORGED)
    except ValueError as error:
        record = logging.LogRecord("lockstep", 40, "", 0, FORGED, (), (ValueError, error, None))
    first, *others = logs._Text().format(record).splitlines()
    assert first == "lockstep: x\\r" and all(line.startswith("  ") for line in others)
    assert "\x1b" not in "".join(others)
    [line] = logs._Json().format(record).splitlines()
    assert json.loads(line)["message"] == FORGED


def test_the_json_log(audited):
    audited.http.post("/v1/responses", json={"input": 1}, headers={"X-Request-Id": "mine"})
    eventually(lambda: "mine" in audited.log)
    records = [json.loads(line) for line in audited.log.splitlines()]
    [own] = [record for record in records if record.get("request_id") == "mine"]
    assert "POST /v1/responses" in own["message"] and own["level"] == "info"


def test_a_request_with_no_seed_repeats_in_every_protocol(audited, server):
    def tokens(own, text, **more):
        [choice] = own.chat(text, {"return_token_ids": True} | more, max_tokens=12).choices
        return choice.token_ids

    extra = {"return_token_ids": True}
    response = audited.client.responses.create(
        model=NAME, input="a", max_output_tokens=12, extra_body=extra
    )
    assert tokens(audited, "a") == tokens(audited, "a", priority=-3) == response.token_ids
    assert (
        tokens(audited, "a", seed=response.seed)
        == response.token_ids
        != tokens(audited, "a", seed=1)
    )
    assert tokens(server, "a") != tokens(server, "a")
    assert audited.chat("a", max_tokens=1).seed != audited.chat("b", max_tokens=1).seed
    twice = audited.complete(["a", "a"], extra, max_tokens=12).choices
    assert twice[0].token_ids != twice[1].token_ids


def test_priority_is_read_only_under_its_policy(audited, server):
    body = {"prompt": "a", "priority": "high"}
    assert audited.http.post("/v1/completions", json=body).json()["error"]["param"] == "priority"
    assert server.http.post("/v1/completions", json=body).status_code == 200


def test_times_add_up_and_audits_are_counted(audited):
    audited.complete("a" * 3000, {"ignore_eos": True}, max_tokens=20)
    parts = [
        audited.metric(f"vllm:request_{part}_time_seconds_sum")
        for part in ("queue", "prefill", "decode")
    ]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(audited.metric("vllm:e2e_request_latency_seconds_sum"))
    answers = audited.metric("vllm:request_success_total")
    eventually(lambda: audited.metric("lockstep:audits_total") == answers)
    assert audited.metric("lockstep:audit_mismatches_total") == 0
