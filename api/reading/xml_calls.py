"""The tool calls of Qwen 3.5 and Qwen3-Coder. As in GLM's, only the schema can tell "1" from 1.

<function=name>
<parameter=key>
value
</parameter>
</function>
"""

import re

from lockstep.api.reading.calls import CallParser
from lockstep.api.reading.tagged_calls import LONGEST_WORD, TaggedCallParser
from lockstep.api.reading.tags import END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER

_WORD = re.compile(r"([^<>\n]*)(>?)")


class XmlCallParser(TaggedCallParser):
    _value_ends = f"\n{END_PARAMETER}", END_PARAMETER

    def _between(self, character: str) -> None:
        text = self._held + character
        if not self._held and self._markup.endswith(FUNCTION):
            self._read = self._in_name
            self._in_name(character)
        elif self._after_call and END_FUNCTION.startswith(text):
            self._held = "" if text == END_FUNCTION else text
        else:
            CallParser._between(self, character)

    def _in_name(self, character: str) -> None:
        self._held += character
        found = _WORD.fullmatch(self._held)
        if not found or len(self._held) > LONGEST_WORD or (found[2] and not found[1].strip()):
            self._read_again_as_text()
        elif found[2]:
            self._name = found[1].strip()
            self._keys = dict(self._tools.get(self._name, ()))
            self._expect()

    def _tags(self, character: str) -> None:
        self._held += character
        rest = self._held[self._since :].lstrip()
        ends = END_FUNCTION, self._format.closer
        key = _WORD.fullmatch(rest, len(PARAMETER)) if rest.startswith(PARAMETER) else None
        if rest == "{" and not self._in_call:
            self._start_json(self._name)
        elif rest in ends:
            self._end_call(rest)
        elif key and key[2]:
            self._begin_value(key[1].strip(), self._value_start)
        elif len(self._held) - self._since > LONGEST_WORD or not (
            key or any(tag.startswith(rest) for tag in (PARAMETER, *ends))
        ):
            self._read_again_as_text()

    def _value_start(self, character: str) -> None:
        self._read = self._in_value
        if character != "\n":
            self._in_value(character)

    def _end(self, end: str) -> None:
        if end == "stop" and self._read == self._tags:  # A stop may have taken its end away.
            rest = self._held[self._since :].lstrip()
            if END_FUNCTION.startswith(rest) and (self._in_call or self._name in self._tools):
                self._end_call(END_FUNCTION)
        if self._read == self._in_value:
            super()._end(end)
        else:
            CallParser._end(self, end)
