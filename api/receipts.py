"""The receipt: a record of one answer, with all that it takes to check it.

These classes are the stored format, which docs/receipts.md describes, and serve nothing else.
Every later release must read each version as it stands here: a change is a new version.
"""

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from lockstep.api.reading import Reading
from lockstep.scheduler.messages import LogprobsMode

if TYPE_CHECKING:
    from lockstep.api.outputs import CompletionOutput, Origin

VERSION_KEY = "lockstep_receipt"
VERSION = 3
"""The latest. An answer with raw logprobs needs nothing of it, and gets version 2."""

_Token = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Tokens = Annotated[list[_Token], Meta(min_length=1)]
_EXACT_IN_JSON = 1 << 53


class ReceiptError(ValueError):
    """It is not a well-formed receipt."""


class LaterReceiptError(ReceiptError):
    """A later release wrote it."""


class ModelRecord(Struct, forbid_unknown_fields=True):
    """What the fingerprint is a hash of, so that a verifier can say what differs."""

    arithmetic: int
    device_class: str
    config: str
    weights: str
    vocabulary: int


class IdentityRecord(Struct, forbid_unknown_fields=True):
    """What reached the answer besides the model."""

    tokenizer: str
    chat_template: str
    generation_config: str
    max_model_len: int
    parsers: str
    grammar_engine: str


class SamplingRecord(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A field that is left out has the value here, whatever the engine's default may become."""

    seed: Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern=r"^[0-9]{1,20}$")]
    temperature: float
    max_tokens: Annotated[int, Meta(ge=1)]
    eos_token_ids: list[_Token]
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: list[tuple[_Token, float | Literal["-inf"]]] = []
    allowed_token_ids: _Tokens | None = None
    bad_words: list[_Tokens] = []
    grammar: str | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    ignore_eos: bool = False
    stop_token_ids: list[_Token] = []
    stop: list[str] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    reading: Reading = Reading()
    logprobs_mode: LogprobsMode = "raw_logprobs"  # from version 3 on


_FIELDS = SamplingRecord.__struct_fields__
_SINCE_VERSION_2 = frozenset(_FIELDS[_FIELDS.index("detokenize") + 1 :])


class Receipt(Struct, forbid_unknown_fields=True, kw_only=True):
    version: Literal[1, 2, 3] = msgspec.field(name=VERSION_KEY)
    fingerprint: str
    identity: IdentityRecord | UnsetType = UNSET  # from version 2 on
    model: ModelRecord
    prompt_token_ids: _Tokens
    sampling: SamplingRecord
    token_ids: list[_Token]
    text: str
    finish_reason: Literal["stop", "length"]
    logprob_digest: str
    logprob_marks: Annotated[str, Meta(pattern=r"^[0-9a-f]*$")]
    scores_prompt: bool | UnsetType = UNSET
    """From version 3 on. There is no answer, and the digest and the marks are the prompt's."""


def logprob_digest(seed: int, logprobs: Sequence[float]) -> str:
    """It covers the seed, so a changed one shows even where it would draw the same tokens."""
    return hashlib.sha256(struct.pack(f"<Q{len(logprobs)}f", seed, *logprobs)).hexdigest()


def logprob_marks(logprobs: Sequence[float]) -> str:
    """A byte for each token. The digest says that bits differ, and these say where."""
    raw = struct.pack(f"<{len(logprobs)}f", *logprobs)
    return bytes(a ^ b ^ c ^ d for a, b, c, d in struct.iter_unpack("4B", raw)).hex()


def write_receipt(
    fingerprint: str, origin: "Origin", prompt: Sequence[int], output: "CompletionOutput"
) -> dict[str, Any]:
    """Plain lists, dicts, text and finite numbers: what `json.loads` would give back."""
    finish_reason: Any = output.finish_reason
    if finish_reason not in ("stop", "length") or output.seed is None:
        raise ValueError(
            f"only a whole answer has a receipt, and this one's finish_reason is {finish_reason!r}"
        )
    identity, sampling, params = origin.model, origin.sampling, origin.params
    seed = output.seed % (1 << 64)
    receipt = Receipt(
        version=2 if sampling.logprobs_mode == "raw_logprobs" else 3,
        fingerprint=fingerprint,
        identity=IdentityRecord(**origin.identity.as_dict()),
        model=ModelRecord(
            arithmetic=identity.arithmetic,
            device_class=identity.device_class,
            config=identity.config,
            weights=identity.weights,
            vocabulary=sampling.vocabulary,
        ),
        prompt_token_ids=list(prompt),
        sampling=SamplingRecord(
            seed=seed if seed < _EXACT_IN_JSON else str(seed),
            temperature=sampling.temperature,
            max_tokens=sampling.max_tokens,
            eos_token_ids=list(sampling.eos_token_ids),
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            logit_bias=[(t, "-inf" if b == -math.inf else b) for t, b in sampling.logit_bias],
            allowed_token_ids=list(sampling.allowed_token_ids or ()) or None,
            bad_words=[list(word) for word in sampling.bad_words],
            grammar=sampling.grammar,
            min_tokens=sampling.min_tokens,
            ignore_eos=sampling.ignore_eos,
            stop_token_ids=list(sampling.stop_token_ids),
            stop=list(params.stop or ()),
            include_stop_str_in_output=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            detokenize=params.detokenize,
            reading=origin.reading,
            logprobs_mode=sampling.logprobs_mode,
        ),
        token_ids=list(output.token_ids),
        text=output.text,
        finish_reason=finish_reason,
        logprob_digest=logprob_digest(seed, output.token_logprobs),
        logprob_marks=logprob_marks(output.token_logprobs),
    )
    plain: dict[str, Any] = msgspec.to_builtins(receipt)
    fields = plain["sampling"]
    if "logit_bias" in fields:
        fields["logit_bias"] = [list(pair) for pair in fields["logit_bias"]]
    if reading := fields.pop("reading", None):
        fields["reading"] = msgspec.json.decode(msgspec.json.encode(reading))
    # msgspec knows a float for its default only if it is the very object.
    plain["sampling"] = {k: v for k, v in fields.items() if (k, v) not in _LEFT_OUT}
    return plain


def prompt_scores(prompt: Sequence[int], tables: Sequence[Any]) -> list[float]:
    """The logprob of each token but the first."""
    return [tables[at][prompt[at]].logprob for at in range(1, len(prompt))]


def write_scoring_receipt(
    fingerprint: str, origin: "Origin", prompt: Sequence[int], seed: int, scores: list[float]
) -> dict[str, Any]:
    """For a request that only scores its prompt."""
    output: Any = SimpleNamespace(
        seed=seed, token_ids=[], text="", finish_reason="length", token_logprobs=scores
    )
    receipt = write_receipt(fingerprint, origin, prompt, output)
    return receipt | {VERSION_KEY: 3, "scores_prompt": True}


_LEFT_OUT = list(msgspec.structs.asdict(SamplingRecord(0, 0, 0, [])).items())[4:]
"""The fields that have a default, each with it."""


def in_version_1(receipt: dict[str, Any]) -> dict[str, Any]:
    """For an answer that the rules of version 1 give too."""
    sampling = {k: v for k, v in receipt["sampling"].items() if k not in _SINCE_VERSION_2}
    kept = {k: v for k, v in receipt.items() if k != "identity"}
    return kept | {VERSION_KEY: 1, "sampling": sampling}


def read_receipt(value: object) -> Receipt:
    version = value.get(VERSION_KEY) if isinstance(value, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise LaterReceiptError(
            f"the receipt has version {version}, and this release reads up to {VERSION}"
        )
    try:
        receipt = msgspec.convert(value, Receipt)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ReceiptError(f"the receipt is malformed: {str(error)!r:.200}") from None
    given = [name for name, usual in _LEFT_OUT if getattr(receipt.sampling, name) != usual]
    later = ["identity"] * (receipt.identity is not UNSET)
    later += [name for name in given if name in _SINCE_VERSION_2]
    if receipt.version == 1 and later:
        raise ReceiptError(f"the receipt is malformed: version 1 has no {later[0]}")
    if receipt.version == 2 and "logprobs_mode" in given:
        raise ReceiptError("the receipt is malformed: version 2 has no logprobs_mode")
    if receipt.scores_prompt is not UNSET and receipt.version < 3:
        raise ReceiptError(
            f"the receipt is malformed: version {receipt.version} has no scores_prompt"
        )
    if receipt.version > 1 and receipt.identity is UNSET:
        raise ReceiptError("the receipt is malformed: it has no identity")
    if int(receipt.sampling.seed) >> 64:
        raise ReceiptError("the receipt is malformed: its seed is not below 2^64")
    return receipt
