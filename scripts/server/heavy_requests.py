"""The requests that bystander.py sends. Each is within the limits on its single fields."""

import asyncio
import json
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import aiohttp
import numpy as np

from lockstep import AsyncLLM, SamplingParams
from lockstep.api.config.server_settings import ServerSettings

LIMITS = ServerSettings()
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}
USER = [{"role": "user", "content": "Tell me a story."}]
HOLD_SECONDS = 15


@dataclass
class Outcome:
    note: str
    refused_in: float | None = None  # seconds, if a limit was named
    sound: bool = True  # False if the server failed, or refused what it must serve


@dataclass
class Client:
    session: aiohttp.ClientSession
    port: int
    vocabulary: int
    context: int
    letter: int  # the id of "a"
    begin: Callable[[], None]  # The bystander starts when this is called.

    async def post(self, path: str, body: Any, must_serve: bool = False) -> Outcome:
        data = json.dumps(body, separators=(",", ":")).encode()
        self.begin()
        began, size = time.monotonic(), 0
        async with self.session.post(path, data=_in_pieces(data), headers=JSON) as reply:
            if reply.status != 200:
                message = (await reply.json())["error"]["message"]
                seconds, sound = time.monotonic() - began, reply.status < 500 and not must_serve
                note = f"{reply.status} in {seconds:.2f} s: {message:.120}"
                return Outcome(note, seconds if "max_" in message else None, sound)
            async for piece in reply.content.iter_any():
                size += len(piece)
        return Outcome(f"served {size / 1e6:.1f} MB in {time.monotonic() - began:.0f} s")

    async def half_send(self, sockets: ExitStack, body: bytes, missing: int) -> None:
        """Leaves a connection open and unread, with all but `missing` bytes of a request sent."""
        loop, connection = asyncio.get_running_loop(), sockets.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setblocking(False)
        await loop.sock_connect(connection, ("127.0.0.1", self.port))
        head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        head += f"Content-Length: {len(body) + missing}\r\n\r\n"
        with suppress(ConnectionError):
            await loop.sock_sendall(connection, head.encode())
            await loop.sock_sendall(connection, body)


async def _in_pieces(data: bytes) -> Any:
    for at in range(0, len(data), 1 << 18):
        yield data[at : at + (1 << 18)]


def _near_stops() -> list[str]:
    return [f"{number:a>{LIMITS.max_stop_length}}" for number in range(LIMITS.max_stop_strings)]


def _long_prompt() -> str:
    return "".join(f"word {number % 99991}, " for number in range(700_000))[:7_700_000]


async def regex(client: Client) -> Outcome:
    wanted = {"regex": "xxxxxxxx" + "a?" * 60_000 + "b"}
    return await client.post(TEXT, {"prompt": "a", "max_tokens": 64, "structured_outputs": wanted})


async def odd_biases(llm: AsyncLLM) -> Outcome:
    for name, bias in enumerate([np.float32("-inf"), Decimal("-inf")] * 10):
        params = SamplingParams(logit_bias={5: bias}, max_tokens=32, ignore_eos=True)
        results = [result async for result in llm.generate("a", params, str(name))]
        if results[-1].error:
            return Outcome(results[-1].error, sound=False)
    return Outcome("served")


async def logprobs(client: Client) -> Outcome:
    body = {"messages": USER, "n": 128, "max_tokens": 900, "ignore_eos": True}
    return await client.post(CHAT, body | {"logprobs": True, "top_logprobs": 20}, must_serve=True)


async def stop_ids(client: Client) -> Outcome:
    ids = [number % (client.vocabulary - 1) for number in range(1_000_000)]
    body = {"prompt": "a", "n": 128, "min_tokens": 32, "max_tokens": 32, "stop_token_ids": ids}
    return await client.post(TEXT, body)


async def truncated(client: Client) -> Outcome:
    return await client.post(TEXT, {"prompt": _long_prompt(), "truncate_prompt_tokens": 10})


async def tokenize(client: Client) -> Outcome:
    return await client.post("/tokenize", {"prompt": _long_prompt(), "return_token_strs": True})


async def stop_strings(client: Client) -> Outcome:
    body = {"prompt": "a", "n": 16, "max_tokens": 1500, "allowed_token_ids": [client.letter]}
    return await client.post(TEXT, body | {"stop": _near_stops()})


async def unread(client: Client) -> Outcome:
    """As many as fill the queue. The bystander comes once the first has filled its socket."""
    body = {"prompt": "a", "n": 128, "max_tokens": 900, "ignore_eos": True, "logprobs": 20}
    streams, data = LIMITS.max_queue_length // 128, json.dumps(body | {"stream": True}).encode()
    with ExitStack() as sockets:
        for _ in range(streams):
            await client.half_send(sockets, data, 0)
        await asyncio.sleep(HOLD_SECONDS)
        client.begin()
        await asyncio.sleep(2 * HOLD_SECONDS)
    return Outcome(f"{streams} streams left unread")


async def uploads(client: Client) -> Outcome:
    client.begin()
    with ExitStack() as sockets:
        data = b" " * (LIMITS.max_body_bytes - 1)
        for _ in range(150):
            await client.half_send(sockets, data, 1)
        await asyncio.sleep(HOLD_SECONDS / 3)
    return Outcome("150 uploads left unfinished")


def _everything(client: Client, prompts: int, length: int, ids: int, words: list[str]) -> Any:
    return {
        "prompt": [[3 + number % 7] * length for number in range(prompts)],
        "n": LIMITS.max_n,
        "echo": True,
        "logprobs": 20,
        "return_token_ids": True,
        "ignore_eos": True,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
        "stop": _near_stops(),
        "bad_words": words,
        "logit_bias": dict.fromkeys(map(str, range(ids)), 0.5),
        "allowed_token_ids": list(range(ids)),
        "stop_token_ids": list(range(ids // 2)),
        "structured_outputs": {"regex": "(.|\n)*"},
    }


async def every_field(client: Client) -> Outcome:
    words = [f"{number:b>{LIMITS.max_stop_length}}" for number in range(LIMITS.max_bad_words)]
    body = _everything(client, LIMITS.max_prompts, 1200, client.vocabulary, words)
    return await client.post(TEXT, body | {"max_tokens": client.context, "receipt": True})


async def whole_budget(client: Client) -> Outcome:
    """As many answers, logprobs and list items as one request may have."""
    body = _everything(client, LIMITS.max_queue_length // LIMITS.max_n, 24, 256, ["bb"])
    ids = LIMITS.max_request_list_items // LIMITS.max_queue_length - 700
    body |= {"min_tokens": 24, "max_tokens": 24, "allowed_token_ids": [n % 256 for n in range(ids)]}
    return await client.post(TEXT, body, must_serve=True)


async def many_prompts(client: Client) -> Outcome:
    """Scores prompts that the prefix cache does not have."""
    prompts = [[3 + (number * at) % 97 for at in range(700)] for number in range(256)]
    body = {"prompt": prompts, "echo": True, "logprobs": 20, "max_tokens": 0}
    return await client.post(TEXT, body, must_serve=True)


async def many_messages(client: Client) -> Outcome:
    messages = [{"role": ""}] * (LIMITS.max_body_items // 3 - 10)
    return await client.post(CHAT, {"messages": messages, "truncate_prompt_tokens": 10})


async def many_items(client: Client) -> Outcome:
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    items = [call] * (LIMITS.max_body_items // 9 - 10)
    return await client.post("/v1/responses", {"input": [*USER, *items], "max_output_tokens": 1})


async def many_blocks(client: Client) -> Outcome:
    blocks = [{"type": "text", "text": "a"}] * (LIMITS.max_body_items // 5 - 10)
    body = {"messages": [{"role": "user", "content": blocks}], "max_tokens": 1}
    return await client.post("/v1/messages", body)


async def count_tokens(client: Client) -> Outcome:
    body = {"messages": [{"role": "user", "content": _long_prompt()}]}
    return await client.post("/v1/messages/count_tokens", body)


async def long_schema(client: Client) -> Outcome:
    fields = {f"field {number}": {"enum": [number, "a"]} for number in range(3000)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    text = {"format": {"type": "json_schema", "name": "n", "schema": schema}}
    body = {"input": "a", "text": text, "max_output_tokens": 500, "stream": True}
    return await client.post("/v1/responses", body)


ROWS: dict[str, Callable[[Any], Awaitable[Outcome]]] = {
    row.__name__: row
    for row in (
        *(regex, odd_biases, logprobs, stop_ids, truncated, tokenize, stop_strings, unread),
        *(uploads, every_field, whole_budget, many_prompts, many_messages),
        *(many_items, many_blocks, count_tokens, long_schema),
    )
}
ON_RAY = {"odd_biases", "stop_ids"}
