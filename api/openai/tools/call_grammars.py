"""Grammars for tool calls, and for what may stand in their place or before them."""

import json
from collections.abc import Sequence
from typing import Any

from lockstep.api.engine import LLMEngine
from lockstep.api.openai.tools.rules import (
    Signature,
    any_of,
    grammar,
    literal,
    marker,
    repeated,
    tag,
    text_up_to,
)
from lockstep.api.openai.tools.tagged import tagged_calls
from lockstep.api.reading.rules import ArgumentTypes, Thinking
from lockstep.api.reading.tags import Format, Thoughts
from lockstep.api.request.structured import grammar_of, lark_of
from lockstep.scheduler.constraint import StructuredOutputsParams

GAP = 2
"""The newlines that may stand between the reasoning and a constrained answer."""
_SPACE = r"SPACE: /[ \n]{1,8}/"
_NO_LIST = r"\s*(?:[^\[\s](?s:.*))?"


def _call_rules(signatures: Sequence[Signature]) -> list[str]:
    """Each schema is a grammar of its own, so that its references stay within it."""
    rules = [any_of("call", len(signatures))]
    for index, (name, arguments) in enumerate(signatures):
        head = literal(f'{{"name": {literal(name)}, "arguments": ')
        rules += [f'call_{index}: {head} args_{index} "}}"', f"args_{index}: {lark_of(arguments)}"]
    return rules


def forced_calls(signatures: Sequence[Signature], several: bool) -> StructuredOutputsParams:
    start = 'start: call ("\\n" call)*' if several else "start: call"
    return grammar(start, *_call_rules(signatures))


def _bare_call(signature: Signature, compact: bool) -> StructuredOutputsParams:
    """As one schema, since llguidance cannot tell a literal `{"name"` from the start of JSON."""
    moved = json.dumps(signature.arguments.json).replace(
        '"$ref": "#', '"$ref": "#/properties/parameters'
    )
    arguments: dict[str, Any] = json.loads(moved)
    properties = {"name": {"const": signature.name}, "parameters": arguments}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    options = {"x-guidance": arguments.pop("x-guidance")} if "x-guidance" in arguments else {}
    return StructuredOutputsParams(
        json=schema | {"additionalProperties": False} | options, disable_any_whitespace=compact
    )


def _after_opener(
    signatures: Sequence[Signature], format: Format, several: bool, compact: bool, engine: LLMEngine
) -> list[str]:
    """The rule `calls`: all that follows the first opener, as the model's own format has it."""
    opener = tag(format.opener, engine)

    def listed(item: str, separator: str) -> str:
        return repeated(item, separator, several)

    if format.bare:
        return [
            "calls: " + listed("call", '";" " "?'),
            any_of("call", len(signatures)),
            *(f"call_{i}: {lark_of(_bare_call(s, compact))}" for i, s in enumerate(signatures)),
        ]
    if format.listed:
        items = listed("call", '"," SPACE?')
        return [f'calls: SPACE? "[" SPACE? {items} SPACE? "]"', _SPACE, *_call_rules(signatures)]
    if format.braced:
        return [
            "calls: " + listed(f"call {tag(format.closer, engine)}", opener),
            any_of("call", len(signatures)),
            *(
                f"call_{i}: {literal('call:' + s.name)} args_{i}\nargs_{i}: {lark_of(s.arguments)}"
                for i, s in enumerate(signatures)
            ),
        ]
    if format.name_first:
        between = tag("[ARGS]", engine)
        return [
            f'calls: " "? "[" items "]" | {listed("named", opener)}',
            "items: " + listed("call", '"," " "?'),
            any_of("named", len(signatures)),
            *(
                f"named_{i}: {literal(s.name)} {between}? args_{i}"
                for i, s in enumerate(signatures)
            ),
            *_call_rules(signatures),
        ]
    return [
        "calls: " + listed("closed", f'"\\n"? {opener}'),
        f'closed: "\\n"? call "\\n"? {tag(format.closer, engine)}',
        *_call_rules(signatures),
    ]


def call_rules(
    signatures: Sequence[Signature],
    format: Format,
    several: bool,
    content: StructuredOutputsParams | None,
    engine: LLMEngine,
) -> tuple[list[str], ArgumentTypes]:
    """The rule `calls`, with the types by which its values are read if the format needs them."""
    if not format.tagged:
        compact = bool(content and content.disable_any_whitespace)
        return _after_opener(signatures, format, several, compact, engine), ()
    try:
        calls = tagged_calls(signatures, format, several, engine)
        engine.preparer.grammars.check(grammar_of(grammar("start: calls", *calls.rules)))
    except ValueError:  # A usable schema may have an optional property that nothing fits.
        return tagged_calls(signatures, format, several, engine, as_objects=True)
    return calls


def _opener(format: Format, engine: LLMEngine) -> str:
    first, *others = (tag(opener, engine) for opener in format.openers)
    return f"({' | '.join([first, *others])})" if others else first + "?" * format.bare


def required_calls(rules: list[str], format: Format, engine: LLMEngine) -> StructuredOutputsParams:
    """As `forced_calls`, but in the model's own format."""
    return grammar(f"start: {_opener(format, engine)} calls", *rules)


def optional_calls(
    rules: list[str], format: Format, content: StructuredOutputsParams | None, engine: LLMEngine
) -> StructuredOutputsParams:
    """Calls or else `content`. With no such format, any text may stand before the calls too."""
    opener = _opener(format, engine)
    if content:
        return grammar(f"start: answer | {opener} calls", f"answer: {lark_of(content)}", *rules)
    if format.bare:
        return grammar(rf"start: /\s*[^{{\s](?s:.*)/ | /\s+/? {opener} calls", *rules)
    if format.listed or format.tagged:
        text = _NO_LIST if format.listed else "(?s:.*)"
        start = f"start: /{text}/ | text calls" + r" | /\s+/? calls" * format.listed
        return grammar(start, *text_up_to("text", text, format.openers, engine), *rules)
    if marker(format.opener, engine):
        return grammar(f"start: /(?s:.*)/ ({opener} calls)?", *rules)
    return grammar("start: /(?s:.*)/ | text calls", f"text[lazy]: /(?s:.*)/ {opener}", *rules)


def after_reasoning(
    wanted: StructuredOutputsParams,
    thinking: Thinking,
    tags: Thoughts,
    engine: LLMEngine,
    on_new_line: bool,
) -> StructuredOutputsParams:
    """Leaves the reasoning free, and constrains what follows it. GLM opens it `on_new_line`."""
    thought = f"thought[lazy]: /(?s:.*)/ {literal(tags.closer)}"
    if closer := marker(tags.closer, engine):
        thought = f"thought: /(?s:.*)/ {closer}"
    opener = '"\\n"? ' * on_new_line + tag(tags.opener, engine)
    first = "thought gap" if thinking == "started" else f"({opener} thought gap)?"
    gap = f"gap: /\\n{{0,{GAP}}}/"
    return grammar(f"start: {first} answer", thought, gap, f"answer: {lark_of(wanted)}")
