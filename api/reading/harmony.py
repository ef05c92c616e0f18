"""gpt-oss's answers: a run of messages, each with a header that says what it is.

<|channel|>analysis<|message|>reasoning<|end|>
<|start|>assistant<|channel|>commentary to=functions.name json<|message|>arguments<|call|>
<|start|>assistant<|channel|>final<|message|>content<|return|>
"""

import json
import re

from lockstep.api.reading.events import CallPiece, Event, Thought, joined
from lockstep.api.reading.rules import Reading
from lockstep.api.reading.tags import (
    CALL,
    CHANNEL,
    END,
    MESSAGE,
    RETURN,
    START,
    Part,
    before_partial,
)

_ENDS = END, CALL, RETURN, START, CHANNEL  # The last two start a message when its end is left out.
_OPENINGS = START, CHANNEL, MESSAGE, "to="
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_FUNCTIONS = "functions."
_LONGEST_HEADER = 1024


class Harmony:
    """It reads a character at a time, so how the text is cut into pieces changes nothing."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._held = reading, ""
        # With no `thinking`, the prompt ends within the content.
        self._in: Part | None = None if reading.thinking else Part.CONTENT  # None in a header
        self._muted = False  # The current call does not count.
        self._written: list[list[str]] = []
        self._events: list[Event] = []

    @property
    def part(self) -> Part:
        if self._in is Part.CONTENT and self._held:
            return Part.UNDECIDED
        return self._in or Part.REASONING

    def push(self, piece: str, end: str | None = None) -> list[Event]:
        for character in piece:
            self._read(character)
        if end and self._in:
            self._emit(self._held)
        events, self._events = self._events, []
        return joined(events)

    def _read(self, character: str) -> None:
        text = self._held + character
        if self._in is None:
            self._header(text)
        elif text in _ENDS:
            self._in, self._held = None, text if text in _OPENINGS else ""
        else:
            certain = min(before_partial(text, tag) for tag in _ENDS) if "<" in text else len(text)
            self._held = text[certain:]
            self._emit(text[:certain])

    def _header(self, text: str) -> None:
        start = text.lstrip()
        if text.endswith(MESSAGE):
            self._held = ""
            self._begin(text)
        elif text.endswith((END, CALL, RETURN)):
            self._held = ""
        elif len(text) <= _LONGEST_HEADER and (
            start.startswith(_OPENINGS) or any(t.startswith(start) for t in (*_OPENINGS, *_ENDS))
        ):
            self._held = text
        else:  # It is no header.
            self._in, self._held = Part.CONTENT, ""
            self._emit(text[:-1])
            self._read(text[-1])

    def _begin(self, header: str) -> None:
        channel, recipient, reading = (
            _CHANNEL.search(header),
            _RECIPIENT.search(header),
            self._reading,
        )
        to = recipient[1] if recipient and recipient[1] != "assistant" else ""
        if to.startswith(_FUNCTIONS) and (name := to.removeprefix(_FUNCTIONS)) and reading.tools:
            allowed = reading.names is None or name in reading.names
            self._in, self._muted = (
                Part.CALL,
                not allowed or (bool(self._written) and not reading.parallel),
            )
            if not self._muted:
                self._events.append(CallPiece(len(self._written), name, ""))
                self._written.append([])
        else:  # What goes to a tool that the client cannot run is no answer to the user.
            reasons = to or (channel and channel[1] == "analysis")
            self._in = Part.REASONING if reasons else Part.CONTENT

    def _emit(self, text: str) -> None:
        if not text:
            return
        if self._in is not Part.CALL:
            self._events.append(Thought(text) if self._in is Part.REASONING else text)
        elif not self._muted:
            self._written[-1].append(text)
            self._events.append(CallPiece(len(self._written) - 1, None, text))

    def finish_reason(self, end: str) -> str:
        """Only calls whose arguments parse are labelled as calls."""
        try:
            calls = [json.loads("".join(pieces)) for pieces in self._written]
        except (ValueError, RecursionError):
            return end
        return "tool_calls" if calls and end == "stop" else end
