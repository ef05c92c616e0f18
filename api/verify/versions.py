"""Checks each answer in its own arithmetic, one engine at a time, and keeps the verdicts' order."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain

from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.config.stored import MadeWith
from lockstep.api.engine import LLMEngine
from lockstep.api.receipts import Receipt
from lockstep.api.verify.answers import Answer, Saved, made_with_of
from lockstep.api.verify.job_input import JobInput
from lockstep.api.verify.run import check
from lockstep.api.verify.verdict import Finding, Verdict
from lockstep.cluster.arithmetic import NoSuchKernelsError
from lockstep.cluster.errors import ClusterError
from lockstep.cluster.kinds import one_replica

logger = logging.getLogger("lockstep")


class _Engines:
    def __init__(self, settings: EngineArgs, running: LLMEngine | None) -> None:
        self._settings, self._running = settings, running
        self._has_had_one = running is not None

    def open(self, made_with: MadeWith, stack: ExitStack) -> LLMEngine | Finding:
        """An engine that lasts as long as the stack, or why there can be none."""
        version, settings = made_with.arithmetic, made_with.settings(self._settings)
        if self._running and self._running.identity.arithmetic == version:
            return self._running
        if self._running:
            logger.warning(
                "some answers are in arithmetic %d, so a second engine is started to check them",
                version,
            )
            settings = EngineArgs(**vars(one_replica(settings)))
        elif self._settings.arithmetic not in (None, version):
            logger.warning(
                "arithmetic is set to %d, but some answers are in arithmetic %d, and are checked "
                "in that",
                self._settings.arithmetic,
                version,
            )
        try:
            engine = LLMEngine(settings)
        except (ValueError, ClusterError) as error:
            # A model that cannot be loaded at all is no fault of these answers.
            if not (self._has_had_one or isinstance(error, NoSuchKernelsError)):
                raise
            reason = f"it was made with arithmetic {version}, whose engine cannot start: {error}"
            return Finding("not_checkable", reason)
        self._has_had_one = True
        stack.callback(engine.shutdown)
        return engine


def _of_version(version: int, answers: Iterable[Answer], saved: Saved) -> Iterator[Answer]:
    for answer in answers:
        if isinstance(answer.receipt, Receipt) and answer.receipt.model.arithmetic != version:
            saved.put_off(answer)
        else:
            yield answer


def _in_any_order(
    saved: Saved, engines: _Engines, job: JobInput | None
) -> Generator[tuple[int, Verdict], None, None]:
    answers = saved.answers()
    while first := next(answers, None):
        if isinstance(first.receipt, Finding):
            yield first.place, first.verdict(first.receipt)
            continue
        made_with = made_with_of(first.receipt)
        alike = _of_version(made_with.arithmetic, chain([first], answers), saved)
        with ExitStack() as stack:
            yield from check(engines.open(made_with, stack), alike, job)
        answers = saved.those_put_off()


def verify(
    saved: object,
    settings: EngineArgs,
    running: LLMEngine | None = None,
    job: JobInput | None = None,
) -> Generator[Verdict, None, None]:
    """A verdict for each answer in what was saved, in order.

    `running` checks the answers of its own arithmetic. Any others get an engine with `settings`.
    The rows of a `job` that have no answer get the last verdicts.
    """
    early: dict[int, Verdict] = {}
    due = 0
    with closing(_in_any_order(Saved(saved, job), _Engines(settings, running), job)) as verdicts:
        for place, verdict in verdicts:
            early[place] = verdict
            while due in early:
                yield early.pop(due)
                due += 1
    yield from job.missing() if job else ()
