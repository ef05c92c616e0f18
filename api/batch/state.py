"""`job.json`: what a job's rows depend on, and whether it has finished.

docs/batch.md describes the format. Every later release must read each version as it stands here.
"""

import json
from collections.abc import Mapping
from typing import Any, Final, Literal

import msgspec
from msgspec import Struct

from lockstep.api.batch.storage import Location
from lockstep.api.config.stored import MadeWith
from lockstep.api.engine import LLMEngine
from lockstep.api.identity import PART_NAMES
from lockstep.api.openai import Options

VERSION_KEY = "lockstep_batch"
VERSION: Final = 2

ROW_FORMAT = 2
"""Goes up with any change to the fields of a row. A job keeps the format with which it began."""

_NAMES = PART_NAMES | {
    "row_format": "this release's way of writing rows",
    "input": "the input",
    "seed": "--seed",
    "date": "--date",
    "receipts": "--receipts",
    "defaults": "the sampling flags",
    "protocol": "the settings for tools, reasoning and requests' limits",
    "fingerprint": "the model's fingerprint",
}
_HASHED = ("input", "tokenizer", "chat_template")


class RefusedError(ValueError):
    """Going on would spoil or replace what is there. Nothing was changed."""


def _differs(output: Location, changes: list[str]) -> RefusedError:
    return RefusedError(
        f"{output} belongs to a job that differs from this one in {' and '.join(changes)}; "
        "run it as it was, or start again with --overwrite"
    )


class Outcome(Struct):
    failed: int
    sha256: str  # of the output


class State(Struct):
    version: Literal[1, 2] = msgspec.field(name=VERSION_KEY)
    job: str  # goes into the name of each part
    model: str  # as the rows name it, though another host may have it at another path
    rows: int
    basis: dict[str, Any]
    finished: Outcome | None = None

    @property
    def made_with(self) -> MadeWith | None:
        """`None` if the fingerprint is damaged, which `require` then finds."""
        row_format = 1 if self.basis.get("row_format") == 1 else ROW_FORMAT
        return MadeWith.of_fingerprint(self.basis.get("fingerprint"), row_format)

    def require_arithmetic(self, asked: int | None, output: Location) -> None:
        """Refuses a job whose bits this release lacks, or that has another version than asked."""
        if not (made_with := self.made_with):
            return
        job = f"{output} belongs to a {'finished ' if self.finished else ''}job that began with"
        if obstacle := made_with.obstacle("check" if self.finished else "resume"):
            raise RefusedError(f"{job} {obstacle}; or start again with --overwrite")
        if asked not in (None, made_with.arithmetic):
            raise RefusedError(
                f"{job} arithmetic {made_with.arithmetic}, and arithmetic is now {asked}; leave "
                "that setting out, or start again with --overwrite"
            )

    def require_quantization(self, engine: LLMEngine, output: Location) -> None:
        """Names the setting, where `require` could only say that the fingerprint differs."""
        for config, words in engine.model_config.other_quantizations().items():
            identity = msgspec.structs.replace(engine.identity, config=config)
            if identity.fingerprint(engine.preparer.vocabulary) == self.basis.get("fingerprint"):
                raise _differs(output, [words])

    def require(self, basis: Mapping[str, Any], output: Location) -> None:
        saved = {"logprobs_mode": "raw_logprobs"} | _flat(self.basis)
        changes = [
            _NAMES.get(name, name)
            + ("" if name in _HASHED else f" (from {then!r:.200} to {now!r:.200})")
            for name, now in _flat(json.loads(json.dumps(basis))).items()
            if (then := saved.get(name)) != now
        ]
        if changes:
            raise _differs(output, changes)


def _flat(basis: Mapping[str, Any]) -> dict[str, Any]:
    """With the identity's parts beside the other fields, so that each is named by itself."""
    fields = dict(basis)
    identity = fields.pop("identity", None)
    return fields | identity if isinstance(identity, dict) else fields


def engine_basis(engine: LLMEngine, options: Options) -> dict[str, Any]:
    """All of an engine that can reach a row. Its size and its batching cannot."""
    return {
        "fingerprint": engine.fingerprint,
        "identity": engine.identities.served(options).as_dict(),
        "max_logprobs": engine.model_config.max_logprobs,
        "logprobs_mode": engine.model_config.logprobs_mode,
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
