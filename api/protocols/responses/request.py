"""The body of a request for a response, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from lockstep.api.openai import ApiError
from lockstep.api.openai.requests import Items, Open, TextOnly
from lockstep.api.protocols.conversation import Translated, Turns, function, json_format, named
from lockstep.api.protocols.protocol import Json

RENAMED = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}

_STATELESS = (
    "Lockstep stores no responses, since an answer must follow from its request alone; send the "
    "whole conversation as input"
)
_NEEDS_STATE = ("previous_response_id", "conversation", "prompt", "background")


class ResponsesPart(TextOnly):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str | None = None
    refusal: str | None = None


def _texts(content: str | list[ResponsesPart] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part.text or part.refusal or "" for part in content or ()]


class ResponsesItem(Open):
    """A message, reasoning, a call or a call's output."""

    type: (
        Literal["message", "reasoning", "function_call", "function_call_output", "item_reference"]
        | None
    ) = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[ResponsesPart] | None = None
    summary: Items[ResponsesPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | Items[ResponsesPart] | None = None

    def add_to(self, turns: Turns, where: str) -> None:
        def needed(name: str) -> str:
            if (value := getattr(self, name)) is None:
                raise ApiError(f"{where}.{name}: field required", f"{where}.{name}")
            return str(value)

        if self.type == "item_reference":
            raise ApiError(f"{where} refers to an earlier item, and {_STATELESS}", where)
        if self.type == "reasoning":
            turns.think("".join(_texts(self.content or self.summary)))
        elif self.type == "function_call":
            turns.call(needed("call_id"), needed("name"), self.arguments or "")
        elif self.type == "function_call_output":
            turns.answer(needed("call_id"), _texts(self.output))
        else:
            turns.say(needed("role"), _texts(self.content))


class ResponsesTool(Open):
    type: Literal["function"]
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _only_functions(cls, kind: object) -> object:
        if kind != "function":
            raise ValueError(f"Lockstep has only tools of the type function, not {kind!r:.40}")
        return kind


class ResponsesToolSubset(Open):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[ResponsesTool]


class TextFormat(Open):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Open):
    format: TextFormat | None = None


class ReasoningOptions(Open):
    effort: str | None = None


class ResponsesRequest(Translated):
    input: str | Annotated[list[ResponsesItem], Field(min_length=1, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[ResponsesTool] | None = None
    tool_choice: (
        Literal["none", "auto", "required"] | ResponsesToolSubset | ResponsesTool | None
    ) = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[str] | None = None
    top_logprobs: int | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool | None = None
    # These are accepted, and change nothing.
    store: bool | None = None
    truncation: str | None = None
    stream_options: dict[str, Any] | None = None
    max_tool_calls: int | None = None

    def _refuse_what_it_lacks(self) -> None:
        for name in _NEEDS_STATE:
            if getattr(self, name):
                message = f"{name} is not supported: {_STATELESS}"
                raise ApiError(message, name, code="unsupported_parameter")
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or ()):
            name = "top_logprobs" if self.top_logprobs else "include"
            message = f"{name} asks for logprobs, which only /v1/chat/completions gives"
            raise ApiError(message, name, code="unsupported_parameter")

    def _messages(self) -> list[Json]:
        turns = Turns()
        if self.instructions:
            turns.say("system", [self.instructions])
        if isinstance(self.input, str):
            turns.say("user", [self.input])
        else:
            for at, item in enumerate(self.input):
                item.add_to(turns, f"input[{at}]")
        return turns.messages

    def _tool_choice(self) -> Json | str | None:
        if isinstance(choice := self.tool_choice, ResponsesToolSubset):
            subset = {"mode": choice.mode, "tools": [named(tool.name) for tool in choice.tools]}
            return {"type": "allowed_tools", "allowed_tools": subset}
        return named(choice.name) if isinstance(choice, ResponsesTool) else choice

    def as_chat(self) -> Json:
        self._refuse_what_it_lacks()
        chat = self.shared_fields() | {
            "messages": self._messages(),
            "tools": [
                function(t.name, t.description, t.parameters, t.strict) for t in self.tools or ()
            ],
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }
        if self.max_output_tokens is not None:
            chat["max_tokens"] = self.max_output_tokens
        if self.text and (format := self.text.format):
            schema = json_format(format.schema_, format.strict)
            chat["response_format"] = (
                schema if format.type == "json_schema" else {"type": format.type}
            )
        return chat
