"""Finds tool calls in an answer as it comes.

A call counts from the moment that its name is known and its arguments begin, since a stream cannot
take it back. Unstreamed answers go through the same parser, so the two cannot differ.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lockstep.api.openai.reasoning import before_partial


@dataclass(frozen=True)
class Format:
    opener: str = ""
    closer: str = ""
    separators: str = ""  # characters around calls
    bare: bool = False  # The answer may start with a call that has no opener.
    name_first: bool = False  # A call may be written name{...} or name[ARGS]{...}.
    short_ids: bool = False  # Its chat templates take only ids of nine letters and digits.


FORMATS = {
    "hermes": Format("<tool_call>", "</tool_call>"),
    "llama3_json": Format("<|python_tag|>", separators=";,", bare=True),
    "mistral": Format("[TOOL_CALLS]", separators="[],", name_first=True, short_ids=True),
}
FORCED = Format(bare=True)
"""What the grammar for a required or named tool allows."""


@dataclass(frozen=True)
class ToolUse:
    format: Format
    parallel: bool
    short_ids: bool


class CallPiece(NamedTuple):
    """The start of a call, which has its name, or more of its arguments."""

    position: int
    name: str | None
    arguments: str


Event: TypeAlias = str | CallPiece

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{")
_NAME_SO_FAR = re.compile(r"[\w.\[\]-]{1,300}")


class _Depth:
    """Follows the braces of JSON that are outside its strings."""

    def __init__(self) -> None:
        self.level, self.quoted, self._escaped = 0, False, False

    def push(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self.quoted = not self.quoted
        elif self.quoted:
            self._escaped = character == "\\"
        else:
            self.level += (character == "{") - (character == "}")


def _whole_call(text: str, needs_arguments: bool) -> tuple[str, str] | None:
    """A call whose fields are in an unusual order or form."""
    try:
        call = json.loads(text)
        arguments = call.get("arguments", call.get("parameters", None if needs_arguments else {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
            return None
        name, written = call["name"], json.dumps(arguments, ensure_ascii=False)
        (name + written).encode()  # An escape may have been a lone surrogate.
    except (ValueError, RecursionError):
        return None
    return name, written


class ToolCallParser:
    """It reads a character at a time, so how the text is cut into pieces changes nothing.

    What turns out not to be a call is text, as it was written.
    """

    def __init__(self, format: Format) -> None:
        self._format = format
        self.calls = 0
        self._read: Callable[[str], None] = self._between if format.bare else self._text
        self._markup = ""  # what is dropped if it adjoins a call: spaces, markers and separators
        self._held = ""  # what may become a marker or a call
        self._after_call = self._opened = False
        self._depth, self._outside = _Depth(), 0
        self._events: list[Event] = []

    def push(self, piece: str, last: bool) -> list[Event]:
        for character in piece:
            self._read(character)
        only_markup = self._format.closer.startswith(self._held) if self._after_call else False
        if last and not only_markup and (self._held or not self.calls):
            self._give_up()
        events, self._events = self._events, []
        return events

    def _emit(self, event: Event) -> None:
        previous = self._events[-1] if self._events else None
        if isinstance(event, str) and isinstance(previous, str):
            self._events[-1] = previous + event
        elif isinstance(event, CallPiece) and isinstance(previous, CallPiece) and not event.name:
            self._events[-1] = previous._replace(arguments=previous.arguments + event.arguments)
        elif event:
            self._events.append(event)

    def _give_up(self) -> None:
        self._emit(self._markup + self._held)
        self._markup = self._held = ""
        self._read, self._after_call, self._opened = self._text, False, False

    def _text(self, character: str) -> None:
        opener, text = self._format.opener, self._held + character
        if opener and text == opener:
            self._markup, self._held = self._markup + text, ""
            self._read, self._opened = self._between, True
            return
        certain = before_partial(text, opener)
        self._held, words = text[certain:], text[:certain].rstrip()
        if words:
            self._emit(self._markup + words)
            self._markup = ""
        self._markup += text[len(words) : certain]

    def _between(self, character: str) -> None:
        format, text = self._format, self._held + character
        if text == format.closer and self._after_call:
            self._markup = self._held = ""
            self._read, self._after_call, self._opened = self._text, False, False
        elif text == format.opener:
            self._markup, self._held = self._markup + text, ""
            self._opened, self._after_call = True, False
        elif format.opener.startswith(text) or format.closer.startswith(text):
            self._held = text
        elif text[0].isspace() or text[0] in format.separators:
            if text[0].isspace() or not self._after_call:
                self._markup += text[0]
            self._held = ""
            for again in text[1:]:
                self._read(again)
        elif text == "{" or (format.name_first and self._markup.rstrip().endswith(format.opener)):
            self._read, self._depth = self._head, _Depth()
            self._head(character)
        else:
            self._held = ""
            self._give_up()
            for again in text:
                self._text(again)

    def _head(self, character: str) -> None:
        self._held += character
        self._depth.push(character)
        named = not self._held.startswith("{")
        pattern = _NAME_FIRST if named else _HEAD
        if character == "{" and (head := pattern.fullmatch(self._held)):
            self._start(head[1], "{")
            self._read, self._outside = self._arguments, self._depth.level - 1
        elif named:
            if not _NAME_SO_FAR.fullmatch(self._held.rstrip()):
                self._give_up()
        elif self._depth.level == 0:
            if call := _whole_call(self._held, needs_arguments=not self._opened):
                self._start(*call)
                self._read = self._between
            else:
                self._give_up()

    def _start(self, name: str, arguments: str) -> None:
        self._emit(CallPiece(self.calls, name, arguments))
        self.calls += 1
        self._markup, self._held, self._after_call = "", "", True

    def _arguments(self, character: str) -> None:
        self._depth.push(character)
        self._emit(CallPiece(self.calls - 1, None, character))
        if self._depth.level == self._outside:
            self._read = self._tail if self._outside else self._between

    def _tail(self, character: str) -> None:
        self._depth.push(character)
        if self._depth.level == 0:
            self._read = self._between
        elif character == self._format.closer[:1] and not self._depth.quoted:
            self._read = self._between  # The model left out the last brace.
            self._between(character)
