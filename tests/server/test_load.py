"""Many clients, slow ones, and ones that leave."""

import asyncio
import json
import socket
from urllib.parse import urlsplit

import openai
import pytest

from lockstep import SamplingParams
from lockstep.api.async_llm import AsyncLLM
from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.request.output_queue import OutputQueue
from lockstep.scheduler.sampling_params import RequestOutputKind
from tests.bits import bits
from tests.server.running import KEY, NAME, choices, events, eventually, offline, served

LONG = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}


def test_256_streams_at_once_each_get_the_offline_answer(server, reference):
    prompts = [f"prompt {number}" for number in range(256)]
    fields = {"max_tokens": 24, "logprobs": 0, "seed": 4}

    async def all_at_once():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            options = fields | {"stream": True, "extra_body": {"return_token_ids": True}}
            opening = [client.completions.create(model=NAME, prompt=p, **options) for p in prompts]
            return [[chunk async for chunk in stream] for stream in await asyncio.gather(*opening)]

    answers = [served(*choices(chunks)) for chunks in asyncio.run(all_at_once())]
    results = reference.generate(prompts, SamplingParams(**fields), use_tqdm=False)
    assert answers == [offline(result.outputs[0]) for result in results]


def posted(server, body):
    """A connection that has sent a request, and has little room for the reply."""
    connection, content = socket.socket(), json.dumps(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    connection.sendall(
        f"POST /v1/completions HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n\r\n{content}".encode()
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_request_and_frees_its_blocks(server, stream):
    before = server.metric("vllm:generation_tokens_total")
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with posted(server, LONG | {"stream": stream, "n": 2}):
        eventually(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    eventually(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 2
    assert server.metric("vllm:generation_tokens_total") - before < LONG["max_tokens"]


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(server):
    body = LONG | {
        "max_tokens": 250,
        "n": 16,
        "logprobs": 20,
        "seed": 1,
    }  # past any socket's buffer
    finished = server.metric("vllm:request_success_total")
    with posted(server, body | {"stream": True}) as stalled:
        eventually(lambda: server.metric("vllm:request_success_total") == finished + 16)
        whole = server.http.post("/v1/completions", json=body).json()
        with stalled.makefile("rb") as reply:
            chunks = events(reply.read().decode().split("\n"))
    assert choices(chunks) == choices(whole)


@pytest.fixture(scope="module")
def engine(agent):
    llm = AsyncLLM(EngineArgs(agent, device="cpu", cpus_per_rank=1, kv_cache_memory_bytes=32 << 20))
    yield llm
    llm.shutdown()


def test_an_abandoned_request_runs_at_most_two_more_steps(engine):
    request = engine.engine.prepare("a", SamplingParams(max_tokens=30_000, ignore_eos=True))
    steps = []

    async def leave():
        with engine.submit(OutputQueue({"left": request}, observe=steps.append)) as stream:
            await stream.take()
        return len(steps)

    when_it_left = asyncio.run(leave())
    eventually(lambda: engine.status().replicas[0].kv_usage == 0)
    assert 0 < when_it_left <= len(steps) <= when_it_left + 2


def test_unread_deltas_are_joined_to_the_whole_answer(engine, reference):
    fields = {"n": 3, "seed": 1, "max_tokens": 60, "logprobs": 1, "prompt_logprobs": 1, "stop": "7"}
    params = SamplingParams(**fields, output_kind=RequestOutputKind.DELTA)

    async def wait_for_all():
        stream = OutputQueue({"whole": engine.engine.prepare("abc", params)}, whole=True)
        with engine.submit(stream):
            return await stream.take()

    [joined] = asyncio.run(wait_for_all())
    assert bits(joined) == bits(*reference.generate("abc", params, use_tqdm=False))
