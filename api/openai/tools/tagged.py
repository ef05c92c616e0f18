"""The grammar of GLM's and Qwen 3.5's calls, and the types by which their values are read.

A value is written as the model's template has it, but a string with rules of its own is in quotes,
since those can be enforced only on JSON. Arguments that are more than a list of properties are one
JSON object after the name.
"""

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lockstep.api.engine import LLMEngine
from lockstep.api.openai.errors import ApiError
from lockstep.api.openai.requests import Function
from lockstep.api.openai.tools.argument_types import argument_types
from lockstep.api.openai.tools.rules import Signature, any_of, literal, repeated, tag, text_up_to
from lockstep.api.reading.rules import ArgumentTypes, CallFormat
from lockstep.api.reading.tagged_calls import QUOTED
from lockstep.api.reading.tags import (
    END_FUNCTION,
    END_KEY,
    END_PARAMETER,
    END_VALUE,
    FORMATS,
    FUNCTION,
    KEY,
    PARAMETER,
    VALUE,
    Format,
)
from lockstep.api.request.structured import LARGEST_GRAMMAR, lark_of, referred
from lockstep.scheduler.constraint import StructuredOutputsParams

_WORD = re.compile(r"(?!\s)[^<{]{1,256}(?<!\s)")  # what can be read back as a name or a key
_XML_WORD = re.compile(r"(?!\s)[^<>\n]{1,256}(?<!\s)")
_ANNOTATIONS = {"$comment", "$schema", "default", "deprecated", "description", "examples", "title"}
_SHARED = ("$defs", "definitions", "x-guidance")
_OF_A_LIST = {"type", "properties", "required", "additionalProperties", *_SHARED, *_ANNOTATIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')
_MOST_PROPERTIES = 256  # among all the tools, since each may be a grammar of its own


class TaggedCalls(NamedTuple):
    rules: list[str]  # `calls` is all that follows the first opener
    types: ArgumentTypes


def free_types(functions: Sequence[Function], parser: CallFormat) -> ArgumentTypes:
    """For calls that no grammar holds. It refuses tools whose calls could not be read."""
    types: dict[str, tuple[tuple[str, str], ...]] = {}
    word, signs = (_XML_WORD, "<, > or a newline") if FORMATS[parser].xml else (_WORD, "< or {")
    for function in functions:
        if not word.fullmatch(function.name):
            raise ApiError(
                f"{parser} cannot read calls of the tool {function.name!r:.80}: "
                f"a name may not have {signs}, or blank space at an end",
                "tools",
            )
        types.setdefault(function.name, tuple(argument_types(function.parameters or {}).items()))
    if (size := len(json.dumps(types, ensure_ascii=False))) > LARGEST_GRAMMAR:
        raise ApiError(
            f"the names and types of the tools' arguments have {size} characters, "
            f"and the limit is {LARGEST_GRAMMAR}",
            "tools",
        )
    return tuple(types.items())


def _listed_properties(schema: Any, word: re.Pattern[str]) -> dict[str, Any] | None:
    """Its properties, if a call that has the required ones and no others fits it."""
    if schema == {"const": {}}:
        return {}
    properties, others = schema.get("properties", {}), schema.get("additionalProperties")
    listed = (
        schema.keys() <= _OF_A_LIST
        and isinstance(properties, dict)
        and isinstance(required := schema.get("required", []), list)
        and (others is False or (others is None and properties))
        and all(word.fullmatch(key) and isinstance(of, dict) for key, of in properties.items())
        and all(isinstance(key, str) and key in properties for key in required)
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    )
    return properties if listed else None


def _unquoted(node: dict[str, Any], root: dict[str, Any], end: str) -> str | None:
    """The rule for any string, or for one of some strings, with the tag that ends it."""
    if node.keys() - _ANNOTATIONS == {"$ref"}:
        node = target if isinstance(target := referred(root, node["$ref"]), dict) else {}
    keywords, words = node.keys() - _ANNOTATIONS - {"type"}, node.get("enum")
    if not keywords and node.get("type") == "string":
        return "string"
    if keywords != {"enum"} or node.get("type", "string") != "string" or not words:
        return None
    if isinstance(words, list) and all(
        isinstance(word, str) and word and "<" not in word for word in words
    ):
        return f"({' | '.join(map(literal, words))}) {end}"
    return None


def _as_json(node: dict[str, Any], root: dict[str, Any]) -> str:
    needed = _SHARED if '"$ref"' in json.dumps(node) else ("x-guidance",)
    return lark_of(StructuredOutputsParams(json=node | {k: root[k] for k in needed if k in root}))


class _Notation:
    """The Lark for each part of a call."""

    def __init__(self, format: Format, engine: LLMEngine) -> None:
        self._xml, self._tag = format.xml, partial(tag, engine=engine)
        self.opener, self.closer = self._tag(format.opener), self._tag(format.closer)
        self.word, self.string_end = _WORD, END_VALUE
        self.end_value, self.end_call = self._tag(END_VALUE), '"\\n"?'
        if format.xml:
            self.word, self.string_end = _XML_WORD, END_PARAMETER
            self.end_value = literal(f"\n{END_PARAMETER}")
            self.end_call = literal(f"\n{END_FUNCTION}\n")

    def name(self, name: str) -> str:
        return literal(f"\n{FUNCTION}{name}>" if self._xml else name)

    def key(self, key: str) -> str:
        if self._xml:
            return literal(f"\n{PARAMETER}{key}>\n")
        first, second, third = map(self._tag, (KEY, END_KEY, VALUE))
        return f'"\\n"? {first} {literal(key)} {second} "\\n"? {third}'


def tagged_calls(
    signatures: Sequence[Signature],
    format: Format,
    several: bool,
    engine: LLMEngine,
    as_objects: bool = False,
) -> TaggedCalls:
    written = _Notation(format, engine)
    closed, end_value = f"call {written.end_call} {written.closer}", written.end_value
    rules = [
        "calls: " + repeated(closed, f'"\\n"? {written.opener}', several),
        any_of("call", len(signatures)),
        *text_up_to("string", "(?s:.*)", [written.string_end], engine),
    ]
    types: dict[str, tuple[tuple[str, str], ...]] = {}
    room = _MOST_PROPERTIES
    for index, (name, arguments) in enumerate(signatures):
        root: Any = arguments.json
        # Of two tools with one name, only one can have its types recorded.
        properties = None if as_objects or name in types else _listed_properties(root, written.word)
        parts, kinds = [written.name(name)], []
        if properties is None or len(properties) > room:
            properties, parts = {}, [*parts, f'"\\n"? args_{index}']
            rules.append(f"args_{index}: {lark_of(arguments)}")
        room -= len(properties)
        for at, (key, node) in enumerate(properties.items()):
            value = _unquoted(node, root, end_value)
            kinds.append((key, "string" if value else QUOTED))
            if value is None:
                rules.append(f"value_{index}_{at}: {_as_json(node, root)}")
                value = f"value_{index}_{at} {end_value}"
            pair = f"{written.key(key)} {value}"
            parts.append(pair if key in root.get("required", ()) else f"({pair})?")
            if sum(map(len, rules + parts)) > LARGEST_GRAMMAR // 2:  # Each may copy the $defs.
                return tagged_calls(signatures, format, several, engine, as_objects=True)
        rules.append(f"call_{index}: {' '.join(parts)}")
        types.setdefault(name, tuple(kinds))
    return TaggedCalls(rules, tuple(types.items()))
