"""Keeps an engine fed with the rows that are not done yet."""

import gc
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lockstep.api.batch.meter import JobMeter
from lockstep.api.batch.parts import Parts
from lockstep.api.batch.rows import Row, Translator
from lockstep.api.engine import LLMEngine
from lockstep.api.openai import ApiError, Call
from lockstep.api.outputs import RequestOutput
from lockstep.api.request.inputs import CacheTooSmallError
from lockstep.cluster.errors import ClusterError
from lockstep.cluster.kinds import requests_per_step

logger = logging.getLogger("lockstep")

_BURST_SECONDS = 0.25
_MOST_LOGGED = 10


@dataclass(slots=True)
class _Running:
    row: Row
    call: Call
    outputs: dict[int, RequestOutput] = field(default_factory=dict)


@contextmanager
def _less_collecting() -> Iterator[None]:
    """Rows in flight outlive young collections, and so bring on full ones that find nothing."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


class Runner:
    def __init__(
        self, engine: LLMEngine, translator: Translator, parts: Parts, fail_unrunnable: bool
    ) -> None:
        self._engine, self._translator, self._parts = engine, translator, parts
        self._fail_unrunnable = fail_unrunnable
        self._running: dict[str, tuple[_Running, int]] = {}
        self._finished: list[_Running] = []
        self._samples = self._logged = self._unrunnable = self.tokens = 0
        self._first_unrunnable = ""

    def run(self, rows: Iterable[Row], meter: JobMeter) -> None:
        # A step's worth runs, one waits at the drivers, and up to two for whichever is first free.
        # Rows are read and written in bursts, which costs less than a few between any two steps.
        burst = requests_per_step(self._engine.args)
        try:
            with _less_collecting():
                for row in rows:
                    if row.number not in self._parts:
                        self._start(row)
                    if self._samples >= 4 * burst:
                        self._run_down_to(3 * burst, meter)
                self._run_down_to(0, meter)
                self._engine.finish_audits()
        finally:
            if self._running:
                self._engine.abort_request(self._running)
            self._record_finished()
        if self._unrunnable:
            raise ClusterError(
                f"this cluster could not run {self._unrunnable} of the rows, and the rest are "
                f"saved. Resume on one that can, or make them error rows with "
                f"--fail-unrunnable-rows. The first is on {self._first_unrunnable}"
            )

    def _start(self, row: Row) -> None:
        try:
            running = _Running(row, self._translator.call(row))
        except ApiError as error:
            self._fail(row, error)
            return
        for index, request in enumerate(running.call.requests):
            self._running[name := f"line {row.line}, row {row.number}.{index}"] = running, index
            self._engine.add_prepared(name, request)
            self._samples += request.params.n

    def _run_down_to(self, samples: int, meter: JobMeter) -> None:
        while self._samples > samples:
            deadline = time.monotonic() + _BURST_SECONDS
            while self._samples > samples and time.monotonic() < deadline:
                for output in self._engine.poll(_BURST_SECONDS):
                    self._take(output)
            self._record_finished()
            self._parts.save_if_due()
            meter.show(self._parts.done, self._parts.failed, self.tokens)

    def _take(self, output: RequestOutput) -> None:
        running, index = self._running.pop(output.request_id)
        running.outputs[index] = output
        self._samples -= len(output.outputs)
        self.tokens += sum(len(each.token_ids) for each in output.outputs)
        if len(running.outputs) == len(running.call.requests):
            self._finished.append(running)

    def _record_finished(self) -> None:
        finished, self._finished = self._finished, []
        for running in finished:
            outputs = [running.outputs[at] for at in range(len(running.outputs))]
            try:
                self._parts.add(self._translator.answered(running.row, running.call, outputs))
            except ApiError as error:
                self._fail(running.row, error)

    def _fail(self, row: Row, error: ApiError) -> None:
        if self._logged < _MOST_LOGGED:
            self._logged += 1
            logger.warning("line %d failed: %.300s", row.line, repr(str(error))[1:-1])
        # Another cluster might answer these, and an error row is for good.
        too_small = isinstance(error.__context__, CacheTooSmallError)
        if too_small or error.failure in ("crashed_ranks", "cache_too_small"):
            if not self._fail_unrunnable:
                self._unrunnable += 1
                self._first_unrunnable = self._first_unrunnable or f"line {row.line}: {error}"
                return
            # Without the cause, which tells of hosts and their memory.
            error = ApiError("the cluster could not run it", code="unrunnable")
        self._parts.add(self._translator.failed(row, error))
