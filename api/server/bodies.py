"""Receives and parses the bodies of requests, within limits on each and on all together."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from lockstep.api.config.server_settings import ServerSettings
from lockstep.api.openai import ApiError

_ALWAYS_TAKEN = 64 << 10  # bytes. A connection's own buffers hold as much.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{'))


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    counted: int = 0
    evicted: bool = False


class Uploads:
    """Only the event loop uses it."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._most = max(settings.max_upload_bytes, settings.max_body_bytes)
        self._held = 0
        self._unfinished: dict[_Upload, None] = {}  # the longest silent first

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """It counts towards `max_upload_bytes` until the block is left."""
        # A web page can post other types to another origin without asking it first.
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind != "application/json":
            raise ApiError("the body must be JSON, with Content-Type: application/json", status=415)
        self._check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(self._settings.upload_timeout))
        try:
            await self._receive(request, upload)
            yield upload.body
        finally:
            self._release(upload)

    def _check_size(self, size: int) -> None:
        if size > (most := self._settings.max_body_bytes):
            raise ApiError(f"the body has more than max_body_bytes, which is {most}", status=413)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        try:
            async with upload.deadline:
                async for piece in request.stream():
                    if upload.evicted:
                        break
                    self._check_size(len(upload.body) + len(piece))
                    upload.body += piece
                    if len(upload.body) > _ALWAYS_TAKEN:
                        self._count(upload)
        except TimeoutError:
            if not upload.evicted:
                seconds = self._settings.upload_timeout
                message = f"the body did not arrive within upload_timeout, which is {seconds:g} s"
                raise ApiError(message, status=408, code="upload_timeout") from None
        if upload.evicted:
            message = f"other bodies fill max_upload_bytes, which is {self._most}; try again later"
            raise ApiError(message, status=429, code="uploads_full")
        self._unfinished.pop(upload, None)

    def _count(self, upload: _Upload) -> None:
        """Stalled uploads make way for those that are arriving."""
        self._held += len(upload.body) - upload.counted
        upload.counted = len(upload.body)
        self._unfinished.pop(upload, None)
        self._unfinished[upload] = None
        while self._held > self._most:
            stalest = next(iter(self._unfinished))
            self._release(stalest)
            stalest.evicted = True
            if not stalest.deadline.expired():
                stalest.deadline.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        self._unfinished.pop(upload, None)
        self._held -= upload.counted
        upload.counted, upload.body = 0, bytearray()


def _items(raw: bytes | bytearray, most: int) -> int:
    """The strings, lists and objects of a JSON text, or a larger number that is within `most`."""
    roughly = raw.count(b'"') // 2 + raw.count(b"[") + raw.count(b"{")
    if roughly <= most or b"\0" in raw:  # In UTF-16, any character may hold a quote's byte.
        return roughly
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if (strings := marks.count(b'"') // 2) > most:
        return strings
    return strings + sum(map(len, marks.split(b'"')[::2]))


def parse_json(raw: bytes | bytearray, settings: ServerSettings) -> Any:
    """Items are counted first, since two bytes of JSON can take hundreds once parsed."""
    if _items(raw, most := settings.max_body_items) > most:
        raise ApiError(
            f"the body has more strings, lists and objects than max_body_items, which is {most}",
            status=413,
        )
    try:
        return json.loads(raw)
    except RecursionError:
        raise ApiError(f"the body is nested more than {settings.max_nesting} levels deep") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error!s:.200}") from None
