"""From a row of the input to the engine's requests, and from their outputs to a row of the output.

A row's bytes follow from the row, its place and the job's basis: no clock, host or neighbour.
"""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.api.batch.parts import Result
from lockstep.api.batch.records import Record, RecordError
from lockstep.api.batch.rows_v1 import to_format_1
from lockstep.api.engine import LLMEngine
from lockstep.api.openai import ApiError, Call, Options
from lockstep.api.openai.prepare import seed_from
from lockstep.api.outputs import RequestOutput
from lockstep.api.protocols import PROTOCOLS, Protocol
from lockstep.cluster.declaration import nearest

logger = logging.getLogger("lockstep")

_ENVELOPE = ("custom_id", "id", "method", "url", "body")
_MOST_NOTICES = 20


@dataclass(slots=True)
class Row:
    number: int  # from 1. It is the line, but for blank lines and indented JSON.
    line: int
    id: str | int | None = None
    fields: Any = None
    error: ApiError | None = None
    protocol: Protocol | None = None  # once it has been translated

    @property
    def key(self) -> bytes:
        """What its seed and the ids in its result come from."""
        if self.id is None:
            return b"row %d" % self.number
        return b"id " + str(self.id).encode(errors="surrogatepass")


def _fault(code: str, message: str, param: str | None = None) -> ApiError:
    return ApiError(message, param, code=code)


def _identify(row: Row, record: Record, seen: dict[bytes, int]) -> None:
    try:
        row.fields = fields = record.value()
    except RecordError as error:
        raise _fault(error.code, str(error)) from None
    if not isinstance(fields, dict):
        raise _fault("invalid_request", 'a row must be a JSON object, such as {"prompt": "..."}')
    name = "id" if fields.get("custom_id") is None else "custom_id"
    if (given := fields.get(name)) is None:
        return
    if type(given) is float and given.is_integer() and abs(given) < 2**53:
        given = int(given)  # as pandas writes a column of integers that has a gap
    if type(given) not in (str, int):
        raise _fault("invalid_request", f"{name} must be a string or an integer", name)
    row.id = given
    key = hashlib.sha256(row.key).digest()[:15]
    if key in seen:
        raise _fault("duplicate_custom_id", f"its {name} was used on line {seen[key]}", name)
    seen[key] = row.line


def read_rows(records: Iterable[Record]) -> Iterator[Row]:
    seen: dict[bytes, int] = {}
    for number, record in enumerate(records, 1):
        row = Row(number, record.line)
        try:
            _identify(row, record, seen)
        except ApiError as error:
            row.error = error
        yield row


def _request(fields: dict[str, Any]) -> tuple[Protocol, Any]:
    url, body = fields.get("url"), fields.get("body")
    # A plain row may have columns of its own called body or url.
    plain = any(fields.get(name) is not None for name in ("prompt", "messages", "prompt_token_ids"))
    if plain or ("body" not in fields and url is None):
        body = {name: value for name, value in fields.items() if name not in _ENVELOPE}
        if (ids := body.pop("prompt_token_ids", None)) is not None:
            body["prompt"] = ids
    else:
        if (method := fields.get("method")) not in (None, "POST", "post"):
            raise _fault("invalid_request", f"method must be POST, not {method!a:.80}", "method")
        if not isinstance(body, dict):
            raise _fault("invalid_request", "body must be a JSON object", "body")
        if url is not None:
            if (kind := PROTOCOLS.get("/v1" + str(url).removeprefix("/v1"))) is None:
                message = f"url must be one of {', '.join(PROTOCOLS)}, not {url!a:.80}"
                raise _fault("invalid_url", message, "url")
            return kind, body
    chat, completion = body.get("messages") is not None, body.get("prompt") is not None
    if chat == completion:
        has = "both" if chat else f"only {', '.join(map(ascii, fields)) or 'braces':.200}"
        raise _fault("invalid_request", f"a row needs a prompt or messages, and this has {has}")
    body.pop("prompt" if chat else "messages", None)
    return PROTOCOLS["/v1/chat/completions" if chat else "/v1/completions"], body


def _hash(seed: int, key: bytes) -> str:
    return hashlib.sha256(b"%d " % seed + key).hexdigest()


def name_of(row: Row, seed: int) -> str:
    """What the ids in its answer end with."""
    return _hash(seed, row.key)[16:48]


class Translator:
    def __init__(
        self, engine: LLMEngine, options: Options, seed: int, model: str, row_format: int
    ) -> None:
        self._row_format = row_format
        self._engine, self._options, self._model = engine, options, model
        self._seed = seed
        self._noticed: set[str] = set()

    def _notice(self, row: Row, what: str, hint: str = "") -> None:
        self._noticed.add(what)
        logger.warning("line %d, and any like it: %s%s", row.line, what, hint)

    def _is_news(self, what: str) -> bool:
        return what not in self._noticed and len(self._noticed) < _MOST_NOTICES

    def call(self, row: Row) -> Call:
        """Raises an `ApiError` for a bad row."""
        if row.error:
            raise row.error
        row.protocol, body = _request(row.fields)
        seed = seed_from(_hash(self._seed, row.key))
        try:
            call = row.protocol.prepare(
                body, self._engine, dataclasses.replace(self._options, seed=seed)
            )
        except ApiError:
            raise
        except (ValueError, OverflowError, RecursionError) as error:
            raise _fault("invalid_request", str(error)) from None
        unknown = call.unknown_fields()
        if body is row.fields.get("body"):
            unknown += [name for name in row.fields if name not in _ENVELOPE]
        for name in unknown:
            if self._is_news(what := f"the field {name!r:.60} is ignored"):
                known = type(call.source or call.request).model_fields
                self._notice(row, what, "" if name in known else nearest(name[:60], known))
        asked = call.request.model
        if asked not in (None, self._model) and self._is_news(what := f"it asks for {asked!r:.80}"):
            self._notice(row, what, f", and is answered by {self._model}")
        call.model, row.fields = self._model, None
        return call

    def answered(self, row: Row, call: Call, outputs: Sequence[RequestOutput]) -> Result:
        """Raises an `ApiError` if the engine failed one of its requests."""
        name = name_of(row, self._seed)
        assert row.protocol
        body = row.protocol.whole(call, outputs, call.id_prefix + name, created=0, cached=False)
        if self._row_format == 1 and not call.source:
            to_format_1(body, call, outputs)
        response = {"status_code": 200, "request_id": f"req_{name}", "body": body}
        return _result(row, name, response, None)

    def failed(self, row: Row, error: ApiError) -> Result:
        fields = {
            "code": error.code or "invalid_request",
            "message": f"line {row.line}: {error}",
            "param": error.param,
            "line": row.line,
        }
        return _result(row, _hash(self._seed, b"row %d" % row.number)[16:48], None, fields)


def _result(row: Row, name: str, response: object, error: object) -> Result:
    fields = {"id": f"batch_req_{name}", "custom_id": row.id, "response": response, "error": error}
    return Result(row.number, error is not None, _encode(fields).encode() + b"\n")


# In ASCII, so that no reader finds a line break or another encoding in an answer.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
