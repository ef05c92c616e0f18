"""Bad requests are refused by name, and cost nobody else anything."""

import json
import math
from contextlib import ExitStack

import openai
import pytest

from lockstep.api.cli.main import main
from tests.server.running import events, eventually

JSON = {"Content-Type": "application/json"}
USER = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"required": 1}}}
ROUTES = {
    "text": ("/v1/completions", {"prompt": "hi"}),
    "chat": ("/v1/chat/completions", {"messages": USER}),
    "ids": ("/detokenize", {}),
}


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("text", {"prompt": None}, "prompt"),
        ("text", {"prompt": []}, "prompt"),
        ("text", {"prompt": [[1], [1, "a"]]}, "prompt[1][1]"),
        ("text", {"prompt": [272]}, "prompt"),
        ("text", {"prompt": [-1]}, "prompt"),
        ("text", {"prompt": ["fine", "a" * 32768]}, "prompt"),
        ("text", {"prompt": ["a"] * 9}, "prompt"),
        ("text", {"prompt": "\ud800"}, "prompt"),
        ("text", {"stop": ["\ud800"]}, "stop"),
        ("text", {"stop": ["a"] * 65}, "stop"),
        ("text", {"stop": "a" * 1025}, "stop"),
        ("text", {"bad_words": ["a"] * 1025}, "bad_words"),
        ("text", {"temperature": math.nan}, "temperature"),
        ("text", {"temperature": "warm"}, "temperature"),
        ("text", {"top_p": 0}, "top_p"),
        ("text", {"n": 129}, "n"),
        ("text", {"n": 128, "prompt": ["a"] * 3}, "n"),
        ("text", {"n": 2, "temperature": 0}, "n"),
        ("text", {"max_tokens": 0}, "max_tokens"),
        ("text", {"seed": 2**64}, "seed"),
        ("text", {"logprobs": 21}, "logprobs"),
        ("text", {"logit_bias": {"272": 1}}, "logit_bias"),
        ("text", {"logit_bias": {"1": "x"}}, "logit_bias.1"),
        ("text", {"stop_token_ids": [272]}, "stop_token_ids"),
        ("text", {"suffix": "end"}, "suffix"),
        ("text", {"best_of": 2}, "best_of"),
        ("text", {"use_beam_search": True}, "use_beam_search"),
        ("text", {"metadata": nested(64)}, "metadata"),
        ("text", {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ("text", {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": [{"content": "hi"}]}, "messages[0].role"),
        (
            "chat",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ("chat", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("chat", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ("chat", {"max_completion_tokens": -1}, "max_completion_tokens"),
        ("chat", {"top_logprobs": 2}, "top_logprobs"),
        ("chat", {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("chat", {"response_format": {"type": "json_schema"}}, "response_format"),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
        ),
        ("chat", {"tool_choice": "required"}, "tool_choice"),
        ("chat", {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ("chat", {"tools": [TOOL], "tool_choice": "required"}, "tools"),
        ("ids", {"tokens": [2**70]}, "tokens"),
    ],
)
def test_a_bad_field_is_named(server, route, fields, param):
    path, body = ROUTES[route]
    reply = server.http.post(path, content=json.dumps(body | fields), headers=JSON)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param), error
    assert error["type"] == "invalid_request_error"
    assert 0 < len(error["message"]) < 500


@pytest.mark.parametrize(
    ("content", "headers", "status", "words"),
    [
        (b"{", JSON, 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', JSON, 400, "not valid JSON"),
        (b"[]", JSON, 400, "must be a JSON object"),
        (b"[" * 100_000, JSON, 400, "nested more than 64"),
        (b" " * (2**20 + 1), JSON, 413, "max_body_bytes"),
        ([b" " * 2**19] * 3, JSON, 413, "max_body_bytes"),
        (b'{"prompt": "a"}', {"Content-Type": "text/plain"}, 415, "Content-Type"),
        (b'{"prompt": "a", "model": "other"}', JSON, 404, "only tiny"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused(server, content, headers, status, words):
    reply = server.http.post("/v1/completions", content=content, headers=headers)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


def test_a_request_with_every_token_masked_fails_streamed_or_not(server):
    masked = {"allowed_token_ids": [2], "min_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="no token can follow"):
        server.complete("a", masked)
    with pytest.raises(openai.APIError, match="no token can follow"):
        list(server.complete("a", masked, stream=True))


def test_the_key_covers_every_route_but_two(server):
    routes = server.http.get("/openapi.json").json()["paths"]
    routes |= {"/openapi.json": ["get"], "/nowhere": ["get"]}
    for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": b"Bearer \xff"}):
        statuses = {
            path: server.stranger.request(method, path, headers=headers).status_code
            for path, methods in routes.items()
            for method in methods
        }
        assert statuses == dict.fromkeys(routes, 401) | {"/live": 200, "/health": 200}
    assert server.http.get("/nowhere").json()["error"]["message"].startswith("Not Found")
    assert server.url.startswith("http://127.0.0.1:")


def test_only_the_allowed_origin_may_call_from_a_page(server):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return server.stranger.options("/v1/completions", headers=headers).status_code

    assert (preflight("http://localhost:3000"), preflight("http://localhost:4000")) == (200, 400)


def test_an_unknown_field_is_logged_once_as_text_and_prompts_never(server):
    for _ in range(2):
        server.complete("a private matter", {"odd\nfield": "a private matter", "user": "u"})
    with pytest.raises(openai.BadRequestError):
        server.complete("a private matter", top_p=2)
    assert server.log.count("unknown request field") == server.log.count("'odd\\nfield'") == 1
    assert "private" not in server.log


def test_a_full_queue_refuses_and_then_recovers(server):
    endless = {"prompt": ["a", "b"], "n": 75, "max_tokens": 30_000, "ignore_eos": True}
    with ExitStack() as streams:
        for _ in range(2):
            assert streams.enter_context(server.stream(**endless)).status_code == 200
        with pytest.raises(openai.RateLimitError, match="max_queue_length is 300") as refusal:
            server.complete("a")
        assert refusal.value.response.headers["Retry-After"] == "1"
        assert server.http.get("/health").status_code == 200
        eventually(lambda: server.metric("vllm:num_requests_waiting") >= 300 - 256)
    eventually(lambda: server.metric("vllm:num_requests_running") == 0)
    with server.stream(**endless | {"max_tokens": 1}) as reply:
        assert len(events(reply.iter_lines())) == 150


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key", ""], "the API key is empty"),
        (["--enable-auto-tool-choice"], "needs tool_call_parser"),
        (["--ssl-certfile", "missing.pem"], "ssl_certfile"),
        (["--lora-modules", "a=b"], "does not support lora_modules"),
        (["--port", "TAKEN"], "cannot listen on 127.0.0.1"),
    ],
)
def test_a_bad_setting_is_refused_before_the_model_is_sought(server, capsys, flags, words):
    flags = [flag.replace("TAKEN", server.url.rpartition(":")[2]) for flag in flags]
    assert main(["serve", "/no/such/model", *flags]) == 2
    assert words in capsys.readouterr().err


def test_the_routes_for_trainers_are_off(server):
    for route in ("/update_weights", "/pause", "/sleep", "/reset_prefix_cache"):
        assert server.http.post(route).status_code == 404
