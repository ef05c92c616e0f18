"""Ties the answers of a batch job to the rows of its input."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from typing import Any

from msgspec import UNSET

from lockstep.api.batch.rows import Row, Translator, name_of, read_rows
from lockstep.api.batch.storage import Location
from lockstep.api.engine import LLMEngine
from lockstep.api.openai import ApiError, Call, Options
from lockstep.api.receipts import Receipt
from lockstep.api.request.inputs import Prepared
from lockstep.api.verify.claims import Claim
from lockstep.api.verify.verdict import Finding, Verdict

_IF_STATED = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty"),
    *("presence_penalty", "min_tokens", "max_tokens", "ignore_eos"),
)
"""A row that leaves one of these out gets the job's flag, which the verifier need not be told."""


def _differing(receipt: Receipt, call: Call, request: Prepared, sample: int) -> str | None:
    theirs, ours, params = receipt.sampling, request.sampling, request.params
    stated = {
        name for name in call.request.model_fields_set if getattr(call.request, name) is not None
    }
    stated |= {"max_tokens"} if "max_completion_tokens" in stated else set()
    pairs: dict[str, tuple[Any, Any]] = {
        name: (getattr(theirs, name), getattr(ours, name)) for name in _IF_STATED if name in stated
    }
    if "stop" in stated:
        pairs["stop"] = theirs.stop, list(params.stop or ())
    pairs |= {
        "logit_bias": ([(t, float(b)) for t, b in theirs.logit_bias], list(ours.logit_bias)),
        "allowed_token_ids": (tuple(theirs.allowed_token_ids or ()), ours.allowed_token_ids or ()),
        "bad_words": (tuple(map(tuple, theirs.bad_words)), ours.bad_words),
        "stop_token_ids": (set(theirs.stop_token_ids), set(ours.stop_token_ids)),
        "grammar": (theirs.grammar, ours.grammar),
        "seed": (int(theirs.seed), ((params.seed or 0) + sample) % (1 << 64)),
    }
    if receipt.version == 1:  # Its grammars were built in another way.
        pairs["grammar"] = bool(theirs.grammar), bool(ours.grammar)
    return next((name for name, (there, here) in pairs.items() if there != here), None)


class JobInput:
    """It keeps the rows in memory. `options` are the job's; receipts name their own parsers."""

    def __init__(
        self, path: str | PathLike[str], seed: int, options: Options | None = None
    ) -> None:
        self._seed, self._options = seed, options or Options()
        self._unanswered: dict[int, Row] = {}  # by line
        self._by_name: dict[str, Row] = {}  # its id, or else that of its answer
        for row in read_rows(Location.of(path).records()):
            self._unanswered[row.line] = row
            if not row.error:
                name = f"batch_req_{name_of(row, seed)}" if row.id is None else str(row.id)
                self._by_name[name] = row
        self._records: dict[int, int] = {}  # by line, the record that answers it

    def note(self, record: int, claim: Claim) -> Finding | None:
        """Marks its row as answered. It may be called again for the same claim."""
        row = self._by_name.get(claim.id or "")
        line = claim.failed_line or (row and row.line)
        if not line:
            return Finding("wrong", "no row of the input has its id; is --seed the job's?")
        if self._records.setdefault(line, record) != record:
            return Finding("wrong", f"it is a second answer to line {line} of the input")
        self._unanswered.pop(line, None)
        return None

    def missing(self) -> Iterator[Verdict]:
        for line, row in self._unanswered.items():
            reason = f"line {line} of the input has no answer"
            id = None if row.id is None else str(row.id)
            yield Verdict(status="wrong", record=line, id=id, reason=reason)

    def _options_of(self, receipt: Receipt) -> Options:
        words = [] if receipt.identity is UNSET else receipt.identity.parsers.split()
        named: dict[str, Any] = dict(word.partition("=")[::2] for word in words)
        options = dataclasses.replace(self._options, streaming=False, receipts=True)
        with suppress(ValueError):  # A receipt is anybody's text.
            if named.keys() & {"tools", "reasoning"}:
                parsers: Any = {
                    "tool_call_parser": named.get("tools"),
                    "reasoning_parser": named.get("reasoning"),
                }
                return dataclasses.replace(
                    options, enable_auto_tool_choice="auto" in named, **parsers
                )
        return options

    def tie(self, claim: Claim, receipt: Receipt, engine: LLMEngine) -> None:
        """Raises a `Finding` unless the receipt is of what the claim's row asks."""
        row, options = self._by_name[claim.id or ""], self._options_of(receipt)
        where = f"line {row.line} of the input"
        try:
            model = str(claim.response.get("model"))
            call = Translator(engine, options, self._seed, model, 2).call(dataclasses.replace(row))
        except (ApiError, KeyError) as error:
            raise Finding("wrong", f"{where} cannot have an answer: {error}") from None
        count = len(claim.response.get("choices", [claim]))
        each = call.request.n or max(count // len(call.requests), 1)
        if count != each * len(call.requests):
            raise Finding(
                "wrong", f"{where} asks for {each * len(call.requests)} answers, not {count}"
            )
        prompt, sample = divmod(claim.index, each)
        if (request := call.requests[prompt]).prompt != receipt.prompt_token_ids:
            own = request.identity and request.identity.chat_template
            if (
                call.chat
                and receipt.identity is not UNSET
                and receipt.identity.chat_template != own
            ):
                remedy = "give the job's --date, template and template variables"
                raise Finding("not_checkable", f"it was made with another chat template; {remedy}")
            raise Finding("wrong", f"its prompt is not that of {where}")
        if name := _differing(receipt, call, request, sample):
            hint = "; is --seed the job's?" * (name == "seed")
            raise Finding("wrong", f"its {name} is not that of {where}{hint}")
