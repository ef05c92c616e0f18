"""Shows how far a job has come: as a bar on a terminal, and as a line now and then in a log."""

import logging
import sys
import time
from contextlib import ExitStack
from typing import Any, Self

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

logger = logging.getLogger("lockstep")

_LOG_SECONDS = 10.0


class JobMeter:
    def __init__(self, rows: int, done: int) -> None:
        self._rows, self._first = rows, done
        self._started = self._logged = time.monotonic()
        self._stack = ExitStack()
        self._bar: tqdm[Any] | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            bar = tqdm(total=self._rows, initial=self._first, unit="row", dynamic_ncols=True)
            self._bar = self._stack.enter_context(bar)
            self._stack.enter_context(logging_redirect_tqdm())
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def show(self, done: int, failed: int, tokens: int) -> None:
        now = time.monotonic()
        if self._bar is None and now - self._logged < _LOG_SECONDS:
            return
        elapsed = max(now - self._started, 1e-3)
        rest = f"{failed} failed, {tokens / elapsed:.0f} tokens/s"
        if self._bar is not None:
            self._bar.set_postfix_str(rest, refresh=False)
            self._bar.update(done - self._bar.n)
            return
        if done > self._first:
            left = elapsed * (self._rows - done) / (done - self._first)
            rest += f", about {tqdm.format_interval(left)} left"
        logger.info("%d of %d rows, %s", done, self._rows, rest)
        self._logged = now
