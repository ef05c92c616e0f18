"""Checks a prompt and its parameters, and resolves them to token ids."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NotRequired, TypeAlias, TypedDict

from lockstep.api.config.model_config import ModelConfig
from lockstep.api.identity import AnswerIdentity
from lockstep.api.reading import Reading
from lockstep.api.request.bad_words import banned_sequences
from lockstep.api.request.structured import grammar_of
from lockstep.api.text.long_text import last_tokens
from lockstep.api.text.tokenizer import Tokenizer, TooLongError
from lockstep.cluster.grammar import Lexicon, Trials
from lockstep.scheduler import plain
from lockstep.scheduler.constraint import StructuredOutputsParams
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Sampling
from lockstep.scheduler.sampling_params import SamplingParams

MOST_SAMPLES = 16384
_LONGEST_SALT = 4096  # Each sample carries it, and hashes it.
_FEW_STOP_IDS = 1024  # So many stay as they were given, repeats included, which a receipt shows.


class CacheTooSmallError(ValueError):
    """The request is sound, and an engine with a larger KV cache would answer it."""


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


PromptType: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt


@dataclass(slots=True)
class Prepared:
    """A request that the engine can take. If `params.seed` is `None`, it still needs a seed."""

    text: str | None
    prompt: list[int]
    params: SamplingParams
    sampling: Sampling
    cache_salt: str
    claim: list[int] | None = None
    """An answer to check by one prefill. The output has what the sampler draws, and ends with
    "abort" if it leaves the claim, or reaches the claim's end, without finishing."""
    identity: AnswerIdentity | None = None  # if it is not the engine's own
    reading: Reading = Reading()
    priority: int = 0
    trace: str = ""  # the id that the log knows its HTTP request by


def plain_prompt(prompt: Any) -> Any:
    """A copy of any kind of prompt as a dict. Its token ids are still to be checked."""
    prompt = plain.unboxed(prompt)
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    elif not isinstance(prompt, Mapping):
        prompt = {"prompt_token_ids": () if prompt is None else prompt}
    known = ("prompt", "prompt_token_ids", "cache_salt")
    if unknown := [key for key, value in prompt.items() if key not in known and value is not None]:
        raise ValueError(f"a prompt may have {', '.join(known)}, and not {plain.shown(unknown[0])}")
    text, ids, salt = (plain.unboxed(prompt.get(key)) for key in known)
    if not isinstance(text, str | None) or not isinstance(salt, str | None):
        raise ValueError("a prompt's text and its cache_salt must be strings")
    if salt and len(salt) > _LONGEST_SALT:
        raise ValueError(f"cache_salt has {len(salt)} characters, and may have {_LONGEST_SALT}")
    if not isinstance(ids, Sequence | None) or isinstance(
        ids, str | bytes | bytearray | memoryview
    ):
        raise ValueError(f"a prompt must be text or token ids, not {type(ids).__name__}")
    return {
        "prompt": None if text is None else str.__str__(text),
        "prompt_token_ids": None if ids is None else plain.items("the prompt", ids),
        "cache_salt": plain.text("cache_salt", salt or ""),
    }


def _tokenization(params: SamplingParams, given: object) -> bool:
    """Whether to add special tokens. A length to truncate to goes into `params`."""
    options = {} if given is None else plain.data("tokenization_kwargs", given)
    if not isinstance(options, dict):
        raise ValueError(f"tokenization_kwargs must be a dict, not {plain.shown(given)}")
    special_tokens = plain.flag("add_special_tokens", options.pop("add_special_tokens", True) or 0)
    if (keep := options.pop("truncate_prompt_tokens", None)) is not None:
        checked = SamplingParams(truncate_prompt_tokens=keep)
        params.truncate_prompt_tokens = checked.truncate_prompt_tokens
    for name in options:
        raise ValueError(f"Lockstep does not support tokenization_kwargs {plain.shown(name)}")
    return special_tokens


class Preparer:
    """It changes nothing, so any thread may use it."""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, limits: Limits) -> None:
        self._config, self._tokenizer, self._limits = config, tokenizer, limits
        self._width = config.get_vocab_size()
        self.vocabulary = min(self._width, tokenizer.size)
        ends = {*config.eos_token_ids, tokenizer.hf.eos_token_id} - {None}
        self._eos = tuple(sorted(token for token in ends if 0 <= token < self._width))

    @cached_property
    def grammars(self) -> Trials:
        if not hasattr(self._tokenizer.hf, "backend_tokenizer") or not self._eos:
            raise ValueError("structured output needs a model with tokenizer.json and an EOS token")
        tokens = self._tokenizer.hf.backend_tokenizer.to_str()
        return Trials(Lexicon(tokens, self._width, self._eos, self._config.max_grammar_work))

    def _grammar(self, wanted: StructuredOutputsParams | None) -> str | None:
        if wanted is None:
            return None
        grammar = grammar_of(wanted)
        self.grammars.check(grammar)
        return grammar

    def prepare(
        self,
        prompt: PromptType,
        params: SamplingParams,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Prepared:
        """Raises a `ValueError` that says what is wrong with the request."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"expected SamplingParams, not {type(params).__name__}")
        params = params.clone()
        special_tokens = _tokenization(params, tokenization_kwargs)
        text, ids, salt = plain_prompt(prompt).values()
        ids = self._prompt_ids(text, ids, special_tokens, params.truncate_prompt_tokens)
        sampling = self._sampling(params, len(ids))
        # With no max_tokens of its own, it may well end long before it has filled the cache.
        usual = self._config.get_diff_sampling_param().get("max_tokens")
        needed = sampling.min_tokens if params.max_tokens in (None, usual) else sampling.max_tokens
        if refusal := self._limits.refusal(len(ids), max(needed, 1)):
            raise CacheTooSmallError(refusal)
        return Prepared(text, ids, params, sampling, salt)

    def _prompt_ids(
        self, text: str | None, ids: list[Any] | None, special_tokens: bool, keep: int | None
    ) -> list[int]:
        longest = self._config.max_model_len
        keep = longest - 1 if keep == -1 else keep or sys.maxsize
        if ids is None:
            ids = last_tokens(self._tokenizer, text or "", special_tokens, keep, longest)
        ids = ids[-keep:]
        if len(ids) >= longest:
            raise TooLongError(str(len(ids)), longest)
        if not ids:
            raise ValueError("the prompt is empty: it has 0 tokens, and needs at least 1")
        return self._in_vocabulary("the prompt", ids)

    def _in_vocabulary(self, where: str, tokens: Iterable[Any]) -> list[int]:
        checked = list(tokens)
        if not set(map(type, checked)) <= {int}:
            checked = list(map(plain.unboxed, checked))
            for token in checked:
                if isinstance(token, bool) or not isinstance(token, Integral):
                    raise ValueError(f"{where} has a {type(token).__name__} among its token ids")
            checked = list(map(int, checked))
        for token in (min(checked), max(checked)) if checked else ():
            if not 0 <= token < self._width:
                raise ValueError(
                    f"{where} has the token id {plain.shown(token)}, "
                    f"and this model's are 0 to {self._width - 1}"
                )
        return checked

    def _alternatives(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count, most = self.vocabulary if asked == -1 else asked, self._config.max_logprobs
        if 0 <= most < count:
            raise ValueError(f"{name} asks for {count} alternatives, and max_logprobs is {most}")
        return min(count, self.vocabulary)

    def _bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        sequences = banned_sequences(words, self._tokenizer)
        return tuple(tuple(self._in_vocabulary("bad_words", tokens)) for tokens in sequences)

    def _sampling(self, params: SamplingParams, prompt_length: int) -> Sampling:
        if params.n > MOST_SAMPLES:
            raise ValueError(f"n is {params.n}, and may be at most {MOST_SAMPLES}")
        room = self._config.max_model_len - prompt_length
        max_tokens = min(params.max_tokens or room, room)
        biases, allowed = params.logit_bias or {}, params.allowed_token_ids
        self._in_vocabulary("logit_bias", biases)
        if len(stops := params.stop_token_ids or []) > _FEW_STOP_IDS:
            stops = params.stop_token_ids = list(dict.fromkeys(stops))
        return Sampling(
            seed=(params.seed or 0) % (1 << 64),
            max_tokens=max_tokens,
            vocabulary=self.vocabulary,
            temperature=0.0 if params.greedy else params.temperature,
            top_p=params.top_p,
            top_k=params.top_k if 0 < params.top_k < self.vocabulary else 0,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=tuple(sorted(biases.items())),
            allowed_token_ids=tuple(self._in_vocabulary("allowed_token_ids", allowed))
            if allowed
            else None,
            bad_words=self._bad_words(params.bad_words or ()),
            stop_token_ids=tuple(self._in_vocabulary("stop_token_ids", stops)),
            eos_token_ids=self._eos,
            grammar=self._grammar(params.structured_outputs),
            ignore_eos=params.ignore_eos,
            min_tokens=min(params.min_tokens, max_tokens),
            logprobs=self._alternatives("logprobs", params.logprobs),
            prompt_logprobs=self._alternatives("prompt_logprobs", params.prompt_logprobs),
            logprobs_mode=self._config.logprobs_mode,
        )
