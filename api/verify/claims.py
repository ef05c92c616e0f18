"""Finds the answers in whatever was saved: responses, rows of a batch, results or receipts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.api.batch.records import Record, RecordError
from lockstep.api.outputs import RequestOutput
from lockstep.api.receipts import VERSION_KEY
from lockstep.api.verify.translated import as_chat, is_translated
from lockstep.api.verify.verdict import Finding


@dataclass
class Claim:
    """One answer, unchecked. `finding` is set if there is nothing to compute."""

    receipt: object = None
    index: int = 0
    id: str | None = None
    choice: Mapping[str, Any] = field(default_factory=dict)  # empty for a bare receipt
    response: Mapping[str, Any] = field(default_factory=dict)
    finding: Finding | None = None
    failed_line: int | None = None  # of a job's input, if this is its error row


def _unusable(reason: str, name: str | None = None, index: int = 0) -> Claim:
    return Claim(id=name, index=index, finding=Finding("not_checkable", reason))


def _error(name: str | None, error: object = None) -> Claim:
    line = error.get("line") if isinstance(error, Mapping) else None
    finding = Finding("skipped", "it is an error, not an answer")
    return Claim(id=name, finding=finding, failed_line=line if type(line) is int else None)


def _of_result(result: RequestOutput) -> Iterator[Claim]:
    if result.error:
        yield _error(result.request_id)
        return
    for output in result.outputs:
        try:
            yield Claim(result.receipt(output.index), output.index, result.request_id)
        except ValueError as error:
            yield _unusable(str(error), result.request_id, output.index)


def _is_last_chunk(choice: Mapping[str, Any], response: Mapping[str, Any]) -> bool:
    """A completion's chunk looks like a response, but for its usage and the start of its text."""
    text, receipt = choice.get("text"), choice["receipt"]
    whole = receipt.get("text") if isinstance(receipt, Mapping) else None
    if not (isinstance(text, str) and isinstance(whole, str)):
        return "delta" in choice
    return not response.get("usage") and text != whole and whole.endswith(text)


def _of_response(response: Mapping[str, Any], name: str | None) -> Iterator[Claim]:
    for index, choice in enumerate(response["choices"]):
        if not isinstance(choice, Mapping) or choice.get("receipt") is None:
            reason = 'it has no receipt; ask for one with "receipt": true or --receipts'
            yield _unusable(reason, name, index)
        elif _is_last_chunk(choice, response):
            yield _unusable("it is a piece of a stream; give its receipt alone", name, index)
        else:
            yield Claim(choice["receipt"], index, name, choice, response)


def claims_in(saved: Any) -> Iterator[Claim]:
    """At least one, so that nothing passes unseen."""
    if isinstance(saved, RequestOutput):
        yield from _of_result(saved)
        return
    try:
        saved = saved.value() if isinstance(saved, Record) else saved
    except RecordError as error:
        yield _unusable(str(error))
        return
    if hasattr(saved, "model_dump"):  # The official clients' responses.
        saved = saved.model_dump()
    fields = saved if isinstance(saved, Mapping) else {}
    name = next((str(n) for k in ("custom_id", "id") if (n := fields.get(k)) is not None), None)
    wrapped = fields.get("response")
    body = wrapped.get("body") if isinstance(wrapped, Mapping) else fields
    body = body if isinstance(body, Mapping) else {}
    if VERSION_KEY in fields:
        yield Claim(fields)
    elif is_translated(body):
        try:
            yield from _of_response(as_chat(body), name)
        except (ValueError, TypeError, RecursionError) as error:
            reason = f"the response is malformed: {str(error)!r:.200}"
            yield Claim(id=name, finding=Finding("wrong", reason))
    elif isinstance(body.get("choices"), list) and body["choices"]:
        yield from _of_response(body, name)
    elif fields.get("receipt") is not None and fields.keys() & {"text", "message", "delta"}:
        yield from _of_response({"choices": [fields]}, name)
    elif fields.get("receipt") is not None:
        yield Claim(fields["receipt"], id=name)
    elif fields.get("error") or body.get("error"):
        yield _error(name, fields.get("error"))
    else:
        yield _unusable("it is not a response, a row of a batch's output or a receipt", name)
