"""Where work goes that would hold up the event loop. Light work never queues behind heavy work."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

_T = TypeVar("_T")
_SMALL_BODY, _LARGE_BODY = 32 << 10, 1 << 20
_SLOW_FIELDS = re.compile(
    rb'"(json_schema|structured_outputs|guided_|bad_words"\s*:\s*\[\s*"|tool_choice"\s*:\s*(\{|"req))'
)


class Threads:
    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(2, "lockstep-quick")
        self._slow = ThreadPoolExecutor(4, "lockstep-slow")
        self._large = ThreadPoolExecutor(1, "lockstep-large")  # Each may take 20 times its size.
        self._writers = ThreadPoolExecutor(2, "lockstep-writer")

    async def read(self, body: bytearray, work: Callable[[], _T]) -> _T:
        """Runs `work`, which parses and prepares that body."""
        if len(body) > _LARGE_BODY:
            threads = self._large
        elif len(body) > _SMALL_BODY or _SLOW_FIELDS.search(body):
            threads = self._slow
        else:
            threads = self._quick
        return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)

    async def write(
        self, pieces: Iterator[bytes], others_wait: Callable[[], bool]
    ) -> AsyncIterator[bytes]:
        """Makes each piece when it is asked for.

        The engine's thread needs the interpreter's lock many times a step. So while others wait
        for tokens, this rests for as long as it has worked.
        """

        def make() -> tuple[bytes | None, float]:
            began = time.thread_time()
            return next(pieces, None), time.thread_time() - began

        while True:
            piece, seconds = await asyncio.get_running_loop().run_in_executor(self._writers, make)
            if piece is None:
                return
            yield piece
            if others_wait():
                await asyncio.sleep(seconds)

    def close(self) -> None:
        for threads in (self._quick, self._slow, self._large, self._writers):
            threads.shutdown(wait=False, cancel_futures=True)
