"""A job from start to end. It may be killed between any two lines here, and run again."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, TypeAlias

from lockstep.api.batch import lock
from lockstep.api.batch.parts import Parts, remove_parts
from lockstep.api.batch.progress import Progress
from lockstep.api.batch.rows import Translator, read_rows
from lockstep.api.batch.runner import Runner
from lockstep.api.batch.source import Source
from lockstep.api.batch.state import (
    ROW_FORMAT,
    Outcome,
    RefusedError,
    State,
    digest,
    engine_basis,
    read_state,
    write_state,
)
from lockstep.api.batch.storage import Location, StorageError
from lockstep.api.engine import LLMEngine
from lockstep.api.openai import Options

logger = logging.getLogger("lockstep")

STATE_SUFFIX = ".lockstep"
_RAY_WORKING_DIR = "/runtime_resources/working_dir_files/"

StartEngine: TypeAlias = Callable[[], AbstractContextManager[LLMEngine]]


@dataclass(frozen=True, kw_only=True)
class Job:
    input: str
    output: str
    seed: int = 0
    date: str | None = None  # by default, the day on which the job first starts
    receipts: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of sampling fields
    protocol: Mapping[str, Any] = field(default_factory=dict)  # `Options` that are not as usual
    model_name: str | None = None
    overwrite: bool = False
    fail_unrunnable_rows: bool = False


@dataclass(frozen=True)
class Summary:
    rows: int
    failed: int
    resumed: int  # rows that earlier runs had done
    tokens: int = 0  # generated in this run
    seconds: float = 0.0  # that this run took, from when the model was ready


def _check_output(output: Location, input: Location) -> None:
    if output.local and _RAY_WORKING_DIR in output.path:
        raise RefusedError(
            f"{output} is in a Ray job's working directory, which is deleted with the job; "
            "give an absolute path on shared storage, or a URL"
        )
    if (output.path, type(output.fs)) == (input.path, type(input.fs)):
        raise RefusedError(f"{output} is the input too; name another file for the output")
    if output.name.endswith("/") or output.name == "-" or output.kind() not in (None, "file"):
        raise RefusedError(f"the output must be a file, and {output} is not")
    if output.path.endswith((".gz", ".zst", ".bz2", ".xz", ".zip")):
        raise RefusedError(f"the output is not compressed, so it should not be called {output}")


def _sha256(pieces: Iterable[bytes]) -> str:
    running = hashlib.sha256()
    for piece in pieces:
        running.update(piece)
    return running.hexdigest()


class _Run:
    def __init__(self, job: Job, start_engine: StartEngine) -> None:
        self._job, self._start_engine = job, start_engine
        input, self._output = Location.of(job.input), Location.of(job.output)
        _check_output(self._output, input)
        self._folder = self._output.plus(STATE_SUFFIX)
        self._earlier_state()  # Refuse before a long input is read.
        self._source = Source(input)

    def _in_the_way(self) -> RefusedError:
        return RefusedError(
            f"{self._output} exists, and is not as this job wrote it; --overwrite replaces it"
        )

    def _earlier_state(self) -> State | None:
        if self._job.overwrite:
            return None
        state, exists = read_state(self._folder), self._output.kind() is not None
        if exists and state is None:
            raise RefusedError(f"{self._output} exists; --overwrite replaces it")
        # Whoever takes a finished output away leaves nothing to lose.
        return None if state and state.finished and not exists else state

    def _own_basis(self, state: State | None) -> dict[str, Any]:
        job = self._job
        basis = {
            "row_format": ROW_FORMAT,
            "input": self._source.digest,
            "seed": job.seed,
            "date": job.date or (state and state.basis.get("date")) or date.today().isoformat(),
            "receipts": job.receipts,
            "defaults": dict(job.defaults),
            "protocol": dict(job.protocol),
        }
        if state:
            state.require(basis, self._output)
        return basis

    def run(self) -> Summary:
        if not ((state := self._earlier_state()) and state.finished):
            self._folder.make_folder()
            with lock.hold(self._folder) as check_lock:
                if not ((state := self._earlier_state()) and state.finished):
                    return self._work(state, check_lock)
        self._own_basis(state)
        if _sha256(self._output.pieces()) != state.finished.sha256:
            raise self._in_the_way()
        with self._start_engine() as engine:
            state.require(engine_basis(engine), self._output)
        remove_parts(self._folder)
        return Summary(state.rows, state.finished.failed, state.rows)

    def _begin(self, basis: dict[str, Any], model: str) -> State:
        """The old job goes only now that the new one is known to start."""
        state = State(1, digest([basis, model])[:32], model, self._source.rows, basis)
        self._output.remove()
        remove_parts(self._folder)
        write_state(self._folder, state)
        return state

    def _work(self, state: State | None, check_lock: Callable[[], None]) -> Summary:
        job, basis = self._job, self._own_basis(state)
        options = Options(
            defaults=job.defaults,
            date=datetime.fromisoformat(basis["date"]),
            receipts=job.receipts,
            streaming=False,
            **job.protocol,
        )
        with self._start_engine() as engine:
            started = time.monotonic()
            check_lock()
            if state:
                state.require(engine_basis(engine), self._output)
            else:
                self._earlier_state()  # A model can take minutes to load.
                model = job.model_name or engine.model_config.model
                state = self._begin(basis | engine_basis(engine), model)
            parts = Parts(self._folder, state.job, state.rows, check_lock)
            if (resumed := parts.done) < state.rows and self._output.kind():
                raise self._in_the_way()
            logger.info("%d rows, of which %d are done already", state.rows, resumed)
            translator = Translator(engine, options, job.seed, state.model)
            runner = Runner(engine, translator, parts, job.fail_unrunnable_rows)
            try:
                with Progress(state.rows, resumed) as progress:
                    runner.run(read_rows(self._source), progress)
            except BaseException:
                with suppress(StorageError, lock.BusyError):
                    parts.save()
                raise
            parts.save()
            stopping = time.monotonic()
        started += time.monotonic() - stopping
        self._finish(state, parts, check_lock)
        return Summary(state.rows, parts.failed, resumed, runner.tokens, time.monotonic() - started)

    def _finish(self, state: State, parts: Parts, check_lock: Callable[[], None]) -> None:
        written = hashlib.sha256()

        def lines() -> Iterator[bytes]:
            for line in parts.in_order():
                written.update(line)
                yield line
            check_lock()

        if self._output.kind() is None:
            self._output.replace(lines(), self._folder)
        elif _sha256(lines()) != _sha256(self._output.pieces()):  # Equal after a kill just here.
            raise self._in_the_way()
        state.finished = Outcome(parts.failed, written.hexdigest())
        write_state(self._folder, state)
        remove_parts(self._folder)


def run_job(job: Job, start_engine: StartEngine) -> Summary:
    """What can be refused without the model is refused before `start_engine` is called."""
    return _Run(job, start_engine).run()
