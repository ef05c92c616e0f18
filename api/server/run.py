"""Starts the engine and the server, and drains them at the end."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import ssl
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import uvicorn

from lockstep.api.async_llm import AsyncLLM
from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.config.server_settings import ServerSettings, as_list
from lockstep.api.server.app import create_app
from lockstep.api.server.connection import KEEP_ALIVE_SECONDS, Connection, noting_requests
from lockstep.api.server.logs import set_log_format, with_request_ids
from lockstep.api.server.service import Service
from lockstep.cluster.declaration import SettingError
from lockstep.cluster.errors import ClusterError

logger = logging.getLogger("lockstep")

_LAST_WRITES_SECONDS = 2
_SWITCH_SECONDS = 0.0005


def _keys(settings: ServerSettings) -> list[str]:
    inherited = os.environ.get("LOCKSTEP_API_KEY", os.environ.get("VLLM_API_KEY"))
    keys = as_list(settings.api_key) or as_list(inherited)
    if not all(keys := [key.strip() for key in keys]):
        # Most likely an unset shell variable, which must not leave the server open.
        raise SettingError("the API key is empty; give one, or leave it unset for no key")
    return keys


def _check_certificate(settings: ServerSettings) -> None:
    if settings.ssl_certfile or settings.ssl_keyfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile or "", settings.ssl_keyfile, "")
        except OSError as error:
            raise SettingError(f"ssl_certfile and ssl_keyfile cannot be used: {error}") from None


def _cannot_listen(settings: ServerSettings, error: Exception) -> SettingError:
    return SettingError(f"cannot listen on {settings.host}, port {settings.port}: {error}")


def _bind(settings: ServerSettings) -> socket.socket:
    try:
        *kind, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(settings, error) from None
    return listener


def _exit_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


class _Server(uvicorn.Server):
    def __init__(self, service: Service, keys: list[str]) -> None:
        self._service, settings = service, service.settings
        protocol: Any = partial(Connection, settings)
        config = uvicorn.Config(
            noting_requests(with_request_ids(create_app(service, keys))),
            http=protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=settings.uvicorn_log_level,
            access_log=not settings.disable_uvicorn_access_log,
            server_header=False,
            root_path=settings.root_path,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + _LAST_WRITES_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._service.settings
        try:
            await super().startup(sockets)
        except OSError as error:  # Another server took the port while the model loaded.
            raise _cannot_listen(settings, error) from None
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            scheme = "https" if settings.ssl_certfile else "http"
            url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
            logger.info("serving %s at %s", self._service.options.model_names[0], url)

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # twice a second
            self._service.places.shed_unread()
        return await super().on_tick(counter) or self._service.llm.errored

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        timeout = self._service.settings.shutdown_timeout
        asyncio.get_running_loop().call_later(timeout, self._service.interrupt)
        await super().shutdown(sockets)


def serve(engine_args: EngineArgs, settings: ServerSettings) -> None:
    """Until SIGTERM or SIGINT. If the engine gives up, it raises a `ClusterError`."""
    set_log_format(settings.log_format)
    keys = _keys(settings)
    if settings.enable_training_routes and not keys:
        raise SettingError("enable_training_routes needs api_key: they can replace the model")
    _check_certificate(settings)
    with suppress(ValueError):  # Each stream takes a file descriptor.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(settings))  # First, since the model takes long.
        if not keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("there is no API key, so anyone who reaches %s is served", settings.host)
        _exit_on_sigterm()
        llm = AsyncLLM(engine_args)
        stack.callback(llm.shutdown)
        _exit_on_sigterm()  # Ray sets its own. uvicorn calls this one once it has drained.
        service = Service(llm, settings)
        stack.callback(service.close)
        gc.freeze()  # Or each full collection walks all of torch and transformers, mid-stream.
        # Or a thread that reads a large body holds up each native call of a step by 5 ms.
        sys.setswitchinterval(_SWITCH_SECONDS)
        _Server(service, keys).run([listener])
        if error := llm.dead_error:
            if not isinstance(error, ClusterError):
                logger.error("the engine failed", exc_info=error)
            raise ClusterError(f"the engine has stopped: {error}")
