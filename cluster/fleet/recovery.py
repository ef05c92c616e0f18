"""Recovery, as a state machine: events go in and actions come out.

It does no I/O and reads no clock, so a simulator can put it through any order of faults. This file
deals with groups that serve and break; groups.py finds them successors.
"""

from collections import Counter
from collections.abc import Sequence

from lockstep.cluster.errors import (
    HostRefusedError,
    NoCapacityError,
    RankLostError,
    RankMismatchError,
)
from lockstep.cluster.fleet import events
from lockstep.cluster.fleet.disputes import Case, votes_of
from lockstep.cluster.fleet.events import Action, Deliver, Event, GiveUp, Log, Send
from lockstep.cluster.fleet.groups import Groups
from lockstep.cluster.fleet.replica_state import ReplicaState
from lockstep.cluster.fleet.router import Router
from lockstep.cluster.fleet.status import AvoidedHost, Status
from lockstep.cluster.replica.launch import Diagnosis, Launched, StartFailure
from lockstep.cluster.replica.wire import Check, Fault, Report
from lockstep.cluster.settings import Settings
from lockstep.scheduler.messages import Update


class Recovery:
    def __init__(
        self,
        kinds: Sequence[Settings],
        router: Router,
        standard: Check,
        start_seconds: float,
        hosts_can_join: bool,
    ) -> None:
        """`kinds` has each replica's. Their first orders took `start_seconds`."""
        self._settings = kinds[0]  # for those that cannot differ
        self._router, self._hosts_can_join = router, hosts_can_join
        self._actions: list[Action] = []
        self._groups = Groups(kinds, standard, router, start_seconds, hosts_can_join, self._actions)
        self._replicas = self._groups.replicas
        self._down_since: float | None = None
        self._mismatches = 0
        self._error: Exception | None = None
        self.model_result: str | None = None
        """Of the latest update's weights, once the replicas have agreed on it."""
        self._results: dict[int, tuple[int, str]] = {}  # by replica, its last `Report.held`

    def handle(self, event: Event, now: float) -> list[Action]:
        if self._error:
            return []
        self._groups.history.now = now
        self._take(event, now)
        if not self._error:
            self._proceed(now)
        if not self._error and isinstance(event, events.Tick):
            self._check_deadlines(now)
        actions = [*self._actions, GiveUp(self._error)] if self._error else list(self._actions)
        self._actions.clear()
        return actions

    def status(self, stopped: bool = False) -> Status:
        settings, router = self._settings, self._router
        return Status(
            settings.model,
            max(each.kind.tensor_parallel_size for each in self._replicas),
            [each.status(router.requests_on(each.index), stopped) for each in self._replicas],
            router.queued,
            self._groups.past_preemptions + sum(each.load.preemptions for each in self._replicas),
            self._mismatches,
            self._avoided(),
            self._groups.history.recent(),
        )

    def _avoided(self) -> list[AvoidedHost]:
        avoided = list(self._groups.hosts.avoided.values())
        known = {host.node for host in avoided}
        return [h for h in self._groups.suspected() if h.node not in known] + avoided

    def _take(self, event: Event, now: float) -> None:
        match event:
            case events.Reported(index, report):
                self._reported(self._replicas[index], report, now)
            case events.Disconnected(index, fault):
                self._broke(self._replicas[index], fault, now)
            case events.Stopped(index, group, diagnosis):
                self._stopped(self._replicas[index], group, diagnosis)
            case events.Started(index, group) if self._replicas[index].outdated:
                self._groups.discard(self._replicas[index], group)
            case events.StartFailed(index) if self._replicas[index].outdated:
                self._groups.discard(self._replicas[index], None)
            case events.Updated():
                self.model_result = None
                self._groups.updated()
            case events.Started(index, group):
                self._started(self._replicas[index], group, now)
            case events.StartFailed(index, failure):
                self._start_failed(self._replicas[index], failure, now)
            case events.Scouted(index, has_room):
                self._groups.scouted(self._replicas[index], has_room, now)
            case events.Audited():
                self._groups.inquiries.open(event)
                self._groups.review()
            case events.Readmitted(node):
                if names := [host.host for host in self._avoided() if host.node == node]:
                    self._actions.append(Log(f"the host {names[0]} is readmitted"))
                    self._groups.readmit(node)

    def _proceed(self, now: float) -> None:
        self._groups.hosts.end_rests(now)
        for replica in self._replicas:
            self._groups.proceed(replica, now)
        if self._results:
            self._compare_results(now)
        self._actions += [Send(*each) for each in self._router.commands()]
        for replica in self._replicas:
            if not (replica.group and self._has_work(replica)):
                replica.due = None
            elif replica.due is None:
                # It may still be in a large step for requests that have left it.
                replica.due = max(now, replica.busy_until) + replica.silence
        if self._serving:
            self._down_since = None
        elif self._down_since is None:
            self._down_since = now

    def _has_work(self, replica: ReplicaState) -> bool:
        if replica.index in self._results:  # It waits for the others.
            return False
        return bool(self._router.requests_on(replica.index)) or self._router.is_changing(
            replica.index
        )

    def _compare_results(self, now: float) -> None:
        """Replicas that have loaded weights serve only if they give the same bits with them."""
        serving = [replica for replica in self._replicas if replica.group]
        self._results = {
            index: held
            for index, held in self._results.items()
            if self._replicas[index].group and held[0] == self._router.holding.number
        }
        results = {index: result for index, (_, result) in self._results.items()}
        if self.model_result is None:
            if any(replica.index not in results for replica in serving):
                return
            votes = Counter(results.values())
            self.model_result = next((r for r, n in votes.items() if 2 * n > len(results)), None)
        self._results = {}
        for index, result in results.items():
            if result == self.model_result:
                self._router.confirm(index, self._router.holding.number)
            elif self._replicas[index].group and not self._error:
                self._mismatches += 1
                message = "it gives other bits than the others with the weights that it has loaded"
                self._broke(self._replicas[index], Fault("failed", message, requests=[]), now)

    @property
    def _serving(self) -> bool:
        return any(replica.group for replica in self._replicas)

    def _check_deadlines(self, now: float) -> None:
        for replica in self._replicas:
            if replica.group and replica.due is not None and now > replica.due:
                message = f"the driver on {replica.group.driver} has requests and reports no steps"
                self._broke(replica, Fault("late", message), now)
        limit = self._settings.capacity_timeout
        if self._down_since is not None and now > self._down_since + limit:
            causes = [self._groups.setback]
            causes += [f"{host.host} is avoided: {host.reason}" for host in self._avoided()]
            message = f"no replica came back within capacity_timeout ({limit:g} s)"
            why = "; ".join(filter(None, causes))
            self._error = NoCapacityError(f"{message}: {why}" if why else message)

    def _reported(self, replica: ReplicaState, report: Report, now: float) -> None:
        assert replica.group
        if report.fault:
            self._broke(replica, report.fault, now)
            return
        whole = report.number <= replica.reports
        replica.reports = max(replica.reports, report.number + 1)
        replica.load, replica.busy_until = report.load, now + report.allowance
        replica.due = replica.busy_until + replica.silence
        updates, in_order = self._router.deliver(report.updates)
        for update in updates if self._settings.audit_fraction else ():
            update.source = replica.index, replica.group.id
        self._deliver(updates)
        if not (whole and in_order):
            message = f"a report from the driver on {replica.group.driver} was lost"
            self._broke(replica, Fault("gap", message), now)
        elif report.held and report.held[0] == self._router.holding.number:
            if self._router.holding.asleep:
                self._router.confirm(replica.index, report.held[0])
            elif self._router.is_changing(replica.index):
                self._results[replica.index] = report.held

    def _deliver(self, updates: list[Update]) -> None:
        if updates:
            self._actions.append(Deliver(updates))
            self._note_progress()

    def _note_progress(self) -> None:
        for replica in self._replicas:
            replica.faults_in_a_row = 0

    def _broke(self, replica: ReplicaState, fault: Fault, now: float) -> None:
        assert replica.group
        error = _lost_error(fault)
        if mismatch := fault.mismatch:
            self._mismatches += 1
            name = self._router.name(mismatch.request)
            error = RankMismatchError(mismatch.step, name, mismatch.answers)
            votes = votes_of(replica.group.ranks, mismatch.answers)
            subject = f"step {mismatch.step} of replica {replica.index}"
            border = replica.group.border_after(votes[0].rank)
            case = Case(mismatch.check, subject, replica.kind.device, border)
            self._groups.disputes.open(case, votes)
        elif fault.code == "garbled":
            self._mismatches += 1
            self._groups.garbled(replica, fault, now)
        self._results.pop(replica.index, None)
        replica.faults_in_a_row += self._has_work(replica)
        # A crash that narrows the suspects down is let off, which only the diagnosis can tell.
        deferred = self._router.is_trying(replica.index) and not mismatch
        if not deferred and self._too_many_faults(replica, error):
            return
        replica.restarts += 1
        text = f"restarting replica {replica.index} (restart {replica.restarts}): {error}"
        self._actions.append(Log(f"{text}\n{fault.traceback}".rstrip()))
        self._groups.retire(replica, None if mismatch else fault, str(error))
        self._groups.review()

    def _too_many_faults(self, replica: ReplicaState, error: Exception) -> bool:
        if max(replica.faults_in_a_row, 1) > self._settings.max_restarts:
            self._error = error
        return self._error is not None

    def _stopped(self, replica: ReplicaState, group: str, diagnosis: Diagnosis) -> None:
        if (fault := replica.stopping.pop(group)) is None:
            return
        for host in diagnosis.unreachable:
            self._actions.append(Log(f"replica {replica.index} has lost the host {host}"))
        # Blame requests only for a crash or a hang: they cannot freeze a process or cut a link.
        crashed = fault.code in ("failed", "late") or (fault.code == "lost" and diagnosis.died)
        blamed = fault.requests if crashed and not diagnosis.unreachable else []
        verdict = self._router.reclaim(replica.index, blamed)
        if verdict.set_aside:  # Or a few such requests in a row would use up max_restarts.
            self._note_progress()
        elif verdict.narrowed:
            replica.faults_in_a_row = max(0, replica.faults_in_a_row - 1)
        if verdict.culprit is not None:
            text = f"request {verdict.culprit!r} fails, since it crashed its ranks again by itself"
            self._actions.append(Log(text))
            self._deliver(verdict.failures)
        elif verdict.last_try:  # On other hosts if possible, in case these are the cause.
            replica.search.doubted = [replica.last_nodes[fault.rank], *replica.last_nodes]
        self._too_many_faults(replica, _lost_error(fault))

    def _started(self, replica: ReplicaState, group: Launched, now: float) -> None:
        if error := self._groups.started(replica, group, now):
            self._mismatches += 1
            if not self._serving or not self._settings.max_restarts:
                replica.faults_in_a_row += 1
                self._too_many_faults(replica, error)

    def _start_failed(self, replica: ReplicaState, failure: StartFailure, now: float) -> None:
        self._groups.start_failed(replica, failure, now)
        unfit = {host.device: host.reason for host in self._avoided() if host.code == "unfit"}
        hopeless = all(each.kind.device in unfit for each in self._replicas)
        if hopeless and not self._hosts_can_join and not self._serving:
            self._error = HostRefusedError(f"the only host is faulty: {unfit[replica.kind.device]}")
        elif failure.code == "ray_ended":
            self._error = failure.error()


def _lost_error(fault: Fault) -> Exception:
    error = RankLostError(fault.message)
    if fault.traceback:
        error.add_note(fault.traceback.rstrip())
    return error
