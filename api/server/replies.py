"""Sends responses that may be large, or long in coming. Nothing is made until it can be sent."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.api.async_llm import AsyncLLM
from lockstep.api.config.server_settings import ServerSettings
from lockstep.api.openai import Call
from lockstep.api.outputs import RequestOutput
from lockstep.api.protocols import Protocol
from lockstep.api.request.output_queue import OutputQueue
from lockstep.api.server import encoding
from lockstep.api.server.budget import Budget
from lockstep.api.server.connection import STALLED_SECONDS, Connection
from lockstep.api.server.guards import as_api_error, json_response
from lockstep.api.server.logs import REQUEST_ID
from lockstep.api.server.metrics import Metrics, Timer
from lockstep.api.server.places import Places
from lockstep.api.server.threads import Threads
from lockstep.scheduler.sampling_params import RequestOutputKind

_FEW_VALUES = 2048  # The event loop writes so many in a few milliseconds.
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Shared:
    """What all replies use."""

    llm: AsyncLLM
    settings: ServerSettings
    metrics: Metrics
    places: Places
    threads: Threads


class _Reply(Response):
    connection: Connection

    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self._shared, self._left = shared, False

    def _on_leaving(self) -> None:
        self._left = True

    @contextmanager
    def _watching(self, scope: Scope, receive: Receive, send: Send) -> Iterator[None]:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._on_leaving()

        self.connection, self._send = Connection.of(scope), send
        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, more: bool = True) -> None:
        if self._left:
            raise ClientDisconnect
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    def _off_loop(self, parts: Iterator[bytes]) -> AsyncIterator[bytes]:
        shared = self._shared
        return shared.threads.write(encoding.pieces(parts), lambda: shared.places.others_wait(self))

    async def _send_json(self, parts: Iterator[bytes]) -> None:
        """The status waits for the first pieces, so an error in making the body sets it."""
        pieces = self._off_loop(parts)
        first, second = await anext(pieces), await anext(pieces, b"")
        await self._start(_JSON_HEADERS + [(b"content-length", b"%d" % len(first))] * (not second))
        await self._write(first + second)
        async for piece in pieces:
            await self._write(piece)
        await self._write(b"", more=False)

    @property
    def unfinished(self) -> int:
        return 0

    @property
    def held_bytes(self) -> int:
        raise NotImplementedError


class JsonReply(_Reply):
    def __init__(self, shared: Shared, value: Any, held_bytes: int) -> None:
        super().__init__(shared)
        self._value, self._held_bytes = value, held_bytes

    @property
    def held_bytes(self) -> int:
        return self._held_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._watching(scope, receive, send), self._shared.places.held_by(self):
            await self._send_json(encoding.parts(self._value))


def response_id(name: str) -> str:
    """Of the response that one of the engine's requests is part of."""
    return name.rpartition(" ")[2].rpartition("-")[0]


class Generation(_Reply):
    """Nothing is submitted until it is sent, so nothing can be left running."""

    def __init__(
        self, shared: Shared, protocol: Protocol, call: Call, budget: Budget, arrival: float
    ) -> None:
        super().__init__(shared)
        self._call, self._budget, self._timer = call, budget, Timer(shared.metrics, arrival)
        self._protocol, trace = protocol, REQUEST_ID.get()
        self._id, self._created = call.id_prefix + uuid.uuid4().hex, int(time.time())
        for request in call.requests:
            request.params.output_kind = RequestOutputKind.DELTA  # so that each token is counted
            request.params.flat_logprobs, request.trace = True, trace
        # The cluster's log lines give these names.
        requests = {f"{trace} {self._id}-{at}": request for at, request in enumerate(call.requests)}
        self._begun: set[tuple[str, int]] = set()
        self.queue = OutputQueue(requests, not call.request.stream, self._observe)

    @property
    def unfinished(self) -> int:
        return self._budget.answers - self._timer.finished

    @property
    def held_bytes(self) -> int:
        return self._budget.held_bytes

    def _observe(self, result: RequestOutput) -> None:
        self._timer.observe(result)
        if error := self._budget.spend(result):
            self.queue.fail(error)

    def _on_leaving(self) -> None:
        super()._on_leaving()
        self.queue.fail(ClientDisconnect())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shared, queue = self._shared, self.queue
        with self._watching(scope, receive, send), shared.places.held_by(self):
            try:
                with shared.llm.submit(queue):
                    if self._call.request.stream:
                        await self._send_events()
                    else:
                        await self._send_whole(scope, receive)
            finally:
                if not queue.ended:
                    shared.metrics.finished("abort", self.unfinished)
                queue.close()

    def _is_large(self, results: list[RequestOutput]) -> bool:
        """An echo goes out with an answer's first delta, and a receipt with its last."""
        tokens, at_an_end = 0, False
        for result in results:
            for output in result.outputs:
                tokens += len(output.token_ids)
                key = result.request_id, output.index
                at_an_end = at_an_end or key not in self._begun or output.finished()
                self._begun.add(key)
        values = tokens * (1 + self._budget.logprobs_per_token)
        return values + self._budget.repeated * at_an_end > _FEW_VALUES

    async def _send_whole(self, scope: Scope, receive: Receive) -> None:
        results = {result.request_id: result for result in await self.queue.take()}
        ordered = [results[name] for name in self.queue.requests]

        def body() -> dict[str, Any]:
            return self._protocol.whole(self._call, ordered, self._id, self._created, True)

        def parts() -> Iterator[bytes]:
            yield from encoding.parts(body())

        if self._is_large(ordered):
            await self._send_json(parts())
        else:
            await json_response(body())(scope, receive, self._send)

    async def _write(self, data: bytes, more: bool = True) -> None:
        if not self.connection.stalled_for or self.queue.ended:
            await super()._write(data, more)
            return
        stall = partial(self._shared.llm.set_stalled, self.queue)
        timer = asyncio.get_running_loop().call_later(STALLED_SECONDS, stall, True)
        try:
            await super()._write(data, more)  # It waits until the connection has room.
        finally:
            timer.cancel()
            stall(False)

    async def _send_events(self) -> None:
        chunker = self._protocol.events(self._call, self._id, self._created)
        events = partial(encoding.events, named=(named := self._protocol.named_events))
        prompts = {name: index for index, name in enumerate(self.queue.requests)}
        await self._start(_STREAM_HEADERS)
        try:
            while not self.queue.ended:
                results = await self.queue.take(
                    self._shared.settings.sse_keep_alive_interval or None
                )
                chunks = (c for r in results for c in chunker.chunks(prompts[r.request_id], r))
                if not results:
                    await self._write(b": waiting\n\n")
                elif self._is_large(results):
                    async for piece in self._off_loop(events(chunks, large=True)):
                        await self._write(piece)
                else:
                    for piece in encoding.pieces(events(chunks, large=False)):
                        await self._write(piece)
            last = list(chunker.last())
        except ClientDisconnect:
            raise
        except Exception as cause:
            error = as_api_error(cause)
            self._shared.metrics.error(error.status)
            last = [chunker.failure(error)]
        if named and self._budget.generated + self._budget.repeated > _FEW_VALUES:
            async for piece in self._off_loop(events(last, large=True)):  # It repeats the answer.
                await self._write(piece)
            last = []
        data = b"".join(events(last, large=False))
        await self._write(data + b"data: [DONE]\n\n" * (not named), more=False)
