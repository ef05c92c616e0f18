"""Streams answers to asyncio. A thread steps the engine, so the event loop never waits for it."""

import asyncio
import atexit
import queue
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from lockstep.api.engine import LLMEngine, refuse_lacking
from lockstep.api.engine_args import EngineArgs
from lockstep.api.inputs import Prepared, PromptType
from lockstep.api.outputs import RequestOutput
from lockstep.cluster.errors import ClusterError
from lockstep.cluster.status import Status
from lockstep.scheduler.sampling_params import RequestOutputKind, SamplingParams

_WATCH_SECONDS = 0.5


@dataclass(eq=False)
class _Stream:
    """Only its event loop touches `items`."""

    loop: asyncio.AbstractEventLoop
    cumulative: bool
    items: asyncio.Queue[RequestOutput | Exception] = field(default_factory=asyncio.Queue)

    def put(self, item: RequestOutput | Exception) -> None:
        if self.cumulative and isinstance(item, RequestOutput) and not self.items.empty():
            self.items.get_nowait()  # The new one holds all that a slow reader missed.
        self.items.put_nowait(item)


_Delivery = tuple[_Stream, RequestOutput | Exception]


def _put_all(deliveries: list[_Delivery]) -> None:
    for stream, item in deliveries:
        stream.put(item)


def _deliver(deliveries: Iterable[_Delivery]) -> None:
    """Wakes each event loop once, however many streams advanced."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[_Delivery]] = defaultdict(list)
    for delivery in deliveries:
        by_loop[delivery[0].loop].append(delivery)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # That loop has closed.
            loop.call_soon_threadsafe(_put_all, own)


class AsyncLLM:
    def __init__(self, engine_args: EngineArgs) -> None:
        self.engine = LLMEngine(engine_args)
        self.model_config, self.fingerprint = self.engine.model_config, self.engine.fingerprint
        self.tokenizer = self.engine.tokenizer
        self.dead_error: Exception | None = None
        self._status = self.engine.status()
        self._streams: dict[str, _Stream] = {}  # the engine's thread's own
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock, self._stopping = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="lockstep-engine", daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs until one is finished. Closing or cancelling it aborts the request."""
        refuse_lacking(lora_request=lora_request, priority=priority)
        request = await asyncio.to_thread(
            self.engine.prepare, prompt, sampling_params, tokenization_kwargs
        )
        outputs = self.stream(request, request_id)
        try:
            async for output in outputs:
                yield output
        finally:
            await outputs.aclose()

    async def stream(
        self, request: Prepared, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `generate`, for what `engine.prepare` has returned."""
        cumulative = request.params.output_kind is RequestOutputKind.CUMULATIVE
        stream = _Stream(asyncio.get_running_loop(), cumulative)
        self._call(partial(self._add, request_id, request, stream))
        finished = False
        try:
            while not finished:
                if isinstance(item := await stream.items.get(), Exception):
                    raise item
                finished = item.finished
                yield item
        finally:
            if not finished:
                with suppress(Exception):  # A dead engine has nothing to abort.
                    self._call(partial(self._abandon, request_id, stream))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request's stream ends with an output whose `finish_reason` is "abort"."""
        names = [request_id] if isinstance(request_id, str) else list(request_id)
        self._call(lambda: self._forward(self.engine.abort(names)))

    async def reset_prefix_cache(self) -> bool:
        self._call(self.engine.reset_prefix_cache)
        return True

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def status(self) -> Status:
        """As of the last step, or the last half second."""
        return self._status

    @property
    def errored(self) -> bool:
        return self.dead_error is not None

    async def check_health(self) -> None:
        if self.dead_error:
            raise self.dead_error
        if not self._status.healthy:
            raise ClusterError("no replica can serve at the moment")

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        self._stopping = True
        self.engine.wake()
        self._thread.join()

    def _call(self, call: Callable[[], object]) -> None:
        with self._lock:
            if self.dead_error:
                raise self.dead_error
            self._calls.put(call)
        self.engine.wake()

    def _add(self, name: str, request: Prepared, stream: _Stream) -> None:
        try:
            self.engine.add_prepared(name, request)
            self._streams[name] = stream
        except Exception as error:
            _deliver([(stream, error)])

    def _abandon(self, name: str, stream: _Stream) -> None:
        if self._streams.get(name) is stream:  # The id may belong to another request.
            del self._streams[name]
            self.engine.abort_request(name)

    def _forward(self, outputs: list[RequestOutput]) -> None:
        streams = self._streams
        _deliver(
            (streams.pop(o.request_id) if o.finished else streams[o.request_id], o) for o in outputs
        )

    def _run_calls(self) -> None:
        while not self._calls.empty():
            self._calls.get()()

    def _run(self) -> None:
        error: Exception = ClusterError("the engine has been shut down")
        try:
            while not self._stopping:
                self._run_calls()
                outputs = self.engine.poll(_WATCH_SECONDS)
                self._status = self.engine.status()
                self._forward(outputs)
        except Exception as fatal:
            error = fatal
        with self._lock:
            self.dead_error = error
        self.engine.shutdown()
        self._status = self.engine.status()
        self._run_calls()  # Each request that was still to be added gets the engine's error.
        _deliver((stream, error) for stream in self._streams.values())
        self._streams.clear()


AsyncLLMEngine = AsyncLLM
