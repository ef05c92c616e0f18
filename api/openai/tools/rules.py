"""The pieces of Lark that grammars for tool calls are made of."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from lockstep.api.engine import LLMEngine
from lockstep.scheduler.constraint import StructuredOutputsParams


class Signature(NamedTuple):
    name: str
    arguments: StructuredOutputsParams


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def marker(text: str, engine: LLMEngine) -> str | None:
    """A grammar can name a special token only by its id."""
    ids = engine.text.encode(text)
    return f"<[{ids[0]}]>" if len(ids) == 1 and engine.preparer.grammars.is_marker(ids[0]) else None


def tag(text: str, engine: LLMEngine) -> str:
    return marker(text, engine) or literal(text)


def grammar(*rules: str) -> StructuredOutputsParams:
    return StructuredOutputsParams(grammar="\n".join(rules))


def any_of(rule: str, count: int) -> str:
    return f"{rule}: " + " | ".join(f"{rule}_{index}" for index in range(count))


def repeated(item: str, separator: str, several: bool) -> str:
    return f"{item} ({separator} {item})*" if several else item


def text_up_to(rule: str, regex: str, tags: Sequence[str], engine: LLMEngine) -> list[str]:
    """Text and the first of the tags, whether that comes as a special token or is spelt out."""
    markers = [f"/{regex}/ {found}" for text in tags if (found := marker(text, engine))]
    return [
        f"{rule}: " + " | ".join([f"{rule}_spelt", *markers]),
        f"{rule}_spelt[lazy]: /{regex}/ ({' | '.join(map(literal, tags))})",
    ]
