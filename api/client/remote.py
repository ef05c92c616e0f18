"""The server that the user has named."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp


class RemoteError(ValueError):
    """The server did not answer, or not as OpenAI's protocol says."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def expecting(what: str) -> Iterator[None]:
    """For reading a reply, which may have any shape."""
    try:
        yield
    except RemoteError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise RemoteError(f"the server's reply is not {what}: {error!r:.200}") from None


class Remote:
    def __init__(self, root: str, session: aiohttp.ClientSession) -> None:
        self._root, self._session = root, session

    @asynccontextmanager
    async def _send(self, path: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        url, method = self._root + path, "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, url, json=body, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    text = (await reply.content.read(400)).decode(errors="replace")
                    raise RemoteError(f"{url} answered {reply.status}: {text!r}", reply.status)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RemoteError(f"{url} did not answer: {str(error) or 'timed out'}") from None

    async def call(self, path: str, body: Any = None) -> Any:
        async with self._send(path, body) as reply:
            raw = await reply.read()
        with expecting("JSON"):
            return json.loads(raw)

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[Any]:
        async with self._send(path, body | {"stream": True}) as reply:
            done = False
            async for line in reply.content:
                if not line.startswith(b"data:") or (done := line[5:].strip() == b"[DONE]"):
                    continue
                with expecting("a stream of JSON"):
                    if error := (chunk := json.loads(line[5:])).get("error"):
                        raise RemoteError(f"the stream ended with {error!r:.300}")
                yield chunk
            if not done:
                raise RemoteError("the stream was cut off")

    async def first_model(self) -> str:
        reply = await self.call("/models")
        with expecting("a list of models"):
            return str(reply["data"][0]["id"])


@asynccontextmanager
async def connect(base_url: str, api_key: str | None, timeout: float) -> AsyncIterator[Remote]:
    """A URL with no path gets /v1."""
    parts = urlsplit(root := base_url.rstrip("/"))
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise RemoteError(f"--base-url must be like http://127.0.0.1:8000/v1, not {base_url!r}")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=timeout),
    ) as session:
        yield Remote(root if parts.path else f"{root}/v1", session)
