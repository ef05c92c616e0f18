"""Turns a conversation into a prompt."""

import functools
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeAlias

from lockstep.scheduler.plain import unboxed

logger = logging.getLogger("lockstep")

CONTENT_FORMATS = ("auto", "string", "openai")

Conversation: TypeAlias = Sequence[Mapping[str, Any]]

_DIRECTIVES = "aAbBcCdDefFgGhHIjklmMpPrRSTuUVwWxXyYzZ"  # of strftime
_READS_PARTS = re.compile(r"""\.text\b|["']text["']""")
_PROBE = "probe-6f1c"
_ROLES_AROUND = {
    "user": ["user"],
    "system": ["system", "user"],
    "assistant": ["user", "assistant", "user"],
    "tool": ["user", "assistant", "tool"],
}
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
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


def _texts(content: object) -> list[str]:
    if (content := unboxed(content)) is None or isinstance(content, str):
        return [] if content is None else [content]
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
    return list(map(str, texts))


def text_of(content: object) -> str:
    return "\n".join(_texts(content))


def _content(content: object, as_parts: bool) -> str | list[dict[str, str]]:
    return [{"type": "text", "text": t} for t in _texts(content)] if as_parts else text_of(content)


def _listed(value: Any) -> Any:
    """With lists for arrays, which is how pandas reads the lists of a dataset."""
    if isinstance(value := unboxed(value), Mapping):
        return {key: _listed(item) for key, item in value.items()}
    return list(map(_listed, value)) if isinstance(value, list) else value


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
    plain = {key: value for key, value in message.items() if value is not None or key == "content"}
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


def _shorten_ids(messages: list[dict[str, Any]]) -> None:
    """To their last nine characters, as in vLLM, or to a hash if those will not do."""
    places = [(message, "tool_call_id") for message in messages]
    places += [(call, "id") for message in messages for call in message.get("tool_calls", ())]
    places = [(at, key) for at, key in places if isinstance(at.get(key), str)]
    owners: dict[str, str] = {}
    for at, key in sorted(places, key=lambda place: len(place[0][place[1]])):
        short = (given := at[key])[-9:]
        usable = _SHORT_ID.fullmatch(short) and owners.setdefault(short, given) == given
        at[key] = short if usable else hashlib.sha256(given.encode()).hexdigest()[:9]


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


def _usual(role: str) -> str:
    return role if role in _ROLES_AROUND else "user"


def _wants_parts(tokenizer: Any, template: str, role: str) -> bool:
    """Whether this role's words reach the prompt only as a list of parts. It tries both forms."""
    if not _READS_PARTS.search(template):
        return False
    roles = _ROLES_AROUND[role]
    around = {r: _wants_parts(tokenizer, template, r) for r in roles if r != role}

    def shows(as_parts: bool) -> bool:
        messages = [
            {"role": r, "content": _content(_PROBE if r == role else "x", around.get(r, as_parts))}
            for r in roles
        ]
        try:
            return _PROBE in tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False
            )
        except Exception:  # A template is a program, and can raise anything.
            return False

    return not shows(False) and (shows(True) or around.get("user", False))


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        date: datetime | None,
        content_format: str = "auto",
    ) -> None:
        self._tokenizer, self.template, self._date = tokenizer, template, date
        self._content_format = content_format
        self._wants_parts = functools.lru_cache(64)(functools.partial(_wants_parts, tokenizer))
        self._warned: set[str] = set()

    def _warn_of_what_is_dropped(
        self, text: str, template: str, messages: list[dict[str, Any]], options: dict[str, Any]
    ) -> None:
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        for what, given in (
            ("tools", options["tools"]),
            ("tool_calls", calls),
            ("documents", options.get("documents")),
        ):
            if what in self._warned or not (given and isinstance(given, list)):
                continue
            function = given[-1].get("function") if isinstance(given[-1], dict) else None
            name = str(function.get("name", "")) if isinstance(function, dict) else ""
            if what not in template or (name.isascii() and name not in text):
                self._warned.add(what)
                logger.warning(
                    "the chat template leaves a request's %s out of the prompt; "
                    "chat_template can name one that uses them",
                    what,
                )

    def render(
        self,
        messages: Conversation,
        template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        date: datetime | None = None,
        content_format: str = "auto",
        short_ids: bool = False,
    ) -> str:
        """The text has every special token that it needs, so none may be added to it."""
        if add_generation_prompt and continue_final_message:
            raise ValueError("continue_final_message needs add_generation_prompt=False")
        if reserved := _RESERVED & (variables or {}).keys():
            raise ValueError(f"chat_template_kwargs may not set {min(reserved)}")
        try:
            messages, tools = _listed(messages), _listed(tools)
        except RecursionError:
            raise ValueError("messages or tools are nested too deeply") from None
        template = resolve_chat_template(self._tokenizer, template or self.template, tools)
        if template is None:
            raise ValueError("this model has no chat template; give one as chat_template")
        if (date := date or self._date) and "strftime_now" in template:
            template = _clock_at(date) + template
        elif "strftime_now" in template and "date" not in self._warned:
            self._warned.add("date")
            logger.warning(
                "the chat template reads today's date, so a request's answer may change from day "
                "to day; chat_template_date pins it"
            )
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(variables or {}),
        }
        plain = _plain(messages, template)
        content_format = self._content_format if content_format == "auto" else content_format
        for message in plain:
            as_parts = content_format == "openai" or (
                content_format == "auto" and self._wants_parts(template, _usual(message["role"]))
            )
            message["content"] = _content(message.get("content"), as_parts)
        if short_ids:
            _shorten_ids(plain)
        try:
            text = str(
                self._tokenizer.apply_chat_template(
                    plain, chat_template=template, tokenize=False, **options
                )
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template refused the messages: {error}") from error
        self._warn_of_what_is_dropped(text, template, plain, options)
        return text
