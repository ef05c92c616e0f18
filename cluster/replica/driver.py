"""Owns a replica's scheduler, and lets nothing out until the ranks agree."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

from lockstep.cluster.grammar import Grammars
from lockstep.cluster.replica.rank_check import agreed_outcomes
from lockstep.cluster.replica.wire import Command, Faulted, Load, Report
from lockstep.scheduler.messages import Reply, Step, Update
from lockstep.scheduler.scheduler import Limits, Scheduler
from lockstep.scheduler.sharing import filled


class Ranks(Protocol):
    """All of a replica's ranks, stage by stage. Either call may raise `Faulted`."""

    def send(self, step: Step) -> None:
        """Give every rank a step, to run after those that it has."""

    def receive(self, in_flight: Sequence[Step]) -> Sequence[Reply]:
        """Wait for every rank's reply to the first of these."""


class Driver:
    def __init__(self, limits: Limits, ranks: Ranks, hosts: Sequence[str]) -> None:
        """`hosts` names each rank's, in the order of their replies."""
        self._scheduler = Scheduler(limits)
        self._ranks, self._hosts = ranks, hosts
        self._grammars: Grammars | None = None
        self._in_flight: deque[Step] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._scheduler or self._in_flight or (self._grammars and self._grammars.busy))

    def apply(self, command: Command) -> None:
        if command.reset_prefix_cache:
            self._scheduler.forget_prefixes()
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
        """Start as many steps as may be in flight, and end the oldest."""
        scheduler = self._scheduler
        for request, constraint in self._grammars.before_step() if self._grammars else ():
            scheduler.add(request, constraint)
        try:
            while step := scheduler.schedule():
                self._in_flight.append(step)
                self._ranks.send(step)
            idle = not self._in_flight
            updates = [] if idle else self._land()
        except Faulted as faulted:
            # A rank may have been at work on any of them.
            blamed = (chunk.request for step in self._in_flight for chunk in step.chunks)
            faulted.fault.requests = list(dict.fromkeys(blamed))
            raise
        if self._grammars:
            updates = self._grammars.after_step(updates, idle)
        used = scheduler.pool.size - scheduler.pool.available
        return Report(updates, Load(scheduler.running, used, scheduler.preemptions))

    def _land(self) -> list[Update]:
        replies = self._ranks.receive(self._in_flight)
        outcomes = agreed_outcomes(self._in_flight[0], replies, self._hosts, self._scheduler)
        return self._scheduler.finish(self._in_flight.popleft(), outcomes)
