"""Streams answers to asyncio. A thread steps the engine, so the event loop never waits for it."""

import asyncio
import atexit
import itertools
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.controls.calls import AsyncControls
from lockstep.api.controls.operations import Operation
from lockstep.api.engine import LLMEngine, refuse_lacking
from lockstep.api.outputs import RequestOutput
from lockstep.api.request.inputs import PromptType, plain_prompt
from lockstep.api.request.output_queue import OutputQueue, wake
from lockstep.cluster.errors import ClusterError
from lockstep.cluster.fleet.status import Status
from lockstep.scheduler import plain
from lockstep.scheduler.sampling_params import SamplingParams

_WATCH_SECONDS = 0.5


class AsyncLLM(AsyncControls):
    def __init__(self, engine_args: EngineArgs) -> None:
        self.engine = LLMEngine(engine_args, serving=True)
        super().__init__(self.engine, self._await_operation)
        self.model_config, self.tokenizer = self.engine.model_config, self.engine.tokenizer
        self.dead_error: Exception | None = None
        self._status = self.engine.status()
        self._queues: dict[str, OutputQueue] = {}  # the engine's thread's own
        self._under_way: deque[tuple[Operation, Future[None]]] = deque()  # and so are these
        self._groups = itertools.count(1)
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock, self._stopping = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="lockstep-engine", daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        return cls(engine_args)

    @property
    def fingerprint(self) -> str:
        return self.engine.fingerprint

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
        refuse_lacking(lora_request=lora_request)
        priority = self.engine.checked_priority(priority)
        request_id = plain.request_id(request_id)
        # Copies, made before the first wait, since the caller may change its own for the next call.
        request = await asyncio.to_thread(
            self.engine.prepare,
            plain_prompt(prompt),
            sampling_params.clone()
            if isinstance(sampling_params, SamplingParams)
            else sampling_params,
            plain.data("tokenization_kwargs", tokenization_kwargs),
        )
        request.priority = priority
        with self.submit(OutputQueue({request_id: request})) as queue:
            while not queue.ended:
                for output in await queue.take():
                    yield output

    @contextmanager
    def submit(self, queue: OutputQueue) -> Iterator[OutputQueue]:
        """Runs what `engine.prepare` has returned. Leaving aborts whatever is unfinished."""
        queue.group = next(self._groups)
        self._call(partial(self._add, queue))
        try:
            yield queue
        finally:
            if not queue.ended:
                with suppress(Exception):  # A dead engine has nothing to abort.
                    self._call(partial(self._abandon, queue))

    def set_stalled(self, queue: OutputQueue, stalled: bool) -> None:
        """While its reader takes nothing, a queue's requests give way to all others."""
        with suppress(Exception):  # A dead engine has nothing to schedule.
            self._call(partial(self.engine.set_stalled, queue.group, stalled))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request ends with an output whose `finish_reason` is "abort"."""
        names = plain.request_ids(request_id)
        self._call(lambda: self._forward(self.engine.abort(names)))

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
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
        with self._lock:  # The thread closes the engine only after it has had the lock.
            self._stopping = True
            self.engine.wake()
        self._thread.join()

    def _call(self, call: Callable[[], object]) -> None:
        with self._lock:
            if self.dead_error:
                raise self.dead_error
            self._calls.put(call)
        self.engine.wake()

    def _await_operation(self, operation: Operation) -> None:
        done: Future[None] = Future()
        self._call(partial(self._under_way.append, (operation, done)))
        done.result()

    def _advance_operations(self) -> None:
        while self._under_way:
            operation, done = self._under_way[0]
            try:
                next(operation)
                return
            except StopIteration:
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)
            self._under_way.popleft()

    def _add(self, queue: OutputQueue) -> None:
        try:
            for name, request in queue.requests.items():
                self.engine.add_prepared(name, request, queue.group)
                self._queues[name] = queue
        except Exception as error:
            queue.fail(error)

    def _abandon(self, queue: OutputQueue) -> None:
        # A name may belong to another queue.
        names = [name for name in queue.requests if self._queues.get(name) is queue]
        for name in names:
            del self._queues[name]
        self.engine.abort_request(names)

    def _forward(self, outputs: list[RequestOutput]) -> None:
        ready = []
        for output in outputs:
            queue = self._queues[output.request_id]
            if output.finished:
                del self._queues[output.request_id]
            if queue.put(output):
                ready.append(queue)
        wake(ready)

    def _run_calls(self) -> None:
        while not self._calls.empty():
            self._calls.get()()

    def _run(self) -> None:
        error: Exception = ClusterError("the engine has been shut down")
        try:
            while not self._stopping:
                self._run_calls()
                self._advance_operations()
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
        for queue in self._queues.values():
            queue.fail(error)
        self._queues.clear()
        for operation, done in self._under_way:
            operation.close()
            done.set_exception(error)


AsyncLLMEngine = AsyncLLM
