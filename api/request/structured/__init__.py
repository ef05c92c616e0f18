"""Turns what `structured_outputs` asks for into a Lark grammar of llguidance's."""

from lockstep.api.request.structured.lark import (
    LARGEST_GRAMMAR,
    LONGEST_PREFILL,
    continuing,
    grammar_of,
    lark_of,
    loosened,
)
from lockstep.api.request.structured.schema import enforceable, referred

__all__ = [
    "LARGEST_GRAMMAR",
    "LONGEST_PREFILL",
    "continuing",
    "enforceable",
    "grammar_of",
    "lark_of",
    "loosened",
    "referred",
]
