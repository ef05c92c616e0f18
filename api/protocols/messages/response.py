"""A message, whole or as events, and errors in Anthropic's shape."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from lockstep.api.openai import ApiError, Call
from lockstep.api.outputs import RequestOutput
from lockstep.api.protocols.protocol import Json
from lockstep.api.protocols.reply import Change, Item, Reply

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    return {
        "type": "error",
        "error": {"type": _ERRORS.get(error.status, usual), "message": str(error)},
    }


def input_of(arguments: str) -> Json:
    """It must be an object, so arguments that were cut short or are no JSON give an empty one."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(arguments, type=Json)
    return {}


def _signature(text: str) -> str:
    """Clients keep only thinking that has one. It is not checked when it comes back."""
    return hashlib.sha256(text.encode()).hexdigest()


def _block(item: Item, done: bool = True) -> Json:
    text = item.text if done else ""
    if item.kind == "call":
        return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": input_of(text)}
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _signature(text) * done}
    return {"type": "text", "text": text}


class Message:
    def __init__(self, call: Call, id: str) -> None:
        self._reply, self._begun = Reply(call), False
        self._head: Json = {"id": id, "type": "message", "role": "assistant", "model": call.model}

    def _usage(self, tokens: int, cached: bool = True) -> Json:
        """Here `input_tokens` leaves out those that were cached."""
        hits = self._reply.cached_tokens * cached
        return {
            "input_tokens": self._reply.prompt_tokens - hits,
            "cache_read_input_tokens": hits,
            "cache_creation_input_tokens": 0,
            "output_tokens": tokens,
        }

    def _end(self) -> Json:
        reason, string = self._reply.finish_reason or "stop", self._reply.stop_string
        if string is not None and reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": string}
        return {"stop_reason": STOP_REASONS[reason], "stop_sequence": None}

    def whole(self, result: RequestOutput, cached: bool) -> Json:
        (reply := self._reply).advance(result)
        content = {"content": [_block(item) for item in reply.items]}
        usage = {"usage": self._usage(reply.tokens, cached)}
        return self._head | content | self._end() | usage | reply.extras

    def _of_change(self, change: Change) -> Iterator[Json]:
        item, where = change.item, {"index": change.item.index}
        if change.what == "start":
            yield {"type": "content_block_start", **where, "content_block": _block(item, False)}
        elif change.what == "more":
            kind, field = _DELTAS[item.kind]
            yield {
                "type": "content_block_delta",
                **where,
                "delta": {"type": kind, field: change.text},
            }
        else:
            if item.kind == "reasoning":
                delta = {"type": "signature_delta", "signature": _signature(item.text)}
                yield {"type": "content_block_delta", **where, "delta": delta}
            yield {"type": "content_block_stop", **where}

    def chunks(self, prompt: int, result: RequestOutput) -> Iterator[Json]:
        changes = self._reply.advance(result)
        if not self._begun:
            self._begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            known = {k: self._reply.extras[k] for k in ("identity", "seed", "system_fingerprint")}
            message = self._head | empty | {"usage": self._usage(0)} | known
            yield {"type": "message_start", "message": message}
        for change in changes:
            yield from self._of_change(change)

    def last(self) -> Iterator[Json]:
        usage = self._usage(self._reply.tokens)
        yield {"type": "message_delta", "delta": self._end(), "usage": usage} | self._reply.extras
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Json:
        return error_body(error)
