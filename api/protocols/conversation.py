"""Builds the body of a chat from another protocol's request."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from lockstep.api.engine import LLMEngine
from lockstep.api.openai import ApiError, Call, Options, prepare_call
from lockstep.api.openai.requests import Body, Items, SamplingFields, parse
from lockstep.api.protocols.protocol import Json, Protocol

_LEFT_OUT = {"n": 1, "best_of": 1, "prompt_logprobs": None}  # A response has no place for them.


class Translated(SamplingFields, Body):
    """A request, with the fields of a chat's that any protocol takes as they are."""

    stream: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    receipt: bool | None = None
    return_token_ids: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Items[dict[str, Any]] | None = None

    @abstractmethod
    def as_chat(self) -> Json: ...

    def shared_fields(self) -> Json:
        for name, usual in _LEFT_OUT.items():
            if getattr(self, name) not in (None, usual):
                raise ApiError(f"{name} needs /v1/chat/completions", name)
        fields = ((name, getattr(self, name)) for name in Translated.model_fields)
        return {name: value for name, value in fields if value is not None}


class Turns:
    """A chat's messages. What the assistant says and does without a break is one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, texts: list[str]) -> None:
        if role == "assistant":
            self._assistant()["content"] += "".join(texts)
        elif role in ("system", "developer") and self._only_instructions():
            self.messages[0]["content"] += "\n\n" + "\n".join(texts)  # Many templates take one.
        else:
            self.messages.append({"role": role, "content": "\n".join(texts)})

    def _only_instructions(self) -> bool:
        return len(self.messages) == 1 and self.messages[0]["role"] in ("system", "developer")

    def _assistant(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def think(self, text: str) -> None:
        if text:
            message = self._assistant()
            message["reasoning"] = message.get("reasoning", "") + text

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def answer(self, id: str, texts: list[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": id, "content": "\n".join(texts)})


def function(name: str, description: str | None, schema: Json | None, strict: bool | None) -> Json:
    """With its keys in the order that chat clients write, since a template may print them."""
    fields = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def json_format(schema: Json | None, strict: bool | None = None) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}


def as_shown(chat: Json) -> Json:
    """What the template gets. Responses' clients must send `strict`, and chat clients need not."""
    functions = (tool["function"] for tool in chat.get("tools") or ())
    shown = ({k: v for k, v in own.items() if (k, v) != ("strict", False)} for own in functions)
    return chat | {"tools": [{"type": "function", "function": own} for own in shown]}


class Translation(Protocol):
    """A protocol whose requests are served as chats."""

    request: ClassVar[type[Translated]]
    id_prefix: ClassVar[str]
    renamed: ClassVar[Mapping[str, str]]
    """What it calls a chat's fields, so that an error names the one that the client sent."""

    def prepare(self, body: Any, engine: LLMEngine, options: Options) -> Call:
        source = parse(self.request, body, options.max_nesting)
        chat = source.as_chat()
        try:
            call = prepare_call("chat", chat, engine, options, as_shown(chat))
        except ApiError as error:
            field = (error.param or "").partition(".")[0].partition("[")[0]
            error.param = self.renamed.get(field, error.param)
            raise
        call.source, call.own_prefix = source, self.id_prefix
        return call
