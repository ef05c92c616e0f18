"""Decides where a request's stop strings and stop tokens end its answer.

They apply to the content, and under a grammar only where the text that is kept is complete.
One that names a tag or a special token applies in any part.
"""

import functools
from bisect import bisect_left
from collections.abc import Container
from typing import NamedTuple

from lockstep.api.reading.rules import Reading
from lockstep.api.reading.structure import structure_of
from lockstep.api.reading.tags import Part, tags_of
from lockstep.api.text.tokenizer import Tokenizer
from lockstep.scheduler.sampling_params import SamplingParams

_MAY_BE_CONTENT = (Part.CONTENT, Part.UNDECIDED)


class _Search:
    """A character costs about two bisections on average, however many strings nearly match."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._sorted = strings
        self.partial = ""  # the longest end of the text that one of the strings starts with

    def push(self, character: str) -> list[str]:
        """The strings that end here."""
        strings, text = self._sorted, self.partial + character if self._sorted else ""
        while text and not strings[bisect_left(strings, text) % len(strings)].startswith(text):
            text = text[1:]
        self.partial = text
        return [s for s in strings if text.endswith(s)] if text and text.endswith(strings) else []


@functools.lru_cache(32)
def _sort(
    strings: tuple[str, ...], tags: tuple[str, ...], tokenizer: Tokenizer | None
) -> tuple[tuple[str, ...], tuple[str, ...], frozenset[int]]:
    """The strings for the content, those for any part, and the special tokens that they name."""
    joined, named = "\0".join(strings), {}
    if tokenizer:
        spelt = ((token, tokenizer.token_text(token)) for token in tokenizer.special_ids)
        named = {token: text for token, text in spelt if text and text in joined}
    anywhere = {s for s in strings if any(mark in s for mark in (*tags, *named.values()))}
    return tuple(sorted({*strings} - anywhere)), tuple(sorted(anywhere)), frozenset(named)


class Stop(NamedTuple):
    reason: str | int
    start: int  # Offsets count the characters that were pushed.
    end: int


def engine_stops(params: SamplingParams, reading: Reading, has_grammar: bool) -> bool:
    """Whether a stop depends on where it is, so that a driver must leave it to `Stops`."""
    structured = has_grammar or reading.has_parts
    return bool(reading.rules > 1 and structured and (params.stop or params.stop_token_ids))


class Stops:
    """For one answer. `tokens` are the stop tokens that the driver leaves to it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        reading: Reading,
        tokens: Container[int],
        has_grammar: bool,
    ) -> None:
        current = reading.rules > 1
        self._tokenizer, self._strings = tokenizer, tuple(params.stop or ())
        self._tokens, self._keeps = tokens, params.include_stop_str_in_output
        self._tags = tags_of(reading) if current else ()
        content, anywhere, self.named = _sort(
            self._strings, self._tags, tokenizer if current else None
        )
        self._content, self._anywhere = _Search(content), _Search(anywhere)
        parsed = current and reading.has_parts
        self._structure = structure_of(reading) if parsed else None
        self.complete: set[int] | None = set() if current and has_grammar else None
        """The offsets at which the grammar is complete. They are added before their text."""
        self.length = 0
        self._tentative: Stop | None = None  # in text that may yet prove not to be content

    def cut(self, stop: Stop) -> int:
        return stop.end if self._keeps else stop.start

    @property
    def certain(self) -> int:
        """How much of the text no stop can take away."""
        end = self.length - max(len(self._content.partial), len(self._anywhere.partial))
        return min(end, self._tentative.start) if self._tentative else end

    def _usable(self, stop: Stop) -> bool:
        return self.complete is None or self.cut(stop) in self.complete

    def _first(self, strings: list[str]) -> Stop | None:
        ordered = sorted(strings, key=self._strings.index)
        stops = (Stop(string, self.length - len(string), self.length) for string in ordered)
        return next(filter(self._usable, stops), None)

    def _part(self) -> Part:
        return self._structure.part if self._structure else Part.CONTENT

    def _character(self, character: str, may_stop: bool, hidden: bool) -> Stop | None:
        self.length += 1
        if self._structure and not hidden:
            self._structure.push(character)
        part, anywhere, in_content = self._part(), self._anywhere.push(character), []
        if part in _MAY_BE_CONTENT and not hidden:
            in_content = self._content.push(character)
        elif part is Part.CALL and character.isspace():
            self._content.push(character)  # A stop may begin in the blank space after a call.
        else:
            self._content.partial = ""
        if part not in _MAY_BE_CONTENT:
            self._tentative = None
        elif part is Part.CONTENT and self._tentative:
            return self._tentative
        if not (may_stop and (anywhere or in_content)):
            return None
        if part is Part.CONTENT:
            return self._first(anywhere + in_content)
        self._tentative = self._tentative or self._first(in_content)
        return self._first(anywhere)

    def push(self, token: int, text: str, may_stop: bool, hidden: bool) -> Stop | None:
        """`hidden` text is a special token's, which the answer's text leaves out."""
        own = Stop(token, self.length, self.length + len(text))
        stops_here = may_stop and token in self._tokens and self._usable(own)
        strings_count = may_stop and (self._keeps or not stops_here)
        parts = {self._part()} if hidden or not text else set()
        for character in text:
            if stop := self._character(character, strings_count, hidden):
                return stop
            if stops_here:
                parts.add(self._part())
        if stops_here:
            anywhere = token in self._tokenizer.special_ids or text in self._tags
            if anywhere or (self._part() is Part.CONTENT and Part.CALL not in parts):
                return own
            if parts.issubset(_MAY_BE_CONTENT):
                self._tentative = self._tentative or own
        return None

    def finish(self) -> Stop | None:
        """The answer's end may show that undecided text was content."""
        if self._structure and self._tentative:
            self._structure.push("", "stop")
        return self._tentative if self._part() is Part.CONTENT else None
