"""The routes."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from lockstep.api.openai import ApiError, ChatRequest, CompletionRequest, tokens
from lockstep.api.protocols.messages import count_tokens as count_message_tokens
from lockstep.api.protocols.messages.request import CountRequest, MessagesRequest
from lockstep.api.protocols.responses.request import ResponsesRequest
from lockstep.api.server.guards import Guard, error_body, json_response
from lockstep.api.server.service import Service
from lockstep.api.server.training import training_routes

_REFERENCE = "#/components/schemas/{model}"
_BODIES = (
    CompletionRequest,
    ChatRequest,
    ResponsesRequest,
    MessagesRequest,
    CountRequest,
    tokens.TokenizeText,
    tokens.TokenizeChat,
    tokens.DetokenizeRequest,
)


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Error


class MessagesError(BaseModel):
    type: str
    message: str


class MessagesErrorBody(BaseModel):
    type: str
    error: MessagesError


def _takes(*shapes: type[BaseModel]) -> dict[str, Any]:
    """Describes a body that the route reads itself, within limits and off the event loop."""
    schemas = [{"$ref": _REFERENCE.format(model=shape.__name__)} for shape in shapes]
    schema = {"anyOf": schemas} if schemas[1:] else schemas[0]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _no_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']!r:.200}"
    body = error_body(ApiError(message, status=error.status_code), request.scope)
    return json_response(body, error.status_code, error.headers)


def create_app(service: Service, keys: Sequence[str]) -> FastAPI:
    llm, settings, started = service.llm, service.settings, int(time.time())
    app = FastAPI(
        title="Lockstep",
        version=version("lockstep-serve"),
        docs_url=None,  # Those pages load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        responses={status: {"model": ErrorBody} for status in ("4XX", "5XX")},
        exception_handlers={HTTPException: _no_route},
    )
    open_paths = {"/live", "/health", *(["/metrics"] if settings.public_metrics else [])}
    app.add_middleware(Guard, keys, open_paths, service.metrics.error)
    if origins := settings.allowed_origins:
        anything, shown = ["*"], ["x-request-id", "request-id"]
        app.add_middleware(CORSMiddleware, origins, anything, anything, expose_headers=shown)

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "lockstep",
            "root": llm.model_config.model,
            "max_model_len": llm.model_config.max_model_len,
            "system_fingerprint": llm.fingerprint,
        }

    events: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

    @app.post("/v1/completions", openapi_extra=_takes(CompletionRequest), responses=events)
    async def completions(request: Request) -> Response:
        return await service.generate("/v1/completions", request)

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest), responses=events)
    async def chat_completions(request: Request) -> Response:
        return await service.generate("/v1/chat/completions", request)

    @app.post("/v1/responses", openapi_extra=_takes(ResponsesRequest), responses=events)
    async def responses(request: Request) -> Response:
        return await service.generate("/v1/responses", request)

    @app.api_route(
        "/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
    )
    async def stored_response(rest: str) -> Response:
        raise ApiError(
            "Lockstep stores no responses, so it has only POST /v1/responses", status=404
        )

    refusals: dict[int | str, dict[str, Any]] = {
        s: {"model": MessagesErrorBody} for s in ("4XX", "5XX")
    }

    @app.post("/v1/messages", openapi_extra=_takes(MessagesRequest), responses=events | refusals)
    async def messages(request: Request) -> Response:
        return await service.generate("/v1/messages", request)

    @app.post("/v1/messages/count_tokens", openapi_extra=_takes(CountRequest), responses=refusals)
    async def count_tokens(request: Request) -> Response:
        return await service.convert(request, count_message_tokens)

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [card(name) for name in service.options.model_names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in service.options.model_names:
            raise ApiError(f"there is no model {name!r:.100} here", "model", 404, "model_not_found")
        return json_response(card(name))

    @app.post("/tokenize", openapi_extra=_takes(tokens.TokenizeText, tokens.TokenizeChat))
    async def tokenize(request: Request) -> Response:
        return await service.convert(request, tokens.tokenize)

    @app.post("/detokenize", openapi_extra=_takes(tokens.DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        return await service.convert(request, tokens.detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(llm.engine))

    @app.get("/version")
    async def server_version() -> Response:
        model = {
            "arithmetic": llm.engine.identity.arithmetic,
            "system_fingerprint": llm.fingerprint,
        }
        return json_response({"version": app.version} | model)

    @app.get("/live")
    async def live() -> Response:
        return json_response({"status": "live"})

    @app.get("/health")
    async def health() -> Response:
        if llm.errored or not llm.status().healthy:
            raise ApiError("no replica can serve at the moment", status=503, code="unhealthy")
        return json_response({"status": "serving"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(service.metrics.latest(), media_type=CONTENT_TYPE_LATEST)

    if settings.enable_training_routes:
        app.include_router(training_routes(service))

    describe_routes = app.openapi

    def describe() -> dict[str, Any]:
        _, bodies = models_json_schema(
            [(b, "validation") for b in _BODIES], ref_template=_REFERENCE
        )
        description = describe_routes()
        description["components"]["schemas"] |= bodies["$defs"]
        return description

    app.openapi = describe  # type: ignore[method-assign]
    return app
