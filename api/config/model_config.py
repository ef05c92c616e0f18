"""What an engine knows of its model outside the ranks."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from lockstep.cluster.declaration import SettingError
from lockstep.cluster.model import Model, ModelError, read_json
from lockstep.cluster.settings import Settings
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.sampling_params import SamplingParams

logger = logging.getLogger("lockstep")

_SAMPLING_FIELDS = {
    name: name
    for name in (
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
    )
} | {"max_new_tokens": "max_tokens"}


def _token_ids(value: Any) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in ids):
        raise ModelError(f"eos_token_id must be a token id or a list of them, not {value!r}")
    return list(map(int, ids))


class ModelConfig:
    """Named as in vLLM, for the programs that read it."""

    def __init__(self, settings: Settings, model: Model) -> None:
        self.model, self.tokenizer = settings.model, settings.tokenizer or settings.model
        self.revision, self.seed = settings.revision, settings.seed
        self.dtype, self.trust_remote_code = "bfloat16", False
        self.max_model_len, self.max_logprobs = model.max_length, settings.max_logprobs
        self.quantization = model.spec.quantization or settings.quantization
        self.max_grammar_work, self.logprobs_mode = (
            settings.max_grammar_work,
            settings.logprobs_mode,
        )
        self._model, self._fits_cache = model, str(settings.max_model_len) == "auto"

        own = model.source.json("generation_config.json")
        if settings.generation_config in ("auto", "vllm"):
            chosen = own if settings.generation_config == "auto" else {}
        else:
            chosen = read_json(Path(settings.generation_config, "generation_config.json"))
        chosen = chosen | (settings.override_generation_config or {})

        fallback = model.config.get("text_config") or {}
        eos = own.get(
            "eos_token_id", model.config.get("eos_token_id", fallback.get("eos_token_id"))
        )
        self.eos_token_ids = _token_ids(eos) + _token_ids(chosen.get("eos_token_id"))
        self._defaults = {
            ours: chosen[theirs]
            for theirs, ours in _SAMPLING_FIELDS.items()
            if chosen.get(theirs) is not None
        }
        try:
            SamplingParams(**self._defaults)
        except ValueError as error:
            raise SettingError(
                f"in the generation config, {error}; mend it with override_generation_config"
            ) from None

    def fit_to(self, limits: Limits) -> None:
        """Settles a `max_model_len` of -1 or auto, now that the KV cache is known."""
        if self._fits_cache:
            longest = self._model.max_length
            self.max_model_len = min(longest, limits.positions)
            logger.warning(
                "max_model_len is %d, the longest that fits; the model's context is %d",
                self.max_model_len,
                longest,
            )

    def other_quantizations(self) -> dict[str, str]:
        """For the config's digest under each other `quantization`, words that name both values."""
        here = self._model.spec.quantization or None
        return {
            digest: f"quantization ({there!r} there, {here!r} here)"
            for digest, there in self._model.other_quantizations().items()
        }

    def digests_in_any_type(self, loaded: str) -> frozenset[str]:
        """Arithmetic 1's, in each type of float, if `loaded` is that of the model's files."""
        return self._digests if loaded in self._digests else frozenset()

    @cached_property
    def _digests(self) -> frozenset[str]:
        return self._model.digests_in_any_type()

    def get_diff_sampling_param(self) -> dict[str, Any]:
        """The sampling parameters for which the generation config has a default."""
        return dict(self._defaults)

    @property
    def model_type(self) -> str:
        return str(self._model.config.get("model_type"))

    def get_vocab_size(self) -> int:
        return self._model.spec.vocab_size

    def get_hidden_size(self) -> int:
        return self._model.spec.hidden_size

    @cached_property
    def hf_config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(**self._model.config)
