"""The server's log, and the id by which one request is followed through it."""

import json
import logging
import re
import uuid
from contextvars import ContextVar
from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUEST_ID = ContextVar("request_id", default="")

_USABLE_ID = re.compile(r"[A-Za-z0-9_.:/@+=-]{1,128}")
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """An id that could be taken for anything else in a log or a header is replaced."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        REQUEST_ID.set(own := given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex)

        async def returning(message: Message) -> None:
            if message["type"] == "http.response.start":  # Anthropic's clients read the second.
                ids = [(name, own.encode()) for name in (b"x-request-id", b"request-id")]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            await send(message)

        try:
            await app(scope, receive, returning)
        finally:
            REQUEST_ID.set("")  # The connection's next request may start in this context.

    return identified


def _request_id(record: logging.LogRecord) -> str:
    return getattr(record, "request_id", "") or REQUEST_ID.get()


class _Text(logging.Formatter):
    """Only a record's first line starts at the margin, so no text can pose as a record."""

    def format(self, record: logging.LogRecord) -> str:
        text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], super().format(record))
        own = f" [{id}]" if (id := _request_id(record)) else ""
        return f"{record.name}{own}: " + text.replace("\n", "\n  ")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": _request_id(record),
            "traceback": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def set_log_format(name: str) -> None:
    logging.captureWarnings(True)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_Json() if name == "json" else _Text())
