"""Finds tool calls in an answer as it comes.

A call counts from the moment that its name is known and its arguments begin, since a stream cannot
take it back. Unstreamed answers go through the same parser, so the two cannot differ.
"""

import json
import re
from collections.abc import Callable

from lockstep.api.reading.events import CallPiece, Event, joined
from lockstep.api.reading.rules import Reading
from lockstep.api.reading.tags import FORMATS, FUNCTION, Part, before_partial

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{")
_NAME_SO_FAR = re.compile(r"[\w.\[\]-]{1,300}")


class Depth:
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


class CallParser:
    """It reads a character at a time, so how the text is cut into pieces changes nothing.

    What turns out not to be a call is text, as it was written.
    """

    def __init__(self, reading: Reading) -> None:
        assert reading.tools
        self._reading, self._format = reading, FORMATS[reading.tools]
        self._openers = self._format.openers + (FUNCTION,) * self._format.xml
        may_start = self._format.bare or self._format.listed or reading.either
        self._read: Callable[[str], None] = self._between if may_start else self._text
        self._markup = ""  # what is dropped if it adjoins a call: spaces, markers and separators
        self._held = ""  # what may become a marker or a call
        self._after_call = self._opened = False
        self._among_calls = False  # No text has come since the last call.
        self._muted = False  # The current call does not count.
        self._depth, self._outside = Depth(), 0
        self._written: list[list[str]] = []  # the pieces of each call's arguments
        self._events: list[str | CallPiece] = []
        self._prefilled = 0  # how much of the markup and the held text is the prompt's
        self._read_prefill()

    def _read_prefill(self) -> None:
        """Its text is not given out again. A call that it leaves open is, from its start."""
        pieces = [e for e in self.push(self._reading.prefill) if isinstance(e, CallPiece)]
        self._written, self._prefilled = [], len(self._markup + self._held)
        if self._is_open():
            self._written.append([])
            self._emit(pieces[-1]._replace(position=0))

    def _is_open(self) -> bool:
        return self._read == self._arguments and not self._muted

    @property
    def part(self) -> Part:
        if self._held or (self._opened and not self._after_call):
            return Part.UNDECIDED
        return Part.CALL if self._among_calls else Part.CONTENT

    def push(self, piece: str, end: str | None = None) -> list[Event]:
        for character in piece:
            self._read(character)
        if end:
            self._end(end)
        events, self._events = self._events, []
        return joined(events)

    def _end(self, end: str) -> None:
        if not self._ends_in_markup(end):
            self._give_up()

    def _ends_in_markup(self, end: str) -> bool:
        if self._after_call and self._format.closer.startswith(self._held):
            return True
        required = self._reading.required or self._reading.tools == "forced"
        begun = self._opened or self._among_calls or required
        if begun and end != "stop" and self._reading.rules > 1:
            return True  # a call that was cut before its name was known
        return not self._held and bool(self._written or self._among_calls)

    def finish_reason(self) -> str:
        """For an answer that stopped. Only calls whose arguments parse are labelled as calls."""
        if self._reading.rules > 1:
            if self._is_open():
                return "length"
            try:
                for pieces in self._written:
                    json.loads("".join(pieces))
            except (ValueError, RecursionError):
                return "stop"
        return "tool_calls" if self._written else "stop"

    def _emit(self, event: str | CallPiece) -> None:
        if isinstance(event, str):
            event, self._prefilled = event[self._prefilled :], max(0, self._prefilled - len(event))
            self._among_calls = self._among_calls and not event
        elif self._muted:
            return
        else:
            self._written[-1].append(event.arguments)
        if event:
            self._events.append(event)

    def _give_up(self) -> None:
        self._emit(self._markup + self._held)
        self._markup = self._held = ""
        self._read, self._after_call, self._opened = self._text, False, False
        if self._reading.either and not self._written:
            self._read = self._emit

    def _drop_markup(self) -> None:
        self._markup, self._held, self._prefilled = "", "", 0

    def _close(self) -> None:
        self._drop_markup()
        self._read, self._after_call, self._opened = self._text, False, False

    def _text(self, character: str) -> None:
        text = self._held + character
        if text in self._openers:
            self._markup, self._held = self._markup + text, ""
            self._read, self._opened = self._between, True
            return
        certain = len(text)
        for opener in self._openers:
            certain = min(certain, before_partial(text, opener))
        self._held, words = text[certain:], text[:certain].rstrip()
        if words:
            self._emit(self._markup + words)
            self._markup = ""
        self._markup += text[len(words) : certain]

    def _between(self, character: str) -> None:
        format, text = self._format, self._held + character
        if text == format.closer and self._after_call:
            self._close()
        elif text in self._openers:
            self._markup, self._held = self._markup + text, ""
            self._opened, self._after_call = True, False
        elif any(tag.startswith(text) for tag in (*self._openers, format.closer)):
            self._held = text
        elif text[0].isspace() or text[0] in format.separators:
            if text[0].isspace() or not self._after_call:
                self._markup += text[0]
            self._held = ""
            for again in text[1:]:
                self._read(again)
        elif (text == "{" and (format.bare or self._opened or self._after_call)) or (
            format.name_first and self._markup.rstrip().endswith(format.opener)
        ):
            self._read, self._depth = self._head, Depth()
            self._head(character)
        else:
            self._held = ""
            self._give_up()
            for again in text:
                self._read(again)

    def _head(self, character: str) -> None:
        self._held += character
        self._depth.push(character)
        named = not self._held.startswith("{")
        pattern = _NAME_FIRST if named else _HEAD
        if character == "{" and (head := pattern.fullmatch(self._held)):
            self._outside = self._depth.level - 1
            self._start(head[1], "{", self._arguments)
        elif named:
            if not _NAME_SO_FAR.fullmatch(self._held.rstrip()):
                self._give_up()
        elif self._depth.level == 0:
            if call := _whole_call(self._held, needs_arguments=not self._opened):
                self._start(*call, self._between)
            else:
                self._give_up()

    def _start(self, name: str, arguments: str, then: Callable[[str], None]) -> None:
        allowed = self._reading.names is None or name in self._reading.names
        if not (allowed or self._opened or self._after_call):
            self._give_up()  # It is JSON that only looks like a call.
            return
        self._muted = not allowed or (bool(self._written) and not self._reading.parallel)
        if not self._muted:
            self._written.append([])
        self._emit(CallPiece(len(self._written) - 1, name, arguments))
        self._drop_markup()
        self._read, self._after_call, self._among_calls = then, True, True

    def _arguments(self, character: str) -> None:
        self._depth.push(character)
        self._emit(CallPiece(len(self._written) - 1, None, character))
        if self._depth.level == self._outside:
            self._read = self._tail if self._outside else self._between

    def _tail(self, character: str) -> None:
        self._depth.push(character)
        if self._depth.level == 0:
            self._read = self._between
        elif character == self._format.closer[:1] and not self._depth.quoted:
            self._read = self._between  # The model left out the last brace.
            self._between(character)
