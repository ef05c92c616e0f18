"""OpenAI's Responses API, without stored state."""

from collections.abc import Sequence
from typing import Any

from lockstep.api.engine import LLMEngine
from lockstep.api.openai import Call, Options
from lockstep.api.openai.requests import parse
from lockstep.api.outputs import RequestOutput
from lockstep.api.protocols.conversation import prepare_translated, renaming
from lockstep.api.protocols.protocol import Events, Json, Protocol
from lockstep.api.protocols.responses.request import RENAMED, ResponsesRequest
from lockstep.api.protocols.responses.response import Response


class Responses(Protocol):
    def prepare(self, body: Any, engine: LLMEngine, options: Options) -> Call:
        request = parse(ResponsesRequest, body, options.max_nesting)
        chat = request.as_chat()
        with renaming(RENAMED):
            return prepare_translated(request, chat, "resp_", engine, options)

    def whole(
        self, call: Call, results: Sequence[RequestOutput], id: str, created: int, cached: bool
    ) -> Json:
        return Response(call, id, created).whole(results[0], cached)

    def events(self, call: Call, id: str, created: int) -> Events:
        return Response(call, id, created)
