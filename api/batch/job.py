"""A job from start to end. It may be killed between any two lines here, and run again."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, TypeAlias

from lockstep.api.batch import lock, state_v1
from lockstep.api.batch.meter import JobMeter
from lockstep.api.batch.parts import Parts, remove_parts
from lockstep.api.batch.rows import Translator, read_rows
from lockstep.api.batch.runner import Runner
from lockstep.api.batch.source import Source
from lockstep.api.batch.state import (
    ROW_FORMAT,
    VERSION,
    Outcome,
    RefusedError,
    State,
    engine_basis,
    read_state,
    write_state,
)
from lockstep.api.batch.storage import Location, StorageError
from lockstep.api.config.stored import MadeWith
from lockstep.api.engine import LLMEngine
from lockstep.api.identity import digest
from lockstep.api.openai import Options

logger = logging.getLogger("lockstep")

STATE_SUFFIX = ".lockstep"
_RAY_WORKING_DIR = "/runtime_resources/working_dir_files/"
_MAY_DIFFER = (
    "an earlier release began this job. Its rows keep their format, but of the %d that are left, "
    "those that a correction touches (in tokenising, chat templates, stops, bad words, structured "
    "output, tools or reasoning) may differ from what that release would have written"
)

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
    same_tokenizer: bool = False  # as when a job of version 1 began, whatever its digest says
    arithmetic: int | None = None  # if the settings name one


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


def _saved_state(output: Location, overwrite: bool) -> State | None:
    if overwrite:
        return None
    state, exists = read_state(output.plus(STATE_SUFFIX)), output.kind() is not None
    if exists and state is None:
        raise RefusedError(f"{output} exists; --overwrite replaces it")
    # Whoever takes a finished output away leaves nothing to lose.
    return None if state and state.finished and not exists else state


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
        if state := _saved_state(self._output, self._job.overwrite):
            state.require_arithmetic(self._job.arithmetic, self._output)
        return state

    def _own_basis(self, state: State | None) -> dict[str, Any]:
        job = self._job
        basis = {
            "row_format": 1 if state and state.basis.get("row_format") == 1 else ROW_FORMAT,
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

    def _options(self, basis: Mapping[str, Any]) -> Options:
        return Options(
            defaults=self._job.defaults,
            date=datetime.fromisoformat(basis["date"]),
            receipts=self._job.receipts,
            streaming=False,
            **self._job.protocol,
        )

    def _require_engine(self, state: State, engine: LLMEngine, options: Options) -> None:
        state.require_arithmetic(engine.identity.arithmetic, self._output)
        state.require_quantization(engine, self._output)
        if state.version == 1:
            state_v1.require_engine(state, engine, self._output, self._job.same_tokenizer)
        else:
            state.require(engine_basis(engine, options), self._output)

    def run(self) -> Summary:
        if not ((state := self._earlier_state()) and state.finished):
            self._folder.make_folder()
            with lock.hold(self._folder) as check_lock:
                if not ((state := self._earlier_state()) and state.finished):
                    return self._work(state, check_lock)
        options = self._options(self._own_basis(state))
        if _sha256(self._output.pieces()) != state.finished.sha256:
            raise self._in_the_way()
        with self._start_engine() as engine:
            self._require_engine(state, engine, options)
        remove_parts(self._folder)
        return Summary(state.rows, state.finished.failed, state.rows)

    def _begin(self, basis: dict[str, Any], model: str) -> State:
        """The old job goes only now that the new one is known to start."""
        state = State(VERSION, digest([basis, model])[:32], model, self._source.rows, basis)
        self._output.remove()
        remove_parts(self._folder)
        write_state(self._folder, state)
        return state

    def _work(self, state: State | None, check_lock: Callable[[], None]) -> Summary:
        job, basis = self._job, self._own_basis(state)
        options = self._options(basis)
        with self._start_engine() as engine:
            started = time.monotonic()
            check_lock()
            if state:
                self._require_engine(state, engine, options)
            else:
                self._earlier_state()  # A model can take minutes to load.
                model = job.model_name or engine.model_config.model
                state = self._begin(basis | engine_basis(engine, options), model)
            parts = Parts(self._folder, state.job, state.rows, check_lock)
            if (resumed := parts.done) < state.rows and self._output.kind():
                raise self._in_the_way()
            logger.info("%d rows, of which %d are done already", state.rows, resumed)
            if state.version == 1 and resumed < state.rows:
                logger.warning(_MAY_DIFFER, state.rows - resumed)
                state = state_v1.upgraded(state, engine_basis(engine, options))
                write_state(self._folder, state)
            translator = Translator(engine, options, job.seed, state.model, basis["row_format"])
            runner = Runner(engine, translator, parts, job.fail_unrunnable_rows)
            try:
                with JobMeter(state.rows, resumed) as meter:
                    runner.run(read_rows(self._source), meter)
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


def began_with(job: Job) -> MadeWith | None:
    """What the job that is to go on began with, if there is one."""
    state = _saved_state(Location.of(job.output), job.overwrite)
    return state.made_with if state else None


def run_job(job: Job, start_engine: StartEngine) -> Summary:
    """What can be refused without the model is refused before `start_engine` is called."""
    return _Run(job, start_engine).run()
