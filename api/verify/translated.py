"""Gives a saved response of the Responses or the Messages API the shape of a chat's."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from lockstep.api.protocols.messages.response import STOP_REASONS

_SHARED = "id", "model", "seed", "identity", "system_fingerprint", "prompt_token_ids"
_FINISH_REASONS = {name: reason for reason, name in STOP_REASONS.items()} | {
    "stop_sequence": "stop"
}


class _Piece(Struct):
    """An item of a response, one of its parts, or a block of a message."""

    type: str
    text: str | None = None
    thinking: str | None = None
    content: "list[_Piece] | None" = None
    name: str | None = None
    arguments: str | None = None
    input: Any = None

    @property
    def words(self) -> str:
        return self.text or self.thinking or "".join(part.words for part in self.content or ())


class _Usage(Struct):
    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int | None = None


class _Saved(Struct):
    output: list[_Piece] = []
    content: list[_Piece] = []
    status: str | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


def is_translated(body: Mapping[str, Any]) -> bool:
    return body.get("object") == "response" or body.get("type") == "message"


def as_chat(body: Mapping[str, Any]) -> dict[str, Any]:
    """Raises a `ValueError` if it is malformed."""
    saved, reasoning, content, calls = msgspec.convert(body, _Saved), "", "", []
    for piece in saved.output + saved.content:
        if piece.type in ("function_call", "tool_use"):
            arguments = json.dumps(piece.input) if piece.arguments is None else piece.arguments
            calls.append({"function": {"name": piece.name, "arguments": arguments}})
        elif piece.type in ("reasoning", "thinking"):
            reasoning += piece.words
        else:
            content += piece.words
    message = {"content": content, "reasoning": reasoning or None, "tool_calls": calls}
    choice = {
        "message": message,
        "receipt": body.get("receipt"),
        "token_ids": body.get("token_ids"),
    }
    choice["finish_reason"] = _FINISH_REASONS.get(saved.stop_reason or "", saved.stop_reason)
    chat = {name: body.get(name) for name in _SHARED} | {"choices": [choice]}
    if usage := saved.usage:
        prompt = usage.input_tokens + (usage.cache_read_input_tokens or 0)
        chat["usage"] = {"prompt_tokens": prompt, "completion_tokens": usage.output_tokens}
    return chat | {"status": saved.status, "parsed_arguments": body.get("type") == "message"}
