"""How an answer is to be read."""

from typing import Literal, TypeAlias

from msgspec import Struct

Thinking: TypeAlias = Literal["may start", "may have started", "started"]
CallFormat: TypeAlias = Literal[
    "hermes",
    "llama3_json",
    "mistral",
    "granite",
    "glm45",
    "qwen3_coder",
    "gemma4",
    "harmony",
    "forced",
]
ThoughtFormat: TypeAlias = Literal["think", "gemma4", "harmony"]
ArgumentTypes: TypeAlias = tuple[tuple[str, tuple[tuple[str, str], ...]], ...]
"""Each tool's name, with each argument's key and its JSON types, which spaces separate."""


class Reading(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """With the sampling parameters, all that decides where an answer stops and how it is split.

    Receipts store it, so a field keeps its name and meaning.
    """

    rules: Literal[1, 2] = 2
    """Under 1, a stop cuts any part of an answer, and never matches a skipped special token."""
    thinking: Thinking | None = None  # where the prompt ends
    tools: CallFormat | None = None
    parallel: bool = True  # If not, only the first call counts.
    names: tuple[str, ...] | None = None  # the only tools whose calls count
    either: bool = False  # The answer is calls or content, as its start shows, and never both.
    prefill: str = ""  # what the prompt has of the content, in which a call may have begun
    gap: int = 0  # So many newlines after the reasoning are no part of the content.
    only_markers: bool = False  # Of the special tokens, the text keeps only the parsers' tags.
    types: ArgumentTypes = ()  # for a form of calls in which a value does not show its type
    required: bool = False  # The answer is only calls, in a parser's own form.
    call_ends_thinking: bool = False  # A call's opener ends the reasoning, as its own tag does.
    thoughts: ThoughtFormat = "think"  # the tags around the reasoning

    @property
    def has_parts(self) -> bool:
        return bool(self.thinking or self.tools or self.thoughts == "harmony")


VERSION_1 = Reading(rules=1)
