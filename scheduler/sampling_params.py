"""Sampling parameters as users give them, by vLLM's names and meanings."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any, Self

from lockstep.scheduler.constraint import StructuredOutputsParams

GREEDY_BELOW = 1e-5
_LARGEST = 1e30  # Well inside float32, in which the sampler works.


class RequestOutputKind(Enum):
    """What each of a request's outputs holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new since the last
    FINAL_ONLY = 2  # everything, once, at the end


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _integer(name: str, value: object, least: float = -math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {_shown(value)}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def _number(name: str, value: Any, least: float, most: float, above: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most) or (above and value == least):
        bounds = f"{'(' if above else '['}{least:g}, {most:g}]"
        raise ValueError(f"{name} must be a number in {bounds}, not {_shown(value)}")
    return float(value)


def _items(name: str, values: object) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, not {_shown(values)}")
    return list(values)


def _token_ids(name: str, values: object) -> list[int]:
    return [_integer(f"each of {name}", value, 0) for value in _items(name, values)]


def _strings(name: str, values: object) -> list[str]:
    strings = [values] if isinstance(values, str) else _items(name, values)
    for string in strings:
        if not isinstance(string, str) or not string:
            raise ValueError(
                f"each of {name} must be a string with some text, not {_shown(string)}"
            )
    return strings


def _biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise ValueError(f"logit_bias must map token ids to numbers, not {_shown(biases)}")
    checked = {}
    for token, bias in biases.items():
        # JSON has only strings for keys.
        key = (
            int(token) if isinstance(token, str) and token.isascii() and token.isdigit() else token
        )
        checked[_integer("each token id of logit_bias", key, 0)] = (
            bias if bias == -math.inf else _number("each logit_bias", bias, -_LARGEST, _LARGEST)
        )
    return checked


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

    # Accepted when they ask for nothing.
    use_beam_search: InitVar[bool] = False
    best_of: InitVar[int | None] = None
    length_penalty: InitVar[float] = 1.0
    early_stopping: InitVar[bool] = False
    logits_processors: InitVar[list[Any] | None] = None
    extra_args: InitVar[dict[str, Any] | None] = None

    def __post_init__(
        self,
        use_beam_search: bool,
        best_of: int | None,
        length_penalty: float,
        early_stopping: bool,
        logits_processors: list[Any] | None,
        extra_args: dict[str, Any] | None,
    ) -> None:
        lacking = {
            "use_beam_search": use_beam_search,
            "best_of": best_of not in (None, self.n),
            "length_penalty": length_penalty != 1,
            "early_stopping": early_stopping,
            "logits_processors": logits_processors,
            "extra_args": extra_args,
        }
        for name, asked in lacking.items():
            if asked:
                raise ValueError(f"Lockstep does not support {name}")
        self._check()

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
        self.n = _integer("n", self.n, 1)
        self.temperature = _number("temperature", self.temperature, 0, _LARGEST)
        self.top_p = _number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = _integer("top_k", self.top_k, -1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        self.repetition_penalty = _number(
            "repetition_penalty", self.repetition_penalty, 1 / _LARGEST, _LARGEST
        )
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.min_tokens = _integer("min_tokens", self.min_tokens, 0)
        for name, least in (
            ("seed", -math.inf),
            ("max_tokens", 1),
            ("logprobs", -1),
            ("prompt_logprobs", -1),
            ("truncate_prompt_tokens", -1),
        ):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _integer(name, value, least))
        if self.seed == -1:
            self.seed = None

        self.stop = [] if self.stop is None else _strings("stop", self.stop)
        self.bad_words = [] if self.bad_words is None else _strings("bad_words", self.bad_words)
        stops = self.stop_token_ids
        self.stop_token_ids = [] if stops is None else _token_ids("stop_token_ids", stops)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
        for name in (
            "include_stop_str_in_output",
            "ignore_eos",
            "skip_special_tokens",
            "detokenize",
        ):
            if (value := getattr(self, name)) not in (True, False):
                raise ValueError(f"{name} must be True or False, not {_shown(value)}")
            setattr(self, name, bool(value))
        if isinstance(self.structured_outputs, Mapping):
            self.structured_outputs = StructuredOutputsParams.from_mapping(self.structured_outputs)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise ValueError("structured_outputs must be a StructuredOutputsParams")
        self.output_kind = RequestOutputKind(self.output_kind)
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
