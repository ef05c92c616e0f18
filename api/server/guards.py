"""What every request passes before a route sees it, and how failures reach the client."""

import hmac
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.api.openai import ApiError
from lockstep.api.protocols import PROTOCOLS
from lockstep.api.server.encoding import encode
from lockstep.cluster.errors import ClusterError

logger = logging.getLogger("lockstep")

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    """Hosts, paths and tracebacks are for the log, not for clients."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClusterError):
        return ApiError("the engine has stopped; the server's log says why", status=503)
    logger.error("a request failed", exc_info=error)
    return ApiError("the server failed on this request; its log says why", status=500)


def error_body(error: ApiError, scope: Scope) -> dict[str, Any]:
    route = scope["path"].removeprefix(scope["root_path"]).removesuffix("/count_tokens")
    return PROTOCOLS[route].error_body(error) if route in PROTOCOLS else error.body()


class Guard:
    """Asks for the key, and answers any exception in the shape of the route's protocol."""

    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        open_paths: Collection[str],
        count_error: Callable[[int], None],
    ) -> None:
        self._app, self._open_paths, self._count_error = app, open_paths, count_error
        self._keys = [key.encode() for key in keys]

    def _admits(self, scope: Scope) -> bool:
        if not self._keys or scope["path"].removeprefix(scope["root_path"]) in self._open_paths:
            return True
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        offered = [own.strip().encode("latin-1") for own in given]
        return sum(hmac.compare_digest(own, key) for own in offered for key in self._keys) > 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            if not self._admits(scope):
                message = (
                    "the API key is missing or wrong; send Authorization: Bearer KEY, or x-api-key"
                )
                raise ApiError(message, status=401, code="invalid_api_key")
            await self._app(scope, receive, noting)
        except ClientDisconnect:
            pass
        except Exception as cause:
            if started:
                raise
            error = as_api_error(cause)
            self._count_error(error.status)
            response = json_response(
                error_body(error, scope), error.status, _HEADERS.get(error.status)
            )
            await response(scope, receive, send)
