"""Takes a request from its bytes to its answer."""

import asyncio
import dataclasses
import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.api.async_llm import AsyncLLM
from lockstep.api.engine import LLMEngine
from lockstep.api.openai import ApiError, Call, Chunker, Kind, Options, prepare_call, response_body
from lockstep.api.outputs import RequestOutput
from lockstep.api.server.guards import as_api_error, json_response, read_body
from lockstep.api.server.metrics import Metrics, Timer
from lockstep.api.server.settings import RequestSettings, ServerSettings, as_list
from lockstep.api.streams import Stream
from lockstep.scheduler.sampling_params import RequestOutputKind

logger = logging.getLogger("lockstep")

_T = TypeVar("_T")
_LARGE_BODY = 32 << 10
_GRAMMAR = re.compile(rb'"(json_schema|structured_outputs|guided_|tool_choice"\s*:\s*(\{|"req))')
_REMEMBERED_FIELDS = 256
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _events(chunks: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


class Service:
    """Only the event loop uses it."""

    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm, self.settings = llm, settings
        names = as_list(settings.served_model_name) or [llm.model_config.model]
        shared = {f.name: getattr(settings, f.name) for f in dataclasses.fields(RequestSettings)}
        self.options = Options(model_names=names, **shared)
        self.metrics = Metrics(names[0], llm.status)
        # Long prompts and grammars have threads of their own, so others never queue behind them.
        self._quick = ThreadPoolExecutor(2, "lockstep-quick")
        self._slow = ThreadPoolExecutor(4, "lockstep-slow")
        self._queued = 0
        self._streams: set[Stream] = set()
        self._unknown_fields: set[str] = set()

    def interrupt(self) -> None:
        """End every request now, with an error."""
        for stream in self._streams:
            stream.fail(ApiError("the server is shutting down", status=503, code="shutdown"))

    def close(self) -> None:
        for threads in (self._quick, self._slow):
            threads.shutdown(wait=False, cancel_futures=True)

    def _check_room(self, answers: int) -> None:
        most = self.settings.max_queue_length
        if answers > most:
            raise ApiError(f"this asks for {answers} answers, and max_queue_length is {most}", "n")
        if self._queued + answers > most:
            message = f"{self._queued} answers are under way, and max_queue_length is {most}"
            raise ApiError(f"{message}; try again later", status=429, code="queue_full")

    @contextmanager
    def _places(self, answers: int) -> Iterator[None]:
        self._check_room(answers)
        self._queued += answers
        try:
            yield
        finally:
            self._queued -= answers

    async def _off_loop(self, work: Callable[[], _T], slow: bool) -> _T:
        threads = self._slow if slow else self._quick
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def read(self, request: Request, use: Callable[[Any, LLMEngine, Options], _T]) -> _T:
        """What `use` makes of the body, on another thread."""
        self._check_room(1)
        raw = await read_body(request, self.settings.max_body_bytes)

        def work() -> _T:
            try:
                body = json.loads(raw)
            except RecursionError:
                most = self.settings.max_nesting
                raise ApiError(f"the body is nested more than {most} levels deep") from None
            except ValueError as error:
                raise ApiError(f"the body is not valid JSON: {error!s:.200}") from None
            return use(body, self.llm.engine, self.options)

        with self._places(1):
            slow = len(raw) > _LARGE_BODY or _GRAMMAR.search(raw) is not None
            return await self._off_loop(work, slow)

    async def generate(self, kind: Kind, request: Request) -> Response:
        arrival = time.monotonic()
        call = await self.read(request, lambda *rest: prepare_call(kind, *rest))
        for name in (name[:60] for name in call.request.unknown_fields()):
            if name not in self._unknown_fields and len(self._unknown_fields) < _REMEMBERED_FIELDS:
                self._unknown_fields.add(name)
                logger.warning("ignoring the unknown request field %a", name)
        return _Answering(self, call, arrival)

    async def answer(self, call: Call, arrival: float, receive: Receive, send: Send) -> None:
        id, timer = call.id_prefix + uuid.uuid4().hex, Timer(self.metrics, arrival)
        for request in call.requests:  # Even unstreamed, so that the timer sees each token.
            request.params.output_kind = RequestOutputKind.DELTA
        requests = {f"{id}-{index}": request for index, request in enumerate(call.requests)}
        stream = Stream(requests, not call.request.stream, timer.observe)
        answers = sum(request.params.n for request in call.requests)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            stream.fail(ClientDisconnect())

        with self._places(answers), self.llm.submit(stream):
            watcher = asyncio.create_task(watch())
            self._streams.add(stream)
            try:
                if call.request.stream:
                    await self._send_events(call, id, stream, send)
                else:
                    await (await self._whole(call, id, stream))({"type": "http"}, receive, send)
            finally:
                watcher.cancel()
                self._streams.discard(stream)
                if not stream.ended:
                    self.metrics.finished("abort", answers - timer.finished)

    async def _whole(self, call: Call, id: str, stream: Stream) -> Response:
        created = int(time.time())
        results = {result.request_id: result for result in await stream.take()}

        def build() -> Response:
            ordered = [results[name] for name in stream.requests]
            return json_response(response_body(call, ordered, id, created))

        sampling = call.requests[0].sampling
        if sampling.logprobs is None and sampling.prompt_logprobs is None and not call.tool_use:
            return build()
        return await self._off_loop(build, slow=False)

    async def _send_events(self, call: Call, id: str, stream: Stream, send: Send) -> None:
        chunker = Chunker(call, id, int(time.time()))
        prompts = {name: index for index, name in enumerate(stream.requests)}

        def events(results: list[RequestOutput]) -> bytes:
            return b"".join(_events(chunker.chunks(prompts[r.request_id], r)) for r in results)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not stream.ended:
                results = await stream.take(self.settings.sse_keep_alive_interval or None)
                if any(result.prompt_logprobs for result in results):
                    data = await self._off_loop(partial(events, results), slow=False)
                else:
                    data = events(results) if results else b": waiting\n\n"
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            data = _events(chunker.last())
        except ClientDisconnect:
            raise
        except Exception as cause:
            error = as_api_error(cause)
            self.metrics.error(error.status)
            data = _events([error.body()])
        await send({"type": "http.response.body", "body": data + b"data: [DONE]\n\n"})


class _Answering(Response):
    """Nothing is submitted until it is sent, so nothing can be left running."""

    def __init__(self, service: Service, call: Call, arrival: float) -> None:
        super().__init__()
        self._answer = partial(service.answer, call, arrival)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(receive, send)
