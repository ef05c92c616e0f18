"""The tags with which models mark the parts of an answer."""

from dataclasses import dataclass
from enum import Enum, auto

from lockstep.api.reading.rules import CallFormat, Reading, ThoughtFormat

KEY, END_KEY, VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
QUOTE = '<|"|>'
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"


class Part(Enum):
    REASONING = auto()  # with its tags, and the blank space after it
    CONTENT = auto()
    CALL = auto()
    UNDECIDED = auto()  # What follows will show.


@dataclass(frozen=True)
class Thoughts:
    """How a model marks its reasoning."""

    opener: str
    closer: str
    label: str = ""  # It may follow the opener, and is no part of the reasoning.


THOUGHTS: dict[ThoughtFormat, Thoughts] = {
    "think": Thoughts("<think>", "</think>"),
    "gemma4": Thoughts("<|channel>", "<channel|>", "thought\n"),
}


@dataclass(frozen=True)
class Format:
    """How a model writes tool calls."""

    opener: str = ""
    closer: str = ""
    separators: str = ""  # characters around calls
    bare: bool = False  # The answer may start with a call that has no opener.
    name_first: bool = False  # A call may be written name{...} or name[ARGS]{...}.
    short_ids: bool = False  # Its chat templates take only ids of nine letters and digits.
    other_opener: str = ""
    listed: bool = False  # Calls are one JSON list, which needs no opener at the answer's start.
    tagged: bool = False  # A call is a name, and then keys and values between tags.
    forced_as_written: bool = False  # A required call has this form too, and not `forced`.
    xml: bool = False  # A tagged call's tags are Qwen's, and the opener may be left out.
    braced: bool = False  # A call is written call:name{...}, in Gemma's notation or in JSON.

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.other_opener)))


FORMATS: dict[CallFormat, Format] = {
    "hermes": Format("<tool_call>", "</tool_call>"),
    "llama3_json": Format("<|python_tag|>", separators=";,", bare=True),
    "mistral": Format("[TOOL_CALLS]", separators="[],", name_first=True, short_ids=True),
    "granite": Format(
        "<|tool_call|>",
        separators="[,",
        other_opener="<tool_call>",
        listed=True,
        forced_as_written=True,
    ),
    "glm45": Format("<tool_call>", "</tool_call>", tagged=True, forced_as_written=True),
    "qwen3_coder": Format(
        "<tool_call>", "</tool_call>", tagged=True, xml=True, forced_as_written=True
    ),
    "gemma4": Format("<|tool_call>", "<tool_call|>", braced=True, forced_as_written=True),
    "harmony": Format(forced_as_written=True),  # It has no opener: see harmony.py.
    "forced": Format(bare=True),  # what the grammar for a required or named tool allows
}


def tags_of(reading: Reading) -> tuple[str, ...]:
    if reading.thoughts == "harmony":
        return START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN
    thoughts = THOUGHTS[reading.thoughts]
    tags = [thoughts.opener, thoughts.closer] if reading.thinking else []
    if reading.tools:
        format = FORMATS[reading.tools]
        tags += [*format.openers, format.closer, *["[ARGS]", "[CALL_ID]"] * format.name_first]
        if format.xml:
            tags += [FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER]
        elif format.tagged:
            tags += [KEY, END_KEY, VALUE, END_VALUE]
        tags += [QUOTE] * format.braced
    return tuple(filter(None, tags))


def before_partial(text: str, tag: str) -> int:
    """How much of the text cannot be the start of the tag."""
    first = max(0, len(text) - len(tag) + 1)
    return next((i for i in range(first, len(text)) if tag.startswith(text[i:])), len(text))
