"""Opens the state of a job that has version 1.

Its digest of the tokenizer is not of the files, but of what `AutoTokenizer` made of them.
"""

import json
from contextlib import suppress
from typing import Any

from lockstep.api.batch.state import RefusedError, State
from lockstep.api.batch.storage import Location
from lockstep.api.engine import LLMEngine
from lockstep.api.identity import digest

_OF_THE_JOB = ("row_format", "input", "seed", "date", "receipts", "defaults", "protocol")


def _digests(tokenizer: Any, template: str | None) -> dict[str, str]:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = tokenizer.get_vocab()
    roles = {role: str(token) for role, token in tokenizer.special_tokens_map.items()}
    return {
        "tokenizer": digest([rules, roles]),
        "chat_template": digest(template or tokenizer.chat_template),
    }


def require_engine(state: State, engine: LLMEngine, output: Location, same_tokenizer: bool) -> None:
    """Refuses an engine other than the job's. `same_tokenizer` is the user's word for that part."""
    config = engine.model_config
    basis = {
        "fingerprint": engine.fingerprint,
        "generation_config": config.get_diff_sampling_param()
        | {"eos_token_id": sorted(set(config.eos_token_ids))},
        "max_model_len": config.max_model_len,
        "max_logprobs": config.max_logprobs,
        "logprobs_mode": config.logprobs_mode,
    }
    digests = _digests(engine.tokenizer, engine.chat.template)
    if not all(state.basis.get(name) == value for name, value in digests.items()):
        from transformers import AutoTokenizer

        with suppress(Exception):  # What it cannot load is not what the job had.
            then = AutoTokenizer.from_pretrained(engine.text.folder, trust_remote_code=False)
            rebuilt = _digests(then, engine.chat.template)
            digests |= {name: d for name, d in rebuilt.items() if state.basis.get(name) == d}
    known = digests.pop("tokenizer") == state.basis.get("tokenizer")
    state.require(basis | digests, output)
    if not (known or same_tokenizer):
        raise RefusedError(
            f"{output} belongs to a job that differs from this one in the tokenizer, or in the "
            "version of transformers that loaded it. If the tokenizer's files are the same, go on "
            "with --same-tokenizer; otherwise put them back, or start again with --overwrite"
        )


def upgraded(state: State, engine_basis: dict[str, Any]) -> State:
    """The same job, held from now on to the whole of this engine's identity."""
    basis = {name: state.basis.get(name) for name in _OF_THE_JOB} | engine_basis
    return State(2, state.job, state.model, state.rows, basis)
