"""Owns a replica's scheduler, and lets nothing out until the ranks agree."""

from collections.abc import Callable, Sequence

from lockstep.cluster.grammar import Grammars
from lockstep.cluster.replica.rank_check import agreed_outcomes
from lockstep.cluster.replica.wire import Command, Faulted, Load, Report
from lockstep.scheduler.messages import Outcome, Reply, Step
from lockstep.scheduler.scheduler import Limits, Scheduler
from lockstep.scheduler.sharing import filled


class Driver:
    def __init__(
        self, limits: Limits, run: Callable[[Step], Sequence[Reply]], hosts: Sequence[str]
    ) -> None:
        """`run` gives a step to every rank and returns their replies, in the order of `hosts`."""
        self._scheduler = Scheduler(limits)
        self._run, self._hosts = run, hosts
        self._grammars: Grammars | None = None

    @property
    def busy(self) -> bool:
        return bool(self._scheduler or (self._grammars and self._grammars.busy))

    def apply(self, command: Command) -> None:
        if command.reset_prefix_cache:
            self._scheduler.pool.forget_prefixes()
        if command.stalled is not None:
            self._scheduler.set_stalled(command.stalled)
        if command.lexicon:
            self._grammars = Grammars(command.lexicon, self._scheduler.limits.max_requests)
        for request in filled(command.add):
            if request.sampling.grammar:
                assert self._grammars
                self._grammars.add(request)
            else:
                self._scheduler.add(request)
        for request_id in command.abort:
            self._scheduler.abort(request_id)
            if self._grammars:
                self._grammars.drop(request_id)

    def step(self) -> Report:
        scheduler, updates = self._scheduler, []
        for request, constraint in self._grammars.before_step() if self._grammars else ():
            scheduler.add(request, constraint)
        if step := scheduler.schedule():
            updates = scheduler.finish(step, self._outcomes(step))
        if self._grammars:
            updates = self._grammars.after_step(updates, idle=step is None)
        used = scheduler.pool.size - scheduler.pool.available
        return Report(updates, Load(scheduler.running, used, scheduler.preemptions))

    def _outcomes(self, step: Step) -> list[Outcome]:
        try:
            return agreed_outcomes(step, self._run(step), self._hosts, self._scheduler.admission)
        except Faulted as faulted:
            faulted.fault.requests = [chunk.request for chunk in step.chunks]
            raise
