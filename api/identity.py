"""What reaches an answer besides the request and the model that the fingerprint names.

Two answers to one request are the same if their fingerprints and identities are.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import TYPE_CHECKING, Any

from lockstep.cluster.model import grammar_engine

if TYPE_CHECKING:
    from lockstep.api.engine import LLMEngine
    from lockstep.api.openai import Options

RULES = 2
"""Goes up when the same tokens are stopped, or split into reasoning and calls, in another way."""

PART_NAMES = {
    "tokenizer": "the tokenizer",
    "chat_template": "the chat template",
    "generation_config": "the generation config",
    "max_model_len": "max_model_len",
    "parsers": "the parsers",
    "grammar_engine": "the grammar engine",
}
_SHOWN_DIGITS = 16


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True, slots=True)
class AnswerIdentity:
    """docs/receipts.md says what each part covers."""

    tokenizer: str
    chat_template: str
    generation_config: str
    max_model_len: int
    parsers: str
    grammar_engine: str

    def as_dict(self) -> dict[str, Any]:
        return {part: getattr(self, part) for part in PART_NAMES}

    def differences(self, other: Mapping[str, Any]) -> dict[str, str]:
        """For each part that `other` has otherwise, words that name it with both values."""
        return {
            part: f"{PART_NAMES[part]} ({other.get(part)!a:.80} there, {own!a} here)"
            for part, own in self.as_dict().items()
            if other.get(part) != own
        }


def _parsers(options: "Options | None") -> str:
    words = [f"v{RULES}"]
    if options and options.reasoning_parser:
        words.append(f"reasoning={options.reasoning_parser}")
    if options and options.tool_call_parser:
        words.append(f"tools={options.tool_call_parser}")
    if options and options.enable_auto_tool_choice:
        words.append("auto")
    return " ".join(words)


class _Template:
    def __init__(self, text: object, content_format: str) -> None:
        text = text if content_format == "auto" else [text, content_format]
        self._digest, self._reads_clock = digest(text), "strftime_now" in str(text)

    def part(self, day: datetime | str | None, **inputs: object) -> str:
        """It covers whatever the template is given besides the request."""
        if self._reads_clock:
            inputs["date"] = str(day or date.today())[:10]
        inputs = {name: value for name, value in inputs.items() if value}
        return (digest([self._digest, repr(inputs)]) if inputs else self._digest)[:_SHOWN_DIGITS]


def on_one_day(
    render: Callable[[], str], identify: Callable[[], AnswerIdentity]
) -> tuple[str, AnswerIdentity]:
    """A prompt and its identity. Both may read the clock, and midnight must not come between."""
    before, text, after = identify(), render(), identify()
    return (text, after) if before == after else (render(), after)


class Identities:
    """Gives the identity of an engine's answers. Any thread may use it."""

    def __init__(self, engine: "LLMEngine") -> None:
        config = engine.model_config
        self._text = engine.chat.template or engine.tokenizer.chat_template
        self._content_format = engine.args.chat_template_content_format
        self._template = _Template(self._text, self._content_format)
        self._date = engine.args.chat_template_date
        self._generation = config.get_diff_sampling_param()
        self._generation["eos_token_id"] = sorted(set(config.eos_token_ids))
        # Masks are computed beside the ranks, and a grammar is translated here.
        engines = dict.fromkeys([engine.identity.grammar_engine, grammar_engine()])
        self._plain = AnswerIdentity(
            tokenizer=engine.text.digest[:_SHOWN_DIGITS],
            chat_template=self._template.part(self._date),
            generation_config=digest(self._generation)[:_SHOWN_DIGITS],
            max_model_len=config.max_model_len,
            parsers=_parsers(None),
            grammar_engine=" and ".join(engines),
        )

    def offline(self, template: str | None = None, content_format: str = "auto") -> AnswerIdentity:
        """For the Python API, where a call may bring a template of its own."""
        own = self._template
        if template or content_format != "auto":
            content_format = self._content_format if content_format == "auto" else content_format
            own = _Template(template or self._text, content_format)
        part = own.part(self._date)
        if part == self._plain.chat_template:
            return self._plain
        return dataclasses.replace(self._plain, chat_template=part)

    def served(self, options: "Options") -> AnswerIdentity:
        """For OpenAI's protocol, on the server or in a batch job."""
        template = self._template.part(
            options.date or self._date,
            variables=options.default_chat_template_kwargs,
            hides_tools=options.exclude_tools_when_tool_choice_none,
        )
        return dataclasses.replace(
            self._plain,
            chat_template=template,
            generation_config=digest(self._generation | dict(options.defaults))[:_SHOWN_DIGITS],
            parsers=_parsers(options),
        )
