"""Turns a conversation into a prompt."""

import functools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeAlias

Conversation: TypeAlias = Sequence[Mapping[str, Any]]

_DIRECTIVES = "aAbBcCdDefFgGhHIjklmMpPrRSTuUVwWxXyYzZ"  # of strftime
# These are arguments of transformers, not variables of a template.
_RESERVED = frozenset(
    ["chat_template", "conversation", "messages", "tokenize", "return_assistant_tokens_mask"]
)


def load_chat_template(template: str | None) -> str | None:
    """A template's text, given it or the name of its file."""
    if template is None or any(mark in template for mark in ("{{", "{%")):
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"chat_template is neither Jinja nor a readable file: {error}") from None


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None = None, tools: Any = None, model_config: Any = None
) -> str | None:
    try:
        return str(tokenizer.get_chat_template(chat_template, tools))
    except ValueError:
        return None


def _text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise ValueError(f"a message's content must be text or parts, not {type(content).__name__}")
    texts = [
        part.get("refusal" if part.get("type") == "refusal" else "text")
        if isinstance(part, Mapping)
        else part
        for part in content
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("each part of a message must be text: Lockstep runs text models only")
    return "\n".join(map(str, texts))


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI sends a call's arguments as JSON text, and templates expect a mapping."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # A call that was cut short is sent back as it came, and stays text.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _plain_message(message: Mapping[str, Any], template: str) -> dict[str, Any]:
    # Templates ask whether a key is there, and clients send back every key that they know.
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = _text_of(message.get("content"))
    if plain["role"] == "developer" and "developer" not in template:
        plain["role"] = "system"
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"a message's tool_calls must be a list, not {type(calls).__name__}")
        plain["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return plain


def _plain(messages: object, template: str) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list of at least one message")
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError("each message must be a mapping with a role and content")
    return [_plain_message(message, template) for message in messages]


@functools.lru_cache(8)
def _clock_at(date: datetime) -> str:
    """A macro that hides transformers' clock, since a template can be passed only plain data."""
    directives = [f"%{flag}{letter}" for flag in ("", "-") for letter in _DIRECTIVES]
    meanings = json.dumps([(directive, date.strftime(directive)) for directive in directives])
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
        "{% set date = namespace(text=part) %}"
        f"{{% for directive, meaning in {meanings} %}}"
        "{% set date.text = date.text.replace(directive, meaning) %}{% endfor %}"
        "{{ date.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
    )


class ChatRenderer:
    def __init__(self, tokenizer: Any, template: str | None, date: datetime | None) -> None:
        self._tokenizer, self.template, self._date = tokenizer, template, date

    def render(
        self,
        messages: Conversation,
        template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        date: datetime | None = None,
    ) -> str:
        """The text has every special token that it needs, so none may be added to it."""
        if add_generation_prompt and continue_final_message:
            raise ValueError("continue_final_message needs add_generation_prompt=False")
        if reserved := _RESERVED & (variables or {}).keys():
            raise ValueError(f"chat_template_kwargs may not set {min(reserved)}")
        template = resolve_chat_template(self._tokenizer, template or self.template, tools)
        if template is None:
            raise ValueError("this model has no chat template; give one as chat_template")
        if (date := date or self._date) and "strftime_now" in template:
            template = _clock_at(date) + template
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(variables or {}),
        }
        plain = _plain(messages, template)
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    plain, chat_template=template, tokenize=False, **options
                )
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template refused the messages: {error}") from error
