"""Splits a model's reasoning, between <think> and </think>, from its answer."""

from typing import Literal, TypeAlias

OPEN, CLOSE = "<think>", "</think>"

Thinking: TypeAlias = Literal["may start", "started"]


def thinking_after(prompt: str) -> Thinking | None:
    """A template may open the reasoning itself, or close it to switch it off."""
    end = prompt.rstrip()
    return None if end.endswith(CLOSE) else "started" if end.endswith(OPEN) else "may start"


def before_partial(text: str, marker: str) -> int:
    """How much of the text cannot be the start of the marker."""
    first = max(0, len(text) - len(marker) + 1)
    return next((i for i in range(first, len(text)) if marker.startswith(text[i:])), len(text))


class ReasoningParser:
    """However a text is cut into pieces, what comes out joins to the same."""

    def __init__(self, thinking: Thinking | None) -> None:
        self._state, self._held = thinking, ""

    def push(self, piece: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held = self._held + piece, ""
        if self._state == "may start":
            if (start := text.lstrip()).startswith(OPEN):
                self._state, text = "started", start.removeprefix(OPEN)
            elif OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._state = None
        if self._state is None:
            return "", text
        reasoning, closed, answer = text.partition(CLOSE)
        if closed:
            self._state = None
            return reasoning, answer
        certain = len(text) if last else before_partial(text, CLOSE)
        self._held = text[certain:]
        return text[:certain], ""
