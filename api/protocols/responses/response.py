"""A response, whole or as events. A stream's last event holds the whole one."""

import itertools
from collections.abc import Iterator

from lockstep.api.openai import ApiError, Call
from lockstep.api.outputs import RequestOutput
from lockstep.api.protocols.protocol import Json
from lockstep.api.protocols.reply import Change, Item, Reply

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
}


def _part(item: Item, text: str) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class Response:
    def __init__(self, call: Call, id: str, created: int) -> None:
        self._reply, self._id, self._numbers = Reply(call), id, itertools.count()
        asked, params = call.source, call.requests[0].params
        echoed = asked.model_dump(include=_ECHOED, by_alias=True, exclude_unset=True)
        self._head: Json = {
            "id": id,
            "object": "response",
            "created_at": created,
            "model": call.model,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "parallel_tool_calls": asked.parallel_tool_calls is not False,
            **echoed,
            "tools": echoed.get("tools") or [],
            "tool_choice": echoed.get("tool_choice") or "auto",
        }
        self._begun = False

    def _item_id(self, item: Item) -> str:
        return f"{_PREFIXES[item.kind]}_{self._id.removeprefix('resp_')}_{item.index}"

    def _item(self, item: Item, done: bool = True) -> Json:
        cut = self._reply.finish_reason == "length" and item is self._reply.items[-1]
        status = "in_progress" if not done else "incomplete" if cut else "completed"
        head, text = {"id": self._item_id(item), "status": status}, item.text if done else ""
        if item.kind == "call":
            call = {"call_id": item.call_id, "name": item.name, "arguments": text}
            return head | {"type": "function_call"} | call
        content = {"content": [_part(item, text)] if done else []}
        if item.kind == "reasoning":
            return head | {"type": "reasoning", "summary": []} | content
        return head | {"type": "message", "role": "assistant"} | content

    def _finished(self, cached: bool = True) -> Json:
        reply = self._reply
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": reply.cached_tokens * cached,
                "cache_write_tokens": 0,
            },
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.tokens,
        }
        end: Json = {"status": "completed"}
        if reply.finish_reason == "length":
            end = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        output = [self._item(item) for item in reply.items]
        return self._head | end | {"output": output, "usage": usage} | reply.extras

    def whole(self, result: RequestOutput, cached: bool) -> Json:
        self._reply.advance(result)
        return self._finished(cached)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _of_change(self, change: Change) -> Iterator[Json]:
        item, event, stream = change.item, self._event, _STREAMS[change.item.kind]
        where: Json = {"item_id": self._item_id(item), "output_index": item.index}
        if has_part := item.kind != "call":
            where["content_index"] = 0
        scores: Json = {"logprobs": []} if item.kind == "text" else {}
        if change.what == "start":
            yield event("output_item.added", output_index=item.index, item=self._item(item, False))
            if has_part:
                yield event("content_part.added", **where, part=_part(item, ""))
        elif change.what == "more":
            yield event(f"{stream}.delta", **where, **scores, delta=change.text)
        else:
            if has_part:
                yield event(f"{stream}.done", **where, **scores, text=item.text)
                yield event("content_part.done", **where, part=_part(item, item.text))
            else:
                yield event(f"{stream}.done", **where, name=item.name, arguments=item.text)
            yield event("output_item.done", output_index=item.index, item=self._item(item))

    def chunks(self, prompt: int, result: RequestOutput) -> Iterator[Json]:
        if not self._begun:
            self._begun, empty = True, self._head | {"status": "in_progress", "output": []}
            yield from (self._event(name, response=empty) for name in ("created", "in_progress"))
        for change in self._reply.advance(result):
            yield from self._of_change(change)

    def last(self) -> Iterator[Json]:
        response = self._finished()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Json:
        """The official client raises for an event that has `error`."""
        body = error.body()
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}
