"""The body of a request for a message, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from lockstep.api.openai import ApiError
from lockstep.api.openai.requests import Items, Open, TextOnly
from lockstep.api.protocols.conversation import Translated, Turns, function, json_format, named
from lockstep.api.protocols.protocol import Json

RENAMED = {"stop": "stop_sequences", "response_format": "output_config.format"}

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BILLING = "x-anthropic-billing-header"
"""Claude Code starts its system prompt with such a block, which differs in every request."""


class TextBlock(TextOnly):
    type: Literal["text"]
    text: str


def _texts(content: str | list[TextBlock] | None) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content or ()]


class Block(TextOnly):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | Items[TextBlock] | None = None


_NEEDS = {
    "text": ("text",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}


class Turn(Open):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def _check(self, block: Block, where: str) -> None:
        for name in _NEEDS.get(block.type, ()):
            if getattr(block, name) is None:
                raise ApiError(f"{where}.{name}: field required", f"{where}.{name}")
        owner = "user" if block.type == "tool_result" else "assistant"
        if block.type != "text" and self.role != owner:
            raise ApiError(f"{where}: only the {owner}'s messages may have {block.type}", where)

    def add_to(self, turns: Turns, where: str) -> None:
        """A user's text follows the results of tools that are in the same message."""
        blocks = [] if isinstance(self.content, str) else self.content
        texts = [self.content] if isinstance(self.content, str) else []
        for at, block in enumerate(blocks):
            self._check(block, f"{where}.content[{at}]")
            if block.type == "text":
                texts.append(block.text or "")
            elif block.type == "thinking":
                turns.think(block.thinking or "")
            elif block.type == "tool_use":
                turns.call(block.id or "", block.name or "", block.input or {})
            elif block.type == "tool_result":
                turns.answer(block.tool_use_id or "", _texts(block.content))
        if texts or not blocks:
            turns.say(self.role, texts)


class MessagesTool(Open):
    type: Literal["custom"] | None = None
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _only_the_clients(cls, kind: object) -> object:
        if kind not in (None, "custom"):
            raise ValueError(f"Lockstep has only tools with an input_schema, not {kind!r:.40}")
        return kind


class MessagesToolChoice(Open):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Open):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Open):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputOptions(Open):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(Translated):
    messages: Annotated[list[Turn], Field(min_length=1, fail_fast=True)]
    system: str | Items[TextBlock] | None = None
    tools: Items[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    stop_sequences: Items[str] | None = None
    # These are accepted, and change nothing.
    cache_control: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None

    def _messages(self) -> list[Json]:
        turns = Turns()
        if system := [text for text in _texts(self.system) if not text.startswith(_BILLING)]:
            turns.say("system", system)
        for at, turn in enumerate(self.messages):
            turn.add_to(turns, f"messages[{at}]")
        return turns.messages

    def _template_variables(self) -> Json:
        variables: Json = {}
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        return variables | (self.chat_template_kwargs or {})

    def as_chat(self) -> Json:
        messages = self._messages()
        chat = self.shared_fields() | {
            "messages": messages,
            "tools": [
                function(t.name, t.description, t.input_schema, t.strict) for t in self.tools or ()
            ],
            "chat_template_kwargs": self._template_variables(),
        }
        if messages and messages[-1]["role"] == "assistant" and messages[-1]["content"]:
            chat["continue_final_message"] = "tool_calls" not in messages[-1]
        if self.stop_sequences:
            chat["stop"] = self.stop_sequences
        if choice := self.tool_choice:
            chat["tool_choice"] = _CHOICES.get(choice.type) or named(choice.name or "")
            chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        if format := (self.output_config and self.output_config.format) or self.output_format:
            chat["response_format"] = json_format(format.schema_)
        return chat


class MessagesRequest(CountRequest):
    max_tokens: int
