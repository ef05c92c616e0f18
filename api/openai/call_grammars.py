"""Grammars for tool calls, and for what may stand in their place or before them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from lockstep.api.engine import LLMEngine
from lockstep.api.reading.rules import Thinking
from lockstep.api.reading.tags import CLOSE, OPEN, Format
from lockstep.api.request.structured import lark_of
from lockstep.scheduler.constraint import StructuredOutputsParams

GAP = 2
"""The newlines that may stand between the reasoning and a constrained answer."""


class Signature(NamedTuple):
    name: str
    arguments: StructuredOutputsParams


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _marker(tag: str, engine: LLMEngine) -> str | None:
    """A grammar can name a special token only by its id."""
    ids = engine.text.encode(tag)
    return f"<[{ids[0]}]>" if len(ids) == 1 and engine.preparer.grammars.is_marker(ids[0]) else None


def _tag(tag: str, engine: LLMEngine) -> str:
    return _marker(tag, engine) or _literal(tag)


def _grammar(*rules: str) -> StructuredOutputsParams:
    return StructuredOutputsParams(grammar="\n".join(rules))


def _any_of(rule: str, count: int) -> str:
    return f"{rule}: " + " | ".join(f"{rule}_{index}" for index in range(count))


def _call_rules(signatures: Sequence[Signature]) -> list[str]:
    """Each schema is a grammar of its own, so that its references stay within it."""
    rules = [_any_of("call", len(signatures))]
    for index, (name, arguments) in enumerate(signatures):
        head = _literal(f'{{"name": {_literal(name)}, "arguments": ')
        rules += [f'call_{index}: {head} args_{index} "}}"', f"args_{index}: {lark_of(arguments)}"]
    return rules


def forced_calls(signatures: Sequence[Signature], several: bool) -> StructuredOutputsParams:
    start = 'start: call ("\\n" call)*' if several else "start: call"
    return _grammar(start, *_call_rules(signatures))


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
    opener = _tag(format.opener, engine)

    def listed(item: str, separator: str) -> str:
        return f"{item} ({separator} {item})*" if several else item

    if format.bare:
        return [
            "calls: " + listed("call", '";" " "?'),
            _any_of("call", len(signatures)),
            *(f"call_{i}: {lark_of(_bare_call(s, compact))}" for i, s in enumerate(signatures)),
        ]
    if format.name_first:
        between = _tag("[ARGS]", engine)
        return [
            f'calls: " "? "[" items "]" | {listed("named", opener)}',
            "items: " + listed("call", '"," " "?'),
            _any_of("named", len(signatures)),
            *(
                f"named_{i}: {_literal(s.name)} {between}? args_{i}"
                for i, s in enumerate(signatures)
            ),
            *_call_rules(signatures),
        ]
    return [
        "calls: " + listed("closed", f'"\\n"? {opener}'),
        f'closed: "\\n"? call "\\n"? {_tag(format.closer, engine)}',
        *_call_rules(signatures),
    ]


def optional_calls(
    signatures: Sequence[Signature],
    format: Format,
    several: bool,
    content: StructuredOutputsParams | None,
    engine: LLMEngine,
) -> StructuredOutputsParams:
    """Calls or else `content`. With no such format, any text may stand before the calls too."""
    compact = bool(content and content.disable_any_whitespace)
    rules = _after_opener(signatures, format, several, compact, engine)
    opener = _tag(format.opener, engine) + "?" * format.bare
    if content:
        return _grammar(f"start: answer | {opener} calls", f"answer: {lark_of(content)}", *rules)
    if format.bare:
        return _grammar(rf"start: /\s*[^{{\s](?s:.*)/ | /\s+/? {opener} calls", *rules)
    if _marker(format.opener, engine):
        return _grammar(f"start: /(?s:.*)/ ({opener} calls)?", *rules)
    return _grammar("start: /(?s:.*)/ | text calls", f"text[lazy]: /(?s:.*)/ {opener}", *rules)


def after_reasoning(
    wanted: StructuredOutputsParams, thinking: Thinking, engine: LLMEngine
) -> StructuredOutputsParams:
    """Leaves the reasoning free, and constrains what follows it."""
    thought = f"thought[lazy]: /(?s:.*)/ {_literal(CLOSE)}"
    if closer := _marker(CLOSE, engine):
        thought = f"thought: /(?s:.*)/ {closer}"
    first = "thought gap" if thinking == "started" else f"({_tag(OPEN, engine)} thought gap)?"
    gap = f"gap: /\\n{{0,{GAP}}}/"
    return _grammar(f"start: {first} answer", thought, gap, f"answer: {lark_of(wanted)}")
