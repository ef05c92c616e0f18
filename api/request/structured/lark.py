"""Writes each kind of structured output in Lark."""

import json
import re
from dataclasses import replace
from typing import Any

from lockstep.api.request.structured.regex import with_ascii_classes
from lockstep.api.request.structured.schema import enforceable
from lockstep.api.text.tokenizer import check_text
from lockstep.cluster.grammar import Trials, lark_from_gbnf, with_prefill
from lockstep.cluster.grammar.cost import REGEX, STRING_OR_COMMENT
from lockstep.scheduler.constraint import StructuredOutputsParams

LARGEST_GRAMMAR = 256 << 10
"""In characters."""
LONGEST_PREFILL = 16 << 10

_LARK = re.compile(
    r"^[ \t]*(%llguidance\b|!?\??start(\.-?\d+)?[ \t]*(\[[^\]\n]*\][ \t]*)?:(?!:))", re.MULTILINE
)
_IN_LARK = re.compile(rf"{STRING_OR_COMMENT}|({REGEX})([imslux]*)|(%json\s*)")
# Forcing works out all the text that must follow, in each step, and there may be no end to it.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Bounded, since a small model can otherwise write spaces until max_tokens.
_SPACES = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}


def _checked(text: str) -> str:
    if len(text) > LARGEST_GRAMMAR:
        raise ValueError(f"it has {len(text)} characters, and the limit is {LARGEST_GRAMMAR}")
    check_text(text, "it")
    return text


def _schema(wanted: StructuredOutputsParams) -> str:
    schema: Any = {"type": "object"} if wanted.json is None else wanted.json
    schema = json.loads(_checked(schema)) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    spaces: Any = {"whitespace_flexible": False} if wanted.disable_any_whitespace else _SPACES
    return _checked(_written({"x-guidance": spaces} | schema))


def _written(schema: dict[str, Any]) -> str:
    given = _checked(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    schema = enforceable(schema)
    if '"oneOf": [' in given:  # Branches that llguidance cannot tell apart are read as anyOf.
        schema = schema | {"x-guidance": {"coerce_one_of": True} | schema.get("x-guidance", {})}
    return json.dumps(schema, ensure_ascii=False)


def _lark(grammar: str) -> str:
    """Its regular expressions and schemas get the meaning that they would have alone."""
    pieces, copied, at = [], 0, 0
    while found := _IN_LARK.search(grammar, at):
        start, at = found.span()
        if found[1] and "u" not in found[2]:
            new = with_ascii_classes(found[1]) + found[2]
        elif found[3]:
            schema, at = json.JSONDecoder().raw_decode(grammar, at)
            if not isinstance(schema, dict) or json.loads(new := _written(schema)) == schema:
                continue
            new = found[3] + new
        else:
            continue
        pieces += [grammar[copied:start], new]
        copied = at
    return "".join([*pieces, grammar[copied:]])


def _rules(wanted: StructuredOutputsParams) -> str:
    import llguidance

    if wanted.regex is not None:
        regex = llguidance.regex_to_lark(with_ascii_classes(_checked(wanted.regex)), "")
        return f"start: /{regex}/" if wanted.regex else 'start: ""'
    if wanted.choice is not None:
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in wanted.choice)
        return f"start: CHOICE\nCHOICE: {_checked(choices)}"
    if wanted.grammar is not None:
        grammar = _checked(wanted.grammar).removeprefix("\ufeff")
        return _lark(grammar) if _LARK.search(grammar) else lark_from_gbnf(grammar)
    return f"start: %json {_schema(wanted)}"


def grammar_of(wanted: StructuredOutputsParams) -> str:
    try:
        return f"{_rules(wanted)}\n{_OPTIONS}"
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"structured_outputs is not usable: {error!s:.300}") from None


def lark_of(wanted: StructuredOutputsParams) -> str:
    """The same, as the body of a rule in a larger grammar."""
    return f"%lark {{\n{grammar_of(wanted)}\n}}"


def loosened(wanted: StructuredOutputsParams) -> StructuredOutputsParams:
    """A schema in which llguidance passes over whatever else it cannot enforce."""
    assert isinstance(wanted.json, dict)
    return replace(wanted, json=wanted.json | {"x-guidance": _SPACES | {"lenient": True}})


def continuing(
    wanted: StructuredOutputsParams, prefill: str, trials: Trials
) -> StructuredOutputsParams | None:
    """The rest of the format after a prefilled message, if that is a start of it."""
    rest = StructuredOutputsParams(
        grammar=with_prefill(grammar_of(wanted), prefill[:LONGEST_PREFILL])
    )
    if trials.fault(grammar_of(rest)) is not None:
        return None
    if len(prefill) > LONGEST_PREFILL:
        raise ValueError(
            f"continue_final_message has {len(prefill)} characters of the format, "
            f"and the limit is {LONGEST_PREFILL}"
        )
    return rest
