"""GLM's tool calls: a name, and then each argument's key and value between tags.

A string is written without quotes, so only the tool's schema can tell "1" from 1.
"""

import json
import re
from collections.abc import Callable
from typing import NoReturn

from lockstep.api.reading.calls import CallParser, Depth
from lockstep.api.reading.events import CallPiece
from lockstep.api.reading.rules import Reading
from lockstep.api.reading.tags import END_KEY, END_VALUE, KEY, VALUE, before_partial

QUOTED = "json"
"""In place of an argument's types: a grammar makes its value JSON, with quotes if it is text."""
LONGEST_WORD = 1024
"""The most characters between two tags, other than a value's."""

_USUAL_NAME = re.compile(r"[\w.-]+\s*")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: object) -> str:
    """As JSON Schema names it."""
    return _TYPES[type(value)]


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def as_json(text: str, types: list[str]) -> str:
    """A value that fits none of its types is passed on, for the caller to judge."""
    written = text.strip(" \t\r\n")
    if types == [QUOTED]:
        return written
    if types and "string" not in types:
        written = _PYTHON.get(written, written)
    try:
        found = type_of(json.loads(written, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return f'"{escaped(text)}"'
    if types and "string" not in types:
        return written
    fits = not types or found in types or (found == "integer" and "number" in types)
    return written if fits and found != "string" else f'"{escaped(text)}"'


class TaggedCallParser(CallParser):
    """A call counts from its first value, or from its end if it has none.

    If the tags go wrong after that, its arguments are left unclosed and the rest is text.
    """

    _value_ends: tuple[str, ...] = (END_VALUE,)

    def __init__(self, reading: Reading) -> None:
        self._tools = dict(reading.types)
        self._name = self._key = ""
        self._in_call = False
        self._expected: tuple[str, ...] = ()  # the tags that may come next
        self._since = 0  # where in the held text the last tag ends
        self._keys: dict[str, str] = {}  # the types of the current tool's arguments
        self._types: list[str] = []  # of the current value
        self._value: list[str] = []  # one that may not be a string, until it is whole
        self._partial = ""  # what may become the tag that ends the value
        super().__init__(reading)

    def _is_open(self) -> bool:
        return (self._in_call and not self._muted) or super()._is_open()

    def _write(self, arguments: str) -> None:
        if arguments:
            self._emit(CallPiece(len(self._written) - 1, None, arguments))

    def _expect(self, *tags: str) -> None:
        self._read, self._expected, self._since = self._tags, tags, len(self._held)

    def _between(self, character: str) -> None:
        opened = self._opened and not (self._after_call or self._held)
        if opened and not (character.isspace() or character in "<{"):
            self._expect(KEY, self._format.closer)
            self._tags(character)
        else:
            super()._between(character)

    def _reads_name(self) -> bool:
        return KEY in self._expected and not self._in_call

    def _may_precede_tag(self, words: str, whole: bool) -> bool:
        if not self._reads_name():
            return END_KEY in self._expected or not words.strip()
        if _USUAL_NAME.fullmatch(words) or words.rstrip() in self._tools:
            return True
        return not whole and any(name.startswith(words) for name in self._tools)

    def _tags(self, character: str) -> None:
        """Reads all of a call but its values."""
        if character == "{" and self._reads_name() and self._held.rstrip() in self._tools:
            self._start_json(self._held.rstrip())
            return
        self._held += character
        words, bracket, rest = self._held[self._since :].partition("<")
        tag = bracket + rest
        if (
            len(words) > LONGEST_WORD
            or not any(expected.startswith(tag) for expected in self._expected)
            or not self._may_precede_tag(words, whole=bool(tag))
        ):
            self._read_again_as_text()
        elif tag in self._expected:
            self._take(words.strip(), tag)

    def _start_json(self, name: str) -> None:
        self._depth, self._outside = Depth(), 0
        self._depth.push("{")
        self._start(name, "{", self._arguments)

    def _read_again_as_text(self) -> None:
        """The next call's opener may have begun in it."""
        held, self._held, self._in_call = self._held, "", False
        self._give_up()
        for character in held:
            self._read(character)

    def _take(self, words: str, tag: str) -> None:
        if self._reads_name():
            self._name, self._keys = words, dict(self._tools.get(words, ()))
        if tag == KEY:
            self._expect(END_KEY)
        elif tag == END_KEY:
            self._key = words
            self._expect(VALUE)
        elif tag == VALUE:
            self._begin_value(self._key, self._in_value)
        else:
            self._end_call(tag)

    def _begin_value(self, key: str, then: Callable[[str], None]) -> None:
        self._types, self._depth = self._keys.get(key, "").split(), Depth()
        head = f'"{escaped(key)}": ' + '"' * (self._types == ["string"])
        self._add(f", {head}" if self._in_call else "{" + head, then)
        self._in_call = True

    def _end_call(self, tag: str) -> None:
        self._add("}" if self._in_call else "{}", self._between)
        self._in_call = False
        for character in tag:  # a closer, or the next call's opener
            self._read(character)

    def _add(self, arguments: str, then: Callable[[str], None]) -> None:
        if self._in_call:
            self._write(arguments)
            self._drop_markup()
            self._read = then
        else:
            self._start(self._name, arguments, then)

    def _in_value(self, character: str) -> None:
        if self._types == [QUOTED]:
            self._depth.push(character)
        text = self._partial + character
        certain = len(text)
        for tag in () if self._depth.quoted else self._value_ends:
            certain = min(certain, before_partial(text, tag))
        if text in self._value_ends:
            whole, self._value, self._partial = "".join(self._value), [], ""
            self._write('"' if self._types == ["string"] else as_json(whole, self._types))
            self._expect(KEY, self._format.closer, self._format.opener)
            return
        self._partial = text[certain:]
        if self._types == ["string"]:
            self._write(escaped(text[:certain]))
        else:
            self._value.append(text[:certain])

    def _end(self, end: str) -> None:
        if self._read == self._in_value:
            rest = "".join(self._value) + self._partial * (end == "stop")
            self._write(escaped(rest) if self._types == ["string"] else rest)
            return
        closer = self._format.closer
        if end == "stop" and self._read == self._tags and closer in self._expected:
            words, bracket, rest = self._held[self._since :].partition("<")
            known = self._in_call or words.strip() in self._tools
            if known and closer.startswith(bracket + rest):
                self._take(words.strip(), closer)  # A stop may have taken it away.
        super()._end(end)
