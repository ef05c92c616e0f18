"""Ends connections that send no request, or take no response. uvicorn would keep them for ever."""

import asyncio
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from lockstep.api.config.server_settings import ServerSettings

logger = logging.getLogger("lockstep")

KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep an idle connection, so that they close it first."""
STALLED_SECONDS = 1.0  # A reader that is only slow makes room more often than this.
_UNSENT_BYTES = 64 << 10


class Connection(asyncio.Protocol):
    """Stands between a transport and uvicorn's protocol, whose arguments it takes."""

    def __init__(
        self, settings: ServerSettings, app_state: dict[str, Any], **arguments: Any
    ) -> None:
        protocol: Any = AutoHTTPProtocol
        self._http = protocol(app_state=app_state | {"connection": self}, **arguments)
        self._settings, self._requests, self._lost = settings, 0, False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._blocked_since: float | None = None

    @staticmethod
    def of(scope: Scope) -> "Connection":
        connection: Connection = scope["state"]["connection"]
        return connection

    @property
    def stalled_for(self) -> float:
        """The seconds for which it has had no room for what is to be sent."""
        return 0.0 if self._blocked_since is None else time.monotonic() - self._blocked_since

    def drop(self, limit: str) -> None:
        """Unlike a close, this does not wait until all has been sent."""
        if self._blocked_since is not None:
            logger.warning("dropping a client that has stopped reading, to keep to %s", limit)
        self._blocked_since = None
        self._transport.abort()

    @contextmanager
    def _serving(self) -> Iterator[None]:
        self._requests += 1
        self._expire("upload_timeout", None)
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                self._expire("upload_timeout", KEEP_ALIVE_SECONDS + self._settings.upload_timeout)

    def _expire(self, limit: str, seconds: float | None) -> None:
        if timer := self._timers.pop(limit, None):
            timer.cancel()
        if seconds is not None and not self._lost:
            self._timers[limit] = asyncio.get_running_loop().call_later(seconds, self.drop, limit)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._http.connection_made(transport)  # First, since TLS may pause writing at once.
        # Or the kernel takes megabytes for a client that reads nothing, and hides the stall.
        with suppress(OSError):
            option = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES
            transport.get_extra_info("socket").setsockopt(*option)
        transport.set_write_buffer_limits(1, 0)  # So that even a last few bytes count as a stall.
        self._expire("upload_timeout", self._settings.upload_timeout)

    def connection_lost(self, error: Exception | None) -> None:
        self._lost, self._blocked_since = True, None
        for limit in list(self._timers):
            self._expire(limit, None)
        self._http.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)

    def eof_received(self) -> None:
        self._http.eof_received()

    def pause_writing(self) -> None:
        self._blocked_since = time.monotonic()
        self._expire("send_timeout", self._settings.send_timeout)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._blocked_since = None
        self._expire("send_timeout", None)
        self._http.resume_writing()


def noting_requests(app: ASGIApp) -> ASGIApp:
    """Tells each connection when it has a request, and so is not idle."""

    async def noting(scope: Scope, receive: Receive, send: Send) -> None:
        with Connection.of(scope)._serving():
            await app(scope, receive, send)

    return noting
