"""vLLM's routes for a trainer, which can replace the model. They exist only if they are enabled."""

import asyncio
import logging
import tempfile
from collections.abc import Awaitable
from typing import Any, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Struct
from starlette.requests import ClientDisconnect

from lockstep.api.controls.calls import UpdateMode
from lockstep.api.controls.operations import PauseMode
from lockstep.api.openai import ApiError
from lockstep.api.server.guards import json_response
from lockstep.api.server.service import Service
from lockstep.cluster.weights.updates import Staging

logger = logging.getLogger("lockstep")

_T = TypeVar("_T")


class _Pausing(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False
    level: Literal[0, 1, 2] = 1


class _Updating(Struct):
    mode: UpdateMode = "wait"


class _Body(Struct):
    """The fields of all the routes."""

    init_info: dict[str, Any] | None = None
    update_info: dict[str, Any] | None = None
    path: str | None = None
    is_checkpoint_format: bool = True
    weight_version: str | None = None
    new_version: str | None = None
    request_ids: list[str] | None = None


def _as(kind: type[_T], value: object, strict: bool = True) -> _T:
    try:
        return msgspec.convert(value, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ApiError(f"{error!s:.300}") from None


def _query(kind: type[_T], request: Request) -> _T:
    return _as(kind, dict(request.query_params), strict=False)


async def _done(call: Awaitable[_T]) -> _T:
    try:
        return await call
    except ValueError as error:
        raise error if isinstance(error, ApiError) else ApiError(str(error)) from None


async def _upload(service: Service, request: Request, mode: UpdateMode) -> str:
    """The body is a safetensors file. It is spooled, since it may be larger than memory."""
    llm, seconds = service.llm, service.settings.upload_timeout
    most, received = llm.engine.most_update_bytes, 0
    too_large = ApiError(
        f"the body has more than {most} bytes, far more than the model", status=413
    )
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        with tempfile.TemporaryFile(dir=llm.engine.args.weight_staging_dir) as file:
            async with asyncio.timeout(seconds) as silence:
                async for piece in request.stream():
                    silence.reschedule(asyncio.get_running_loop().time() + seconds)
                    if (received := received + len(piece)) > most:
                        raise too_large
                    file.write(piece)
            file.flush()

            def fill(staging: Staging) -> None:
                staging.add_upload(file.fileno())

            return await _done(asyncio.to_thread(llm.blocking.update_from, fill, mode))
    except ClientDisconnect:
        logger.warning("an update comes to nothing: its sender left after %d bytes", received)
        raise
    except TimeoutError:
        message = f"the body stopped for upload_timeout, which is {seconds:g} s"
        raise ApiError(message, status=408, code="upload_timeout") from None
    except OSError as error:
        message = f"the body cannot be kept: {error.strerror}; set weight_staging_dir"
        raise ApiError(message, status=507) from None


def training_routes(service: Service) -> APIRouter:
    router, llm = APIRouter(), service.llm

    async def body_of(request: Request) -> _Body:
        sized = request.headers.get("content-length", "0") != "0"
        if not (sized or "transfer-encoding" in request.headers):
            return _Body()
        return (await service.read(request, lambda body: _as(_Body, body)))[0]

    @router.post("/pause")
    async def pause(request: Request) -> Response:
        asked = _query(_Pausing, request)
        mode = "wait" if asked.wait_for_inflight_requests else asked.mode
        await _done(llm.pause_generation(mode=mode, clear_cache=asked.clear_cache))
        return json_response({"status": "paused"})

    @router.post("/resume")
    async def resume() -> Response:
        await llm.resume_generation()
        return json_response({"status": "resumed"})

    @router.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": await llm.is_paused()})

    @router.post("/abort_requests")
    async def abort_requests(request: Request) -> Response:
        ids = (await body_of(request)).request_ids
        names = service.unfinished(ids or None)
        await llm.abort(names)
        return json_response({"status": "aborted", "aborted": len(names)})

    @router.post("/sleep")
    async def sleep(request: Request) -> Response:
        asked = _query(_Pausing, request)
        await _done(llm.sleep(asked.level, asked.mode))
        return json_response({"status": "sleeping", "level": asked.level})

    @router.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        tags = request.query_params.getlist("tags") or None
        awake = await _done(llm.wake_up(tags))
        return json_response({"status": "awake" if awake else "sleeping", "tags": tags})

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await llm.is_sleeping()})

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        return json_response({"success": await llm.reset_prefix_cache()})

    @router.post("/reset_mm_cache")
    @router.post("/reset_encoder_cache")
    async def reset_encoder_cache() -> Response:
        return json_response({"success": True})

    @router.get("/get_world_size")
    async def get_world_size() -> Response:
        return json_response({"world_size": llm.blocking.get_world_size()})

    @router.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(request: Request) -> Response:
        await _done(llm.init_weight_transfer_engine(await body_of(request)))
        return json_response({"message": "Weight transfer initialized"})

    @router.post("/shutdown_weight_transfer_engine")
    async def shutdown_weight_transfer_engine() -> Response:
        await llm.shutdown_weight_transfer_engine()
        return json_response({"message": "Weight transfer shut down"})

    @router.post("/start_weight_update")
    async def start_weight_update(request: Request) -> Response:
        await _done(llm.start_weight_update((await body_of(request)).is_checkpoint_format))
        return json_response({"message": "Weight update started"})

    @router.post("/update_weights")
    async def update_weights(request: Request) -> Response:
        mode = _query(_Updating, request).mode
        if request.headers.get("content-type") == "application/octet-stream":
            fingerprint = await _upload(service, request, mode)
        elif (path := (body := await body_of(request)).path) is not None:

            def fill(staging: Staging) -> None:
                staging.add_checkpoint(path, may_unpickle=False)

            fingerprint = await _done(asyncio.to_thread(llm.blocking.update_from, fill, mode))
        elif body.update_info is not None:
            fingerprint = await _done(llm.update_weights(body, mode))
        else:
            raise ApiError("give update_info or path, or send a safetensors file as the body")
        return json_response({"message": "Weights updated", "system_fingerprint": fingerprint})

    @router.post("/finish_weight_update")
    async def finish_weight_update(request: Request) -> Response:
        await _done(llm.finish_weight_update((await body_of(request)).weight_version))
        done = {"message": "Weight update finished", "system_fingerprint": llm.fingerprint}
        return json_response(done)

    @router.post("/update_weight_version")
    async def update_weight_version(request: Request) -> Response:
        if (version := (await body_of(request)).new_version) is None:
            raise ApiError("new_version is missing", "new_version")
        await llm.update_weight_version(version)
        return json_response({"success": True, "new_version": version})

    @router.get("/weight_info")
    async def weight_info() -> Response:
        version = await llm.get_weight_version()
        return json_response({"weight_version": version, "system_fingerprint": llm.fingerprint})

    return router
