"""`job.json`: what a job's rows depend on, and whether it has finished.

docs/batch.md describes the format. Every later release must read version 1 as it stands here.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from lockstep.api.batch.storage import Location
from lockstep.api.chat import load_chat_template
from lockstep.api.engine import LLMEngine

VERSION_KEY = "lockstep_batch"
VERSION = 1

ROW_FORMAT = 1
"""Goes up with any change to the bytes that an input row gives, so no file mixes two kinds."""

_NAMES = {
    "row_format": "this release's way of writing rows",
    "input": "the input",
    "seed": "--seed",
    "date": "--date",
    "receipts": "--receipts",
    "defaults": "the sampling flags",
    "protocol": "the settings for tools, reasoning and requests' limits",
    "fingerprint": "the model's fingerprint",
    "tokenizer": "the tokenizer",
    "chat_template": "the chat template",
    "generation_config": "the generation config",
}
_HASHED = ("input", "tokenizer", "chat_template")


class RefusedError(ValueError):
    """Going on would spoil or replace what is there. Nothing was changed."""


class Outcome(Struct):
    failed: int
    sha256: str  # of the output


class State(Struct):
    version: Literal[1] = msgspec.field(name=VERSION_KEY)
    job: str  # goes into the name of each part
    model: str  # as the rows name it, though another host may have it at another path
    rows: int
    basis: dict[str, Any]
    finished: Outcome | None = None

    def require(self, basis: Mapping[str, Any], output: Location) -> None:
        changes = [
            _NAMES.get(name, name)
            + ("" if name in _HASHED else f" (from {then!r:.200} to {now!r:.200})")
            for name, now in json.loads(json.dumps(basis)).items()
            if (then := self.basis.get(name)) != now
        ]
        if changes:
            raise RefusedError(
                f"{output} belongs to a job that differs from this one in {' and '.join(changes)}; "
                "run it as it was, or start again with --overwrite"
            )


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _tokenizer_digest(tokenizer: Any) -> str:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None}  # A call's.
    else:
        rules = tokenizer.get_vocab()
    return digest([rules, {role: str(t) for role, t in tokenizer.special_tokens_map.items()}])


def engine_basis(engine: LLMEngine) -> dict[str, Any]:
    """All of an engine that can reach a row. Its size and its batching cannot."""
    config = engine.model_config
    template = load_chat_template(engine.args.chat_template) or engine.tokenizer.chat_template
    return {
        "fingerprint": engine.fingerprint,
        "tokenizer": _tokenizer_digest(engine.tokenizer),
        "chat_template": digest(template),
        "generation_config": config.get_diff_sampling_param()
        | {"eos_token_id": sorted(set(config.eos_token_ids))},
        "max_model_len": config.max_model_len,
        "max_logprobs": config.max_logprobs,
    }


def read_state(folder: Location) -> State | None:
    file = folder.plus("/job.json")
    if (content := file.read()) is None:
        return None
    try:
        fields = msgspec.json.decode(content, type=dict[str, Any])
        if isinstance(version := fields.get(VERSION_KEY), int) and version > VERSION:
            raise RefusedError(
                f"{file} has version {version}, and this release reads up to {VERSION}; "
                "upgrade Lockstep, or start again with --overwrite"
            )
        return msgspec.convert(fields, State)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise RefusedError(f"{file} is damaged ({error}); start again with --overwrite") from None


def write_state(folder: Location, state: State) -> None:
    content = msgspec.json.format(msgspec.json.encode(state), indent=2) + b"\n"
    folder.plus("/job.json").replace([content], folder)
