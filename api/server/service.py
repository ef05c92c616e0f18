"""Takes a request from its bytes to its answer."""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar
from weakref import WeakSet

from starlette.requests import Request
from starlette.responses import Response

from lockstep.api.async_llm import AsyncLLM
from lockstep.api.config.server_settings import RequestSettings, ServerSettings, as_list
from lockstep.api.engine import LLMEngine
from lockstep.api.openai import ApiError, Call, Options
from lockstep.api.protocols import PROTOCOLS
from lockstep.api.request.output_queue import OutputQueue
from lockstep.api.server.bodies import Uploads, parse_json
from lockstep.api.server.budget import Budget, check_body
from lockstep.api.server.guards import json_response
from lockstep.api.server.metrics import Metrics
from lockstep.api.server.places import Places
from lockstep.api.server.replies import Generation, JsonReply, Shared, response_id
from lockstep.api.server.threads import Threads

logger = logging.getLogger("lockstep")

_T = TypeVar("_T")
_REMEMBERED_FIELDS = 256
_SHORT_BODY = 8 << 10
_HARMONY = {
    "tool_call_parser": "openai",
    "reasoning_parser": "openai_gptoss",
    "enable_auto_tool_choice": True,
}
"""gpt-oss has no other way to chat."""


class Service:
    """Only the event loop uses it."""

    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm, self.settings = llm, settings
        names = as_list(settings.served_model_name) or [llm.model_config.model]
        shared = {f.name: getattr(settings, f.name) for f in dataclasses.fields(RequestSettings)}
        unparsed = not (settings.tool_call_parser or settings.reasoning_parser)
        if settings.harmony or (unparsed and llm.model_config.model_type == "gpt_oss"):
            shared |= _HARMONY
        self.options = Options(model_names=names, derive_seed=settings.derive_seed, **shared)
        self.metrics = Metrics(names[0], llm.status)
        self.metrics.name_model(llm.engine.identity.arithmetic, lambda: llm.fingerprint)
        self.places, self._uploads, self._threads = Places(settings), Uploads(settings), Threads()
        self._shared = Shared(llm, settings, self.metrics, self.places, self._threads)
        self._queues: WeakSet[OutputQueue] = WeakSet()
        self._unknown_fields: set[str] = set()

    def interrupt(self) -> None:
        """End every request now, with an error."""
        for queue in self._queues:
            queue.fail(ApiError("the server is shutting down", status=503, code="shutdown"))

    def unfinished(self, ids: Collection[str] | None) -> list[str]:
        """The engine's names for the prompts of the responses with these ids, or of all."""
        names = (name for queue in self._queues if not queue.ended for name in queue.requests)
        return [name for name in names if ids is None or response_id(name) in ids]

    def close(self) -> None:
        self._threads.close()

    async def read(self, request: Request, use: Callable[[Any], _T]) -> tuple[_T, int]:
        """What `use` makes of the body, on another thread, and the body's size."""
        self.places.make_room(1)
        async with self._uploads.body(request) as raw:

            def work() -> _T | ApiError:
                try:
                    check_body(body := parse_json(raw, self.settings), self.settings)
                    return use(body)
                except ApiError as error:
                    # A traceback would keep the parsed body alive until a garbage collection.
                    error.__context__ = error.__cause__ = None
                    return error.with_traceback(None)

            with self.places.preparing():
                made = await self._threads.read(raw, work)
            if isinstance(made, ApiError):
                raw.clear()
                raise made
            return made, len(raw)

    async def convert(
        self, request: Request, use: Callable[[Any, LLMEngine, Options], dict[str, Any]]
    ) -> Response:
        """For the routes that need only the tokenizer."""
        value, size = await self.read(
            request, lambda body: use(body, self.llm.engine, self.options)
        )
        if size <= _SHORT_BODY:
            return json_response(value)
        return JsonReply(self._shared, value, 4 * size)  # A byte may be a token.

    async def generate(self, route: str, request: Request) -> Response:
        def prepare(body: Any) -> tuple[Call, Budget, list[str]]:
            call = PROTOCOLS[route].prepare(body, self.llm.engine, self.options)
            unknown = call.unknown_fields()[:_REMEMBERED_FIELDS]
            return call, Budget(call, self.settings), unknown

        arrival = time.monotonic()
        (call, budget, unknown), _ = await self.read(request, prepare)
        for name in (name[:60] for name in unknown):
            if name not in self._unknown_fields and len(self._unknown_fields) < _REMEMBERED_FIELDS:
                self._unknown_fields.add(name)
                logger.warning("ignoring the unknown request field %a", name)
        generation = Generation(self._shared, PROTOCOLS[route], call, budget, arrival)
        self._queues.add(generation.queue)
        return generation
