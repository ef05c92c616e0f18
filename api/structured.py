"""Turns what `structured_outputs` asks for into a grammar of llguidance's."""

import json
from typing import Any

from lockstep.api.tokenizer import check_text
from lockstep.scheduler.constraint import StructuredOutputsParams

LARGEST_GRAMMAR = 256 << 10
"""In characters. With llguidance's own limits, this bounds the time that compiling takes."""


def grammar_of(wanted: StructuredOutputsParams) -> str:
    import llguidance

    source: Any = wanted.json if wanted.json is not None else {"type": "object"}
    source = next(s for s in (wanted.regex, wanted.grammar, wanted.choice, source) if s is not None)
    try:
        text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
        if len(text) > LARGEST_GRAMMAR:
            raise ValueError(f"it has {len(text)} characters, and the limit is {LARGEST_GRAMMAR}")
        check_text(text, "it")
        if wanted.regex is not None:
            return llguidance.LLMatcher.grammar_from_regex(text)
        if wanted.choice is not None:
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in wanted.choice)
            return llguidance.LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
        if wanted.grammar is not None:
            return llguidance.grammar_from("grammar", text)
        # Bounded, since a small model can otherwise write spaces until max_tokens.
        spaces: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
        if wanted.disable_any_whitespace:
            spaces = {"whitespace_flexible": False}
        return llguidance.LLMatcher.grammar_from_json_schema(text, defaults=spaces)
    except Exception as error:  # llguidance's GBNF reader raises plain exceptions.
        raise ValueError(f"structured_outputs is not usable: {error!s:.300}") from None


def lark_of(wanted: StructuredOutputsParams) -> str:
    """The same, as the body of a rule in a larger Lark grammar."""
    grammar = grammar_of(wanted)
    if grammar.lstrip().startswith("{"):
        [only] = json.loads(grammar)["grammars"]
        if only.get("json_schema") is not None:
            return f"%json {json.dumps(only['json_schema'], ensure_ascii=False)}"
        grammar = only["lark_grammar"]
    return f"%lark {{\n{grammar}\n}}"
