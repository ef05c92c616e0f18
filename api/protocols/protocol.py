"""What a protocol provides, and the two that need no translation."""

import typing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from lockstep.api.engine import LLMEngine
from lockstep.api.openai import ApiError, Call, Chunker, Kind, Options, prepare_call, response_body
from lockstep.api.outputs import RequestOutput

Json: TypeAlias = dict[str, Any]


class Events(typing.Protocol):
    """Makes the events of one stream."""

    def chunks(self, prompt: int, result: RequestOutput) -> Iterable[Json]:
        """For a delta of `call.requests[prompt]`. One that failed raises an `ApiError`."""

    def last(self) -> Iterable[Json]: ...

    def failure(self, error: ApiError) -> Json: ...


class Protocol(ABC):
    named_events = True
    """Whether each event is sent under its `type`. If not, a stream ends with [DONE]."""

    @abstractmethod
    def prepare(self, body: Any, engine: LLMEngine, options: Options) -> Call:
        """Raises an `ApiError` that names the field at fault. Any thread may call it."""

    @abstractmethod
    def whole(
        self, call: Call, results: Sequence[RequestOutput], id: str, created: int, cached: bool
    ) -> Json:
        """Without `cached`, nothing in it depends on what the prefix cache held."""

    @abstractmethod
    def events(self, call: Call, id: str, created: int) -> Events: ...

    def error_body(self, error: ApiError) -> Json:
        return error.body()


class Completions(Protocol):
    named_events = False

    def __init__(self, kind: Kind) -> None:
        self._kind = kind

    def prepare(self, body: Any, engine: LLMEngine, options: Options) -> Call:
        return prepare_call(self._kind, body, engine, options)

    def whole(
        self, call: Call, results: Sequence[RequestOutput], id: str, created: int, cached: bool
    ) -> Json:
        return response_body(call, results, id, created, cached)

    def events(self, call: Call, id: str, created: int) -> Events:
        return Chunker(call, id, created)
