"""Owns a replica's scheduler, and lets nothing out until the ranks agree."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from lockstep.cluster.grammar import Grammars
from lockstep.cluster.replica.rank_check import agreed_outcomes
from lockstep.cluster.replica.wire import Command, Fault, Faulted, Load, Report
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Holding, Reply, Step, Update
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.sharing import filled


class Ranks(Protocol):
    """All of a replica's ranks, stage by stage. Any call may raise `Faulted`."""

    def send(self, step: Step) -> None:
        """Give every rank a step, to run after those that it has."""

    def receive(self, in_flight: Sequence[Step]) -> Sequence[Reply]:
        """Wait for every rank's reply to the first of these."""

    def hold(self, holding: Holding) -> Sequence[str]:
        """While no step is in flight, wait for every rank's `Worker.hold`."""


class Driver:
    def __init__(self, limits: Limits, ranks: Ranks, hosts: Sequence[str]) -> None:
        """`hosts` names each rank's, in the order of their replies."""
        self._scheduler = Scheduler(limits)
        self._ranks, self._hosts = ranks, hosts
        self._grammars: Grammars | None = None
        self._in_flight: deque[Step] = deque()
        self._began: dict[int, float] = {}  # the first step of each request that has no token yet
        self._holding: Holding | None = None  # that the ranks have yet to be given

    @property
    def busy(self) -> bool:
        has_grammars = self._grammars and self._grammars.busy
        return bool(self._scheduler or self._in_flight or has_grammars or self._holding)

    def apply(self, command: Command) -> None:
        if command.reset_prefix_cache:
            self._scheduler.forget_prefixes()
        self._holding = command.holding or self._holding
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
            self._began.pop(request_id, None)
            if self._grammars:
                self._grammars.drop(request_id)

    def step(self) -> Report:
        """Start as many steps as may be in flight, and end the oldest."""
        scheduler = self._scheduler
        if self._holding and not self._in_flight:
            return self._hold(self._holding)
        for request, constraint in self._grammars.before_step() if self._grammars else ():
            scheduler.add(request, constraint)
        try:
            while step := scheduler.schedule():
                self._in_flight.append(step)
                for admission in step.admitted:
                    if len(admission.tokens) + admission.shared == admission.prompt_length:
                        self._began.setdefault(admission.request, time.monotonic())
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
        load = Load(scheduler.running, used, scheduler.preemptions, scheduler.pages_by_kind())
        return Report(updates, load)

    def _hold(self, holding: Holding) -> Report:
        assert not self._scheduler, "a request would run on two versions of the weights"
        self._scheduler.forget_prefixes()
        results, self._holding = self._ranks.hold(holding), None
        for rank, result in enumerate(results):
            if result != results[0]:
                ranks = f"rank 0 on {self._hosts[0]} and rank {rank} on {self._hosts[rank]}"
                message = f"{ranks} give other bits with the weights that they have just loaded"
                raise Faulted(Fault("failed", message, requests=[], rank=rank))
        load = Load(preemptions=self._scheduler.preemptions)
        return Report([], load, held=(holding.number, results[0]))

    def _land(self) -> list[Update]:
        replies = self._ranks.receive(self._in_flight)
        outcomes = agreed_outcomes(self._in_flight[0], replies, self._hosts, self._scheduler)
        updates = self._scheduler.finish(self._in_flight.popleft(), outcomes)
        for update in updates if self._began else ():
            if (update.scores or update.finish_reason) and update.request in self._began:
                update.prefill_seconds = time.monotonic() - self._began.pop(update.request)
        return updates
