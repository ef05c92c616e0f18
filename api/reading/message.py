"""Where a prompt leaves off, and the message that a whole answer makes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from lockstep.api.reading.events import CallPiece, Thought
from lockstep.api.reading.rules import CallFormat, Reading, Thinking
from lockstep.api.reading.structure import structure_of
from lockstep.api.reading.tags import THOUGHTS, Thoughts

_FORMATS_OF_VERSION_1: list[CallFormat | None] = [
    None,
    "hermes",
    "llama3_json",
    "mistral",
    "forced",
]


def _thinking_after(prompt: str, tags: Thoughts) -> Thinking | None:
    """A template may open the reasoning itself, or close it to switch it off."""
    end = prompt.rstrip()
    opened = end.endswith(tags.opener + tags.label.rstrip())
    return None if end.endswith(tags.closer) else "started" if opened else "may start"


def end_of_prompt(
    prompt: str, continued: str, tags: Thoughts | None
) -> tuple[Thinking | None, str]:
    """How far the reasoning is, and the content so far. `continued` is a prefilled message."""
    for tag in (tags.opener + tags.label, tags.closer) if tags else ():
        continued = continued.rpartition(tag)[2]
    words = continued.strip()
    at = found if words and (found := prompt.rfind(words)) >= 0 else len(prompt)
    thinking = _thinking_after(prompt[:at], tags) if tags else None
    return thinking, "" if thinking == "started" else prompt[at:]


class Message(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # each one's name and arguments
    finish_reason: str


def read_message(reading: Reading, text: str, finish_reason: str) -> Message:
    events = (structure := structure_of(reading)).push(text, finish_reason)
    calls: list[tuple[str, str]] = []
    for piece in events:
        if isinstance(piece, CallPiece):
            name, arguments = calls.pop() if piece.name is None else (piece.name, "")
            calls.append((name, arguments + piece.arguments))
    return Message(
        "".join(event.text for event in events if isinstance(event, Thought)),
        "".join(event for event in events if isinstance(event, str)),
        calls,
        structure.finish_reason(finish_reason),
    )


def readings_of_version_1(prompt_end: str) -> Iterator[Reading]:
    """A receipt of version 1 does not record its parsers, so any of these may have been used."""
    thinking = dict.fromkeys([None, _thinking_after(prompt_end, THOUGHTS["think"])])
    for state, tools, parallel in itertools.product(thinking, _FORMATS_OF_VERSION_1, [True, False]):
        yield Reading(rules=1, thinking=state, tools=tools, parallel=parallel)
