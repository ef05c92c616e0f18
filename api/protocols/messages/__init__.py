"""Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Any

from lockstep.api.engine import LLMEngine
from lockstep.api.openai import ApiError, Call, Options, tokens
from lockstep.api.openai.requests import parse
from lockstep.api.outputs import RequestOutput
from lockstep.api.protocols.conversation import Translation, as_shown
from lockstep.api.protocols.messages.request import RENAMED, CountRequest, MessagesRequest
from lockstep.api.protocols.messages.response import Message, error_body
from lockstep.api.protocols.protocol import Events, Json


class Messages(Translation):
    request, id_prefix, renamed = MessagesRequest, "msg_", RENAMED

    def whole(
        self, call: Call, results: Sequence[RequestOutput], id: str, created: int, cached: bool
    ) -> Json:
        return Message(call, id).whole(results[0], cached)

    def events(self, call: Call, id: str, created: int) -> Events:
        return Message(call, id)

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


def count_tokens(body: Any, engine: LLMEngine, options: Options) -> Json:
    chat = as_shown(parse(CountRequest, body, options.max_nesting).as_chat())
    return {"input_tokens": tokens.tokenize(chat, engine, options)["count"]}
