"""What goes into preparing a request's body, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias

from lockstep.api.config.server_settings import RequestSettings
from lockstep.api.openai.requests import ChatRequest, CompletionRequest
from lockstep.api.reading.rules import CallFormat
from lockstep.api.request.inputs import Prepared
from lockstep.api.text.tokenizer import Tokenizer

Kind: TypeAlias = Literal["completion", "chat"]


@dataclass(frozen=True, kw_only=True)
class Options(RequestSettings):
    seed: int | None = None  # for a body that has none; by default one is drawn afresh
    derive_seed: bool = False  # from the prompt, in place of drawing it
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of SamplingParams' fields
    date: datetime | None = None  # the chat template's, in place of the engine's
    receipts: bool = False  # as if every body asked for them
    streaming: bool = True  # whether a body may ask for it
    model_names: Sequence[str] = ()  # the only ones that a body may name; by default, any

    @property
    def call_format(self) -> CallFormat | None:
        if self.tool_call_parser == "openai":
            return "harmony"
        return "qwen3_coder" if self.tool_call_parser == "qwen3_xml" else self.tool_call_parser


@dataclass(slots=True, kw_only=True)
class Call:
    """A body that has been checked: the engine's requests, and how to read their outputs."""

    request: CompletionRequest | ChatRequest
    requests: list[Prepared]  # one for each prompt, each with a seed
    model: str
    seed: int
    tokenizer: Tokenizer
    receipts: bool
    tokens_as_ids: bool
    echoes: list[str] | None = None  # each prompt's text, if it is to be echoed
    short_ids: bool = False  # for tool calls
    # If `request` is a translation:
    source: Any = None  # the body that came
    own_prefix: str = ""  # of its protocol's ids

    def unknown_fields(self) -> list[str]:
        unknown: list[str] = (self.source or self.request).unknown_fields()
        return unknown

    @property
    def chat(self) -> bool:
        return isinstance(self.request, ChatRequest)

    @property
    def tool_use(self) -> bool:
        return self.requests[0].reading.tools is not None

    @property
    def id_prefix(self) -> str:
        return self.own_prefix or ("chatcmpl-" if self.chat else "cmpl-")

    @property
    def only_echo(self) -> bool:
        """The engine always draws a token, which is then left out."""
        return self.echoes is not None and self.request.max_tokens == 0
