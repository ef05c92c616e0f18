"""Gemma 4's tool calls: `call:name{key:<|"|>text<|"|>,count:3}`, which become JSON as they come.

Keys have no quotes, and strings no escapes. JSON is read too, since a grammar can enforce only it.
"""

import json
import re

from lockstep.api.reading.calls import CallParser, Depth
from lockstep.api.reading.events import CallPiece
from lockstep.api.reading.rules import Reading
from lockstep.api.reading.tagged_calls import LONGEST_WORD, as_json, escaped
from lockstep.api.reading.tags import QUOTE, before_partial

_HEAD = re.compile(r"(?:call)?:\s*([^{<\s][^{<]*?)\s*\{")
_HEAD_SO_FAR = re.compile(r"c|ca|cal|call|(?:call)?:[^{<]*")
_CLOSERS = {"{": "}", "[": "]"}
_SCALARS = ["boolean", "null", "number"]


class BracedCallParser(CallParser):
    def __init__(self, reading: Reading) -> None:
        self._open: list[str] = []  # the brackets
        self._word = ""  # a key or a value without quotes, or what may become a closing quote
        self._at_key = self._comma = False
        super().__init__(reading)

    def _is_open(self) -> bool:
        return (bool(self._open) and not self._muted) or super()._is_open()

    def _write(self, text: str) -> None:
        if text:
            self._emit(CallPiece(len(self._written) - 1, None, ", " * self._comma + text))
            self._comma = False

    def _between(self, character: str) -> None:
        if self._opened and not (self._after_call or self._held) and character in "c:":
            self._read = self._head
            self._head(character)
        else:
            super()._between(character)

    def _head(self, character: str) -> None:
        if (self._held + character).startswith("{"):
            super()._head(character)
            return
        self._held += character
        if found := _HEAD.fullmatch(self._held):
            self._open, self._at_key, self._comma = ["{"], True, False
            self._start(found[1], "{", self._outside_strings)
        elif len(self._held) > LONGEST_WORD or not _HEAD_SO_FAR.fullmatch(self._held):
            self._held = self._held[:-1]
            self._give_up()
            self._read(character)

    def _end_word(self) -> None:
        if word := self._word.strip():
            self._write(
                json.dumps(word, ensure_ascii=False) if self._at_key else as_json(word, _SCALARS)
            )
        self._word = ""

    def _outside_strings(self, character: str) -> None:
        word, closer = (self._word + character).lstrip(), self._format.closer
        if word in (QUOTE, '"'):
            self._word, self._depth = "", Depth()
            self._depth.push('"')
            self._read = self._in_string if word == QUOTE else self._in_json_string
            self._write('"')
        elif word in _CLOSERS:
            self._write(word)
            self._open.append(word)
            self._word, self._at_key = "", word == "{"
        elif character == ":" and self._at_key:
            self._end_word()
            self._write(": ")
            self._at_key = False
        elif character == ",":
            self._end_word()
            self._comma, self._at_key = True, self._open[-1] == "{"
        elif character in "}]":
            self._end_word()
            self._comma = self._at_key = False
            self._write(_CLOSERS[self._open.pop()])
            self._read = self._outside_strings if self._open else self._between
        elif word.endswith(closer):  # The model left out the last brackets.
            self._word = word.removesuffix(closer)
            while self._open:
                self._outside_strings("}")
            self._close()
        else:
            self._word = word

    def _in_string(self, character: str) -> None:
        text = self._word + character
        if text == QUOTE:
            self._word, self._read = "", self._outside_strings
            self._write('"')
        else:
            certain = before_partial(text, QUOTE)
            self._word = text[certain:]
            self._write(escaped(text[:certain]))

    def _in_json_string(self, character: str) -> None:
        self._depth.push(character)
        self._write(character)
        if not self._depth.quoted:
            self._read = self._outside_strings
