"""Owns a replica's scheduler, and lets nothing out until the ranks agree."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from lockstep.cluster.grammar import GrammarConstraint, Grammars
from lockstep.cluster.replica.rank_check import agreed_outcomes
from lockstep.cluster.replica.wire import Command, Load, Report
from lockstep.scheduler.messages import Reply, Request, Step
from lockstep.scheduler.scheduler import Limits, Scheduler


class Driver:
    def __init__(
        self, limits: Limits, run: Callable[[Step], Sequence[Reply]], hosts: Sequence[str]
    ) -> None:
        """`run` gives a step to every rank and returns their replies, in the order of `hosts`."""
        self._scheduler = Scheduler(limits)
        self._run, self._hosts = run, hosts
        # Grammars compile beside the steps, so that a large one stalls nobody.
        self._compiler = ThreadPoolExecutor(4)
        self._compiling: dict[int, tuple[Request, Future[GrammarConstraint]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._scheduler or self._compiling)

    def apply(self, command: Command) -> None:
        if command.reset_prefix_cache:
            self._scheduler.pool.forget_prefixes()
        if command.lexicon:
            self._grammars = Grammars(command.lexicon)
        for request in command.add:
            if grammar := request.sampling.grammar:
                compiled = self._compiler.submit(self._grammars.start, grammar, request.output)
                self._compiling[request.id] = request, compiled
            else:
                self._scheduler.add(request)
        for request_id in command.abort:
            self._scheduler.abort(request_id)
            if compiling := self._compiling.pop(request_id, None):
                compiling[1].cancel()

    def _admit_compiled(self) -> None:
        if not self._scheduler:
            wait([future for _, future in self._compiling.values()], 0.01, FIRST_COMPLETED)
        for request, compiled in list(self._compiling.values()):
            if compiled.done():
                del self._compiling[request.id]
                self._scheduler.add(request, compiled.result())

    def step(self) -> Report:
        if self._compiling:
            self._admit_compiled()
        scheduler, updates = self._scheduler, []
        if step := scheduler.schedule():
            updates = scheduler.finish(step, agreed_outcomes(step, self._run(step), self._hosts))
        used = scheduler.pool.size - scheduler.pool.available
        return Report(updates, Load(scheduler.running, used, scheduler.preemptions))
