"""Carries outputs from the engine's thread to an event loop."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from lockstep.api.outputs import RequestOutput
from lockstep.api.request.inputs import Prepared
from lockstep.scheduler.sampling_params import RequestOutputKind


def _joined(earlier: RequestOutput, later: RequestOutput) -> RequestOutput:
    """Two deltas as one. Both are used up."""
    samples = {output.index: output for output in earlier.outputs}
    for output in later.outputs:
        if before := samples.get(output.index):
            before.token_ids += output.token_ids
            before.token_logprobs += output.token_logprobs
            if before.logprobs is not None:
                before.logprobs += output.logprobs or ()
            output.text, output.logprobs = before.text + output.text, before.logprobs
            output.token_ids, output.token_logprobs = before.token_ids, before.token_logprobs
        samples[output.index] = output
    later.outputs = [samples[index] for index in sorted(samples)]
    later.prompt_logprobs = earlier.prompt_logprobs or later.prompt_logprobs
    return later


class OutputQueue:
    """The outputs of some requests, for one reader. Make it on the reader's event loop.

    The engine never waits for the reader: what is unread is joined to one output for each request.
    """

    def __init__(
        self,
        requests: Mapping[str, Prepared],
        whole: bool = False,
        observe: Callable[[RequestOutput], None] | None = None,
    ) -> None:
        """If `whole`, nothing is read until all is finished. `observe` runs on the engine's
        thread, and sees each output as it was made."""
        self.requests, self._whole, self._observe = requests, whole, observe
        self.group = 0  # in the scheduler; it gets one when it is submitted
        self.ended = False
        """Whether every request's last output has been taken."""
        self._loop, self._ready = asyncio.get_running_loop(), asyncio.Event()
        self._lock = threading.Lock()
        self._unread: dict[str, RequestOutput] = {}
        self._unfinished = len(requests)
        self._error: Exception | None = None

    def put(self, output: RequestOutput) -> bool:
        """Returns whether to `wake` the reader."""
        if observe := self._observe:
            observe(output)
        if self._error:
            return False
        name = output.request_id
        deltas = self.requests[name].params.output_kind is RequestOutputKind.DELTA
        with self._lock:
            earlier = self._unread.get(name)
            self._unread[name] = _joined(earlier, output) if earlier and deltas else output
            self._unfinished -= output.finished
            return not (self._whole and self._unfinished)

    def fail(self, error: Exception) -> None:
        """The reader gets the error, after what is unread. Any thread may call it."""
        with self._lock:
            self._error = self._error or error
        wake([self])

    def close(self) -> None:
        """Lets go of the observer and what is unread now, and not at a garbage collection."""
        with self._lock:
            self._observe, self._unread, self._error = None, {}, EOFError("the queue is closed")

    async def take(self, timeout: float | None = None) -> list[RequestOutput]:
        """Waits for what is new. It gives nothing only if the timeout passes."""
        try:
            async with asyncio.timeout(timeout):
                while not (outputs := self._take_now()):
                    await self._ready.wait()
                    self._ready.clear()
        except TimeoutError as error:
            if error is self._error:
                raise
            return []
        return outputs

    def _take_now(self) -> list[RequestOutput]:
        with self._lock:
            if self._unread and not (self._whole and self._unfinished):
                outputs, self._unread = list(self._unread.values()), {}
                self.ended = not self._unfinished
                return outputs
            if self._error:
                raise self._error
            return []


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


def wake(queues: Iterable[OutputQueue]) -> None:
    """Wakes each event loop once, however many of its queues advanced."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Event]] = defaultdict(list)
    for queue in queues:
        by_loop[queue._loop].append(queue._ready)
    for loop, events in by_loop.items():
        with suppress(RuntimeError):  # That loop has closed.
            loop.call_soon_threadsafe(_set_all, events)
