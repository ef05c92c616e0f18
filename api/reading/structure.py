"""The state machine that knows which part of an answer each character is in."""

import copy
import functools

from lockstep.api.reading.braced_calls import BracedCallParser
from lockstep.api.reading.calls import CallParser
from lockstep.api.reading.events import Event, Thought
from lockstep.api.reading.harmony import Harmony
from lockstep.api.reading.listed_calls import ListedCallParser
from lockstep.api.reading.rules import Reading
from lockstep.api.reading.tagged_calls import TaggedCallParser
from lockstep.api.reading.tags import FORMATS, THOUGHTS, Part, before_partial
from lockstep.api.reading.xml_calls import XmlCallParser


def _call_parser(reading: Reading) -> CallParser:
    assert reading.tools
    if (format := FORMATS[reading.tools]).tagged:
        return XmlCallParser(reading) if format.xml else TaggedCallParser(reading)
    if format.braced:
        return BracedCallParser(reading)
    return ListedCallParser(reading) if format.listed else CallParser(reading)


_after_prefill = functools.lru_cache(16)(_call_parser)


class Structure:
    """However a text is cut into pieces, what comes out joins to the same.

    Stop conditions ask it for `part`, and streamed and whole messages are made of its events.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading, self._thinking = reading, reading.thinking
        self._may_open = self._thinking == "may start" or bool(self._thinking and reading.rules > 1)
        self._held = ""  # what may become a tag
        self._calls = self._new_calls()
        self._thoughts = THOUGHTS[reading.thoughts]
        self._ends = [self._thoughts.closer]  # the tags that end the reasoning
        if reading.call_ends_thinking and reading.tools:
            self._ends += FORMATS[reading.tools].openers
        # Until a closing tag or the end shows which, an untagged start is read both ways.
        self._as_reasoning: list[str] = []
        self._as_content: list[Event] = []
        self._in_gap, self._newlines_to_drop = False, 0

    def _new_calls(self) -> CallParser | None:
        """A request's `n` answers share the work of reading its prefill."""
        if not (reading := self._reading).tools:
            return None
        return copy.deepcopy(_after_prefill(reading)) if reading.prefill else _call_parser(reading)

    @property
    def part(self) -> Part:
        """Of the last character."""
        if self._thinking == "started" or self._in_gap:
            return Part.REASONING
        part = self._calls.part if self._calls else Part.CONTENT
        return Part.UNDECIDED if self._thinking and part is Part.CONTENT else part

    def push(self, piece: str, end: str | None = None) -> list[Event]:
        """What is now certain. With the last piece, `end` is the engine's finish reason."""
        text, self._held = self._held + piece, ""
        if self._may_open:
            opener, label, start = self._thoughts.opener, self._thoughts.label, text.lstrip()
            if (opener + label).startswith(start) and start != opener + label and not end:
                self._held = text
                return []
            self._may_open = False
            if start.startswith(opener):
                self._thinking, text = "started", start.removeprefix(opener).removeprefix(label)
            elif self._thinking == "may start":
                self._thinking = None
        return self._reasoning(text, end) if self._thinking else self._content(text, end)

    def _reasoning(self, text: str, end: str | None) -> list[Event]:
        thought, closed, rest = min(map(text.partition, self._ends), key=lambda cut: len(cut[0]))
        rest = rest if closed == self._thoughts.closer else closed + rest
        if not (closed or end):
            certain = min(before_partial(text, tag) for tag in self._ends)
            thought, self._held = text[:certain], text[certain:]
        if self._thinking == "may have started":
            self._as_reasoning.append(thought)
            if not closed:
                self._as_content += self._content(thought, end)
                self._thinking = None if end else self._thinking
                return self._as_content if end else []
            thought, self._calls = "".join(self._as_reasoning), self._new_calls()
        events: list[Event] = [Thought(thought)] if thought else []
        if closed:
            self._thinking, self._in_gap, self._newlines_to_drop = None, True, self._reading.gap
            events += self._content(rest, end)
        return events

    def _content(self, text: str, end: str | None) -> list[Event]:
        while self._newlines_to_drop and text:
            self._newlines_to_drop = self._newlines_to_drop - 1 if text[0] == "\n" else 0
            text = text.removeprefix("\n")
        self._in_gap = self._in_gap and not text.strip()
        if self._calls:
            return [*self._calls.push(text, end)]
        return [text] if text else []

    def finish_reason(self, end: str) -> str:
        """The message's, once its last piece has been pushed."""
        return self._calls.finish_reason() if self._calls and end == "stop" else end


def structure_of(reading: Reading) -> Structure | Harmony:
    return Harmony(reading) if reading.thoughts == "harmony" else Structure(reading)
