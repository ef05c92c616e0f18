"""Sampling parameters as users give them, by vLLM's names and meanings."""

import copy
import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from enum import Enum
from typing import Any, Self

from lockstep.scheduler import plain
from lockstep.scheduler.constraint import StructuredOutputsParams

GREEDY_BELOW = 1e-5
_LARGEST = 1e30  # Well inside float32, in which the sampler works.
_ID = re.compile("[0-9]{1,20}")


class RequestOutputKind(Enum):
    """What each of a request's outputs holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new since the last
    FINAL_ONLY = 2  # everything, once, at the end


def _strings(name: str, values: object) -> list[str]:
    values = plain.unboxed(values)
    given = [values] if isinstance(values, str) else plain.items(name, values)
    strings = [plain.text(f"each of {name}", value) for value in given]
    if not all(strings):
        raise ValueError(f"each of {name} must be a string with some text, not ''")
    return strings


def _biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise ValueError(f"logit_bias must map token ids to numbers, not {plain.shown(biases)}")
    # JSON has only strings for keys.
    keys = [int(key) if isinstance(key, str) and _ID.fullmatch(key) else key for key in biases]
    values = [bias if type(bias) is float else plain.as_float(bias) for bias in biases.values()]
    for value, bias in zip(values, biases.values(), strict=True):
        if not (value == -math.inf or -_LARGEST <= value <= _LARGEST):
            plain.number("each logit_bias", bias, -_LARGEST, _LARGEST)
    return dict(zip(plain.token_ids("logit_bias", keys, "each token id of"), values, strict=True))


def _structure(wanted: object) -> StructuredOutputsParams:
    if isinstance(wanted, StructuredOutputsParams):
        wanted = {f.name: getattr(wanted, f.name) for f in dataclasses.fields(wanted)}
    if not isinstance(wanted, Mapping):
        raise ValueError("structured_outputs must be a StructuredOutputsParams")
    return StructuredOutputsParams.from_mapping(plain.data("structured_outputs", wanted))


def _kind(kind: object) -> RequestOutputKind:
    if isinstance(kind, RequestOutputKind):
        return kind
    if (value := plain.integer("output_kind", kind, 0)) >= len(RequestOutputKind):
        raise ValueError(f"output_kind must be a RequestOutputKind, not {plain.shown(kind)}")
    return RequestOutputKind(value)


def _unused(default: object = None) -> Any:
    """A field of vLLM's that changes no answer."""
    return dataclasses.field(default=default, repr=False, compare=False)


def _lacking(*neutral: object) -> Any:
    """A field of vLLM's that may be its default, which comes first, or else ask for nothing."""
    metadata = {"neutral": (*neutral, None)}
    return dataclasses.field(default=neutral[0], repr=False, compare=False, metadata=metadata)


@dataclass(kw_only=True)
class SamplingParams:
    """How to draw an answer. A wrong value is a `ValueError`. docs/api.md describes each field."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    max_tokens: int | None = 16
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    detokenize: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    flat_logprobs: bool = False

    stream_interval: int | None = _unused()
    skip_clone: bool = _unused(False)
    skip_reading_prefix_cache: bool | None = _unused()
    output_text_buffer_length: int = _unused(0)
    _eos_token_id: int | None = _unused()
    _all_stop_token_ids: set[int] | None = _unused()
    _bad_words_token_ids: list[list[int]] | None = _unused()
    _watermarking_skipped: bool = _unused(False)

    best_of: InitVar[int | None] = None
    use_beam_search: bool = _lacking(False)
    length_penalty: float = _lacking(1.0)
    early_stopping: bool = _lacking(False)
    logits_processors: list[Any] | None = _lacking(None, [], ())
    guided_decoding: None = _lacking(None)
    extra_args: dict[str, Any] | None = _lacking(None, {})
    watermarking: bool | None = _lacking(None, False)
    logprob_token_ids: list[int] | None = _lacking(None, [])
    prompt_logprob_token_ids: None = _lacking(None)
    prompt_logprob_start: None = _lacking(None)
    thinking_token_budget: int | None = _lacking(None, -1)
    repetition_detection: None = _lacking(None)
    routed_experts_prompt_start: int = _lacking(0)
    trace_decode_token_ids: None = _lacking(None)

    def __post_init__(self, best_of: int | None) -> None:
        self._check()
        if best_of is not None and plain.integer("best_of", best_of) != self.n:
            raise ValueError("Lockstep does not support best_of")

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """As the constructor, with `None` for a default (but for the rest of the context)."""
        return cls(**{k: v for k, v in fields.items() if v is not None or k == "max_tokens"})

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def clone(self) -> Self:
        """A copy that shares nothing, checked again since fields may have been assigned to."""
        other = copy.copy(self)
        other._check()
        return other

    def _check(self) -> None:
        for name, neutral in _NEUTRAL.items():
            value = plain.unboxed(getattr(self, name))
            if (
                not isinstance(value, float | int | list | tuple | dict | None)
                or value not in neutral
            ):
                raise ValueError(f"Lockstep does not support {name}")
        self.n = plain.integer("n", self.n, 1)
        self.temperature = plain.number("temperature", self.temperature, 0, _LARGEST)
        self.top_p = plain.number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = plain.integer("top_k", self.top_k, -1)
        self.min_p = plain.number("min_p", self.min_p, 0, 1)
        self.repetition_penalty = plain.number(
            "repetition_penalty", self.repetition_penalty, 1 / _LARGEST, _LARGEST
        )
        self.frequency_penalty = plain.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.presence_penalty = plain.number("presence_penalty", self.presence_penalty, -2, 2)
        self.min_tokens = plain.integer("min_tokens", self.min_tokens, 0)
        for name, least in (
            ("seed", -math.inf),
            ("max_tokens", 1),
            ("logprobs", -1),
            ("prompt_logprobs", -1),
            ("truncate_prompt_tokens", -1),
        ):
            value = getattr(self, name)
            if value is True and name.endswith("logprobs"):
                value = 1  # as in vLLM
            if value is not None:
                setattr(self, name, plain.integer(name, value, least))
        if self.seed == -1:
            self.seed = None

        self.stop = [] if self.stop is None else _strings("stop", self.stop)
        self.bad_words = [] if self.bad_words is None else _strings("bad_words", self.bad_words)
        stops = self.stop_token_ids
        self.stop_token_ids = [] if stops is None else plain.token_ids("stop_token_ids", stops)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = plain.token_ids("allowed_token_ids", self.allowed_token_ids)
        if self.spaces_between_special_tokens is None:
            self.spaces_between_special_tokens = True
        for name in (
            "spaces_between_special_tokens",
            "include_stop_str_in_output",
            "ignore_eos",
            "skip_special_tokens",
            "detokenize",
            "flat_logprobs",
        ):
            setattr(self, name, plain.flag(name, getattr(self, name)))
        if self.structured_outputs is not None:
            self.structured_outputs = _structure(self.structured_outputs)
        self.output_kind = _kind(self.output_kind)
        self._check_together()

    def _check_together(self) -> None:
        if self.greedy and self.n > 1:
            raise ValueError(f"n must be 1 when sampling is greedy, not {self.n}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens is {self.min_tokens}, above max_tokens {self.max_tokens}")
        if self.allowed_token_ids == []:
            raise ValueError("allowed_token_ids must not be empty")
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens must be at least 1, or -1 for the context")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")


_NEUTRAL = {f.name: f.metadata["neutral"] for f in dataclasses.fields(SamplingParams) if f.metadata}
