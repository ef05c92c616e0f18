"""A request is bounded as a whole, and what a client leaves unfinished or unread is given up."""

import json
import random
import shutil
import socket
import ssl
import subprocess
import tracemalloc
from array import array
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import httpx
import pytest

from lockstep.api.config.server_settings import ServerSettings
from lockstep.api.openai import ApiError, Options, prepare_call, response_body
from lockstep.api.server import encoding
from lockstep.api.server.bodies import parse_json
from tests.server.running import KEY, choices, events, eventually, serve

TEXT = "/v1/completions"
UNREAD = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "logprobs": 20, "stream": True}


@pytest.fixture(scope="module")
def tight(agent, tmp_path_factory):
    """Small limits on requests, and short waits for clients."""
    flags = (
        "--max-request-tokens 3000 --max-request-logprobs 5000 --max-request-list-items 1000 "
        "--max-detokenize-tokens 100 --max-queue-length 40 --upload-timeout 2 --send-timeout 1 "
        "--kv-cache-memory-bytes 32M"
    )
    with serve(tmp_path_factory.mktemp("tight"), agent, *flags.split()) as running:
        yield running
    assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def patient(agent, tmp_path_factory):
    """Nothing expires, so only a lack of room ends a client's hold."""
    flags = (
        "--max-queue-length 32 --max-body-bytes 1M --max-upload-bytes 2M --max-unread-bytes 1 "
        "--upload-timeout 9999 --send-timeout 9999 --kv-cache-memory-bytes 32M"
    )
    with serve(tmp_path_factory.mktemp("patient"), agent, *flags.split()) as running:
        yield running
    assert "Traceback" not in running.log


def opened(server, body=None, missing=0, path=TEXT):
    """A connection with little room for a reply, that has sent all but `missing` bytes."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    if body is not None:
        content = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {KEY}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall((head + content[: len(content) - missing]).encode())
    return connection


def rest_of(connection):
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            received += piece
    return received.decode(errors="replace")


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"prompt": ["a" * 999] * 3}, "max_request_tokens"),
        ({"n": 30, "max_tokens": 100, "ignore_eos": True}, "max_request_tokens"),
        ({"n": 30, "max_tokens": 100, "min_tokens": 100, "stream": True}, "max_request_tokens"),
        ({"n": 30, "prompt": "a" * 100, "receipt": True}, "max_request_tokens"),
        ({"n": 30, "prompt": "a" * 100, "echo": True}, "max_request_tokens"),
        ({"cache_salt": "s" * 4097}, "cache_salt has 4097 characters"),
        ({"n": 10, "max_tokens": 24, "min_tokens": 24, "logprobs": 20}, "max_request_logprobs"),
        ({"n": 3, "prompt": "a" * 80, "echo": True, "logprobs": 20}, "max_request_logprobs"),
        ({"n": 4, "logit_bias": dict.fromkeys(range(251), 1)}, "max_request_list_items"),
        ({"n": 8, "prompt": ["a", "b"], "bad_words": ["b" * 32]}, "max_request_list_items"),
        ({"n": 21, "prompt": ["a", "b"]}, "max_queue_length"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_product_past_its_limit_is_refused_before_any_token(tight, fields, limit):
    before = tight.metric("vllm:generation_tokens_total")
    reply = tight.http.post(TEXT, json={"prompt": "a"} | fields)
    assert reply.status_code == 400 and limit in reply.json()["error"]["message"]
    assert tight.metric("vllm:generation_tokens_total") == before


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_generated_counts_to_the_token(tight, stream):
    def post(**fields):
        body = {"prompt": [5] * 10, "n": 10, "allowed_token_ids": [5], "stream": stream}
        reply = tight.http.post(TEXT, json=body | fields)
        return events(reply.iter_lines())[-1] if stream else reply.json()

    assert post(max_tokens=299)["choices"][0]["finish_reason"] == "length"
    assert "max_request_tokens" in post(max_tokens=299, prompt=[5] * 11)["error"]["message"]
    assert "max_request_logprobs" in post(max_tokens=None, logprobs=20)["error"]["message"]
    eventually(lambda: tight.metric("vllm:kv_cache_usage_perc") == 0)
    # What it might have generated is not held against it.
    assert "error" not in post(max_tokens=30_000, logprobs=20, stop_token_ids=[5])


def test_detokenize_has_a_limit(tight):
    replies = [tight.http.post("/detokenize", json={"tokens": [5] * n}) for n in (100, 101)]
    assert [reply.status_code for reply in replies] == [200, 400]


def test_unfinished_uploads_and_unread_responses_expire(tight):
    large = {"prompt": "🙂" * 300_000, "return_token_strs": True}
    with (
        opened(tight) as silent,
        opened(tight, {"prompt": "a"}, missing=1) as unfinished,
        opened(tight, large, path="/tokenize") as unread,
    ):
        assert rest_of(silent) == ""
        assert "408" in (reply := rest_of(unfinished)) and "upload_timeout" in reply
        eventually(lambda: "to keep to send_timeout" in tight.log)
        assert not rest_of(unread).endswith("0\r\n\r\n")


def test_stalled_uploads_make_way(patient):
    body = {"prompt": "a", "user": "u" * 900_000}
    with ExitStack() as stack:
        first, second = (stack.enter_context(opened(patient, body, missing=1)) for _ in range(2))

        def evicted():
            assert patient.http.post(TEXT, json=body).status_code in (200, 429)
            return patient.metric("lockstep:error_responses_total", status="429")

        eventually(evicted)
        assert patient.http.post(TEXT, json=body).status_code == 200
        replies = []
        for connection in (first, second):
            connection.sendall(b"}")
            with connection.makefile("rb") as reply:
                replies.append(reply.readline().split()[1])
    assert sorted(replies) == [b"200", b"429"]


def test_streams_that_nobody_reads_make_way(patient):
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(opened(patient, UNREAD | {"n": 16}))
        eventually(lambda: patient.metric("vllm:num_requests_running") == 32)
        eventually(lambda: "to keep to max_unread_bytes" in patient.log)
        eventually(lambda: patient.metric("vllm:num_requests_running") == 16)
        # A reader that keeps up fills the other half, and the stalled one gives way to a third.
        quiet = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "n": 16}
        stack.enter_context(opened(patient, quiet))
        eventually(lambda: patient.metric("vllm:num_requests_running") == 32)
        assert patient.http.post(TEXT, json={"prompt": "a"}).status_code == 200
        assert "to keep to max_queue_length" in patient.log
    eventually(lambda: patient.metric("vllm:num_requests_running") == 0)


def test_an_unread_stream_gets_no_tokens_while_another_request_runs(patient):
    def generated_beside_100():
        before = patient.metric("vllm:generation_tokens_total")
        body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True}
        assert patient.http.post(TEXT, json=body).status_code == 200
        return patient.metric("vllm:generation_tokens_total") - before - 100

    with opened(patient, UNREAD | {"n": 8}):
        eventually(lambda: patient.metric("vllm:num_requests_running") == 8)
        # It would get 8 tokens in each of the other's steps, and still gets some before and after.
        eventually(lambda: generated_beside_100() < 400)
        assert patient.metric("vllm:num_requests_running") == 8
    eventually(lambda: patient.metric("vllm:num_requests_running") == 0)


def test_the_largest_request_leaves_room_for_another(patient):
    with opened(patient, {"prompt": "a", "n": 32, "max_tokens": 30_000, "ignore_eos": True}):
        eventually(lambda: patient.metric("vllm:num_requests_running") == 32)
        assert patient.http.post(TEXT, json={"prompt": "a"}).status_code == 200
    eventually(lambda: patient.metric("vllm:num_requests_running") == 0)


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl for a certificate")
def test_a_large_response_goes_through_https(agent, tmp_path):
    pem = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 1 -addext"
    command += " subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    body = {"prompt": "a", "n": 8, "max_tokens": 100, "logprobs": 20, "seed": 1}
    options = {"verify": ssl.create_default_context(cafile=pem), "trust_env": False, "timeout": 120}
    with serve(tmp_path, agent, "--ssl-certfile", pem, "--kv-cache-memory-bytes=32M") as server:
        options |= {"base_url": server.url, "headers": server.http.headers}
        with httpx.Client(**options) as client:
            whole = client.post(TEXT, json=body).json()
            chunks = events(client.post(TEXT, json=body | {"stream": True}).iter_lines())
    assert choices(whole) == choices(chunks)
    assert "Traceback" not in server.log


def answered(engine, kind, body, flat):
    call = prepare_call(kind, body, engine, Options())
    call.requests[0].params.flat_logprobs = flat
    engine.add_prepared("one", call.requests[0])
    while not (results := engine.step()):
        pass
    return call, results


@pytest.mark.parametrize(
    ("kind", "path", "fields"),
    [
        ("completion", TEXT, {"prompt": "语" * 30, "echo": True, "logprobs": 20}),
        (
            "chat",
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20},
        ),
    ],
)
def test_a_response_in_pieces_is_the_offline_one(server, reference, kind, path, fields):
    body = fields | {"n": 128, "seed": 1, "max_tokens": 3, "prompt_logprobs": 2, "ignore_eos": True}
    body |= {"allowed_token_ids": list(range(3, 99)), "return_token_ids": True}
    reply = server.http.post(path, json=body)
    assert reply.headers["transfer-encoding"] == "chunked"
    expected = response_body(*answered(reference.llm_engine, kind, body, False), "id", 0)
    assert choices(reply.json()) == choices(expected)


def test_logprobs_are_written_without_ever_being_whole(reference):
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    body |= {"max_tokens": 1500, "ignore_eos": True}
    call, results = answered(reference.llm_engine, "chat", body, flat=True)
    tracemalloc.start()
    written = sum(map(len, encoding.pieces(encoding.parts(response_body(call, results, "id", 0)))))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20 < written


def test_long_texts_are_tokenised(server, reference):
    body = {"prompt": "é word " * 20_000, "return_token_strs": True}
    answer, tokenizer = server.http.post("/tokenize", json=body).json(), reference.get_tokenizer()
    assert answer["tokens"] == tokenizer.encode(body["prompt"])
    assert answer["token_strs"] == tokenizer.convert_ids_to_tokens(answer["tokens"])
    assert answer["count"] == len(answer["tokens"])


def random_json(rng, depth):
    """A value, and how many strings, lists and objects it has."""
    if not depth or rng.random() < 0.3:
        text = "".join(rng.choices('"\\[{a é', k=rng.randrange(6)))
        return rng.choice([(text, 1), (1.5, 0), (None, 0)])
    items = [random_json(rng, depth - 1) for _ in range(rng.randrange(4))]
    count = 1 + sum(count for _, count in items)
    if rng.random() < 0.5:
        return [value for value, _ in items], count
    return {f'{at}"[': value for at, (value, _) in enumerate(items)}, count + len(items)


def test_items_are_counted_exactly_and_parts_add_up():
    rng = random.Random(0)
    for _ in range(500):
        value, count = random_json(rng, 4)
        raw = b"".join(encoding.parts(value))
        assert raw == encoding.encode(value)
        assert parse_json(raw, ServerSettings(max_body_items=count)) == value
        with pytest.raises(ApiError, match="max_body_items"):
            parse_json(raw, ServerSettings(max_body_items=count - 1))
    lazy = {"ids": array("i", range(20_000)), "none": iter(()), "some": map(str, range(3))}
    expected = {"ids": list(range(20_000)), "none": [], "some": ["0", "1", "2"]}
    assert json.loads(b"".join(encoding.parts(lazy))) == expected
