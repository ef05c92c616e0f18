"""The pieces that an answer is read into."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias


class Thought(NamedTuple):
    text: str


class CallPiece(NamedTuple):
    """The start of a call, which has its name, or more of its arguments."""

    position: int
    name: str | None
    arguments: str


Event: TypeAlias = Thought | str | CallPiece
"""A piece of the reasoning, of the content, or of a call."""


def text_of(event: Event) -> str:
    return event if isinstance(event, str) else event[-1]


def _owner(event: Event) -> object:
    return event.position if isinstance(event, CallPiece) else type(event)


def joined(events: Iterable[Event]) -> list[Event]:
    """With each run of the same reasoning, content or call made one."""
    runs: list[Event] = []
    for _, (first, *others) in itertools.groupby(events, _owner):
        text = "".join(map(text_of, (first, *others)))
        if isinstance(first, CallPiece):
            runs.append(first._replace(arguments=text))
        else:
            runs.append(Thought(text) if isinstance(first, Thought) else text)
    return runs
