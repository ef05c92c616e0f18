"""Turns what `structured_outputs` asks for into a Lark grammar of llguidance's."""

import functools
import json
import re
from typing import Any

from lockstep.api.tokenizer import check_text
from lockstep.cluster.grammar_trial import Trials
from lockstep.scheduler.constraint import StructuredOutputsParams

LARGEST_GRAMMAR = 256 << 10
"""In characters."""

_LARK = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:(?!:))", re.MULTILINE)
# Forcing works out all the text that must follow, in each step, and there may be no end to it.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Bounded, since a small model can otherwise write spaces until max_tokens.
_SPACES = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}

_from_gbnf = functools.lru_cache(16)(Trials(None).translate)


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
    return _checked(
        json.dumps({"x-guidance": spaces} | schema, ensure_ascii=False, allow_nan=False)
    )


def _rules(wanted: StructuredOutputsParams) -> str:
    import llguidance

    if wanted.regex is not None:
        regex = json.loads(llguidance.LLMatcher.grammar_from_regex(_checked(wanted.regex)))
        return str(regex["grammars"][0]["lark_grammar"]) if wanted.regex else 'start: ""'
    if wanted.choice is not None:
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in wanted.choice)
        return f"start: CHOICE\nCHOICE: {_checked(choices)}"
    if wanted.grammar is not None:
        grammar = _checked(wanted.grammar)
        return grammar if _LARK.search(grammar) else _from_gbnf(grammar)
    return f"start: %json {_schema(wanted)}"


def grammar_of(wanted: StructuredOutputsParams) -> str:
    try:
        return f"{_rules(wanted)}\n{_OPTIONS}"
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"structured_outputs is not usable: {error!s:.300}") from None


def lark_of(wanted: StructuredOutputsParams) -> str:
    """The same, as the body of a rule in a larger grammar."""
    return f"%lark {{\n{grammar_of(wanted)}\n}}"
