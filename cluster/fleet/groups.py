"""Gets each replica a group of ranks on sound hosts, at its full size where there is room."""

from collections.abc import Sequence

from lockstep.cluster.errors import RankAnswer, RankMismatchError
from lockstep.cluster.fleet.attempts import Attempt, attempts
from lockstep.cluster.fleet.disputes import Case, Disputes, Votes
from lockstep.cluster.fleet.events import Action, Log, Scout, Serve, Start, Stop
from lockstep.cluster.fleet.history import History
from lockstep.cluster.fleet.hosts import Hosts, doubling
from lockstep.cluster.fleet.inquiries import Inquiries
from lockstep.cluster.fleet.replica_state import ReplicaState, Search
from lockstep.cluster.fleet.router import Router
from lockstep.cluster.fleet.status import AvoidedHost
from lockstep.cluster.kinds import shapes, size_of
from lockstep.cluster.replica.launch import Launched, Order, StartFailure
from lockstep.cluster.replica.wire import Check, Fault, Load
from lockstep.cluster.settings import Settings

_RETRY_SECONDS, _LONGEST_RETRY = 1.0, 30.0
_REGROW_SECONDS, _LONGEST_REGROW = 10.0, 600.0
_LONGEST_STAGE = 1e6
_LASTING = ("refused", "no_model", "unfit")  # These are never chance.


def _mismatch(case: Case, conflict: Votes, answers: list[RankAnswer]) -> RankMismatchError:
    tokens = {answer.digest: answer.token for answer in answers}
    ranks = [RankAnswer(v.rank, v.host, tokens.get(v.digest), v.digest) for v in conflict]
    error = RankMismatchError(0, case.subject, ranks)
    if case.truth:
        error.add_note(f"other groups have agreed on the digest {case.truth}")
    return error


def first_order(kind: Settings, standard: Check) -> Order:
    return Order([size_of(kind)], kind.placement_timeout, checks=[standard])


class Groups:
    """It appends what it wants done to `actions`."""

    def __init__(
        self,
        kinds: Sequence[Settings],
        standard: Check,
        router: Router,
        start_seconds: float,
        hosts_can_join: bool,
        actions: list[Action],
    ) -> None:
        self._router, self._actions = router, actions
        self._start_seconds, self._hosts_can_join = start_seconds, hosts_can_join
        self.hosts = Hosts()
        self.disputes = Disputes(self.hosts, standard, (kind.device for kind in kinds))
        self.inquiries, self.history = Inquiries(self.hosts, self.disputes.findings), History()
        self.replicas = [
            ReplicaState(
                index, kind, first_order(kind, standard), self.disputes.cases(kind, frozenset())
            )
            for index, kind in enumerate(kinds)
        ]
        self._garblers: dict[str, AvoidedHost] = {}  # the ends of links that changed bits
        self.setback = ""  # why the latest start came to nothing
        self.past_preemptions = 0

    def proceed(self, replica: ReplicaState, now: float) -> None:
        """Take the replica's next step, if it is not waiting for anything."""
        if replica.stopping or replica.starting or replica.scouting:
            return
        if replica.ready:
            self._serve(replica, replica.ready, now)
        elif now < replica.not_before:
            return
        elif replica.group is None:
            choices = self._attempts(replica)
            at = replica.search.attempt = min(replica.search.attempt, len(choices) - 1)
            self._start(replica, choices[at], patient=at == len(choices) - 1)
        elif self._hosts_can_join and (missing := self._missing(replica)):
            replica.scouting = True
            self._actions.append(Scout(replica.index, missing, self._avoided(replica)))

    def scouted(self, replica: ReplicaState, has_room: bool, now: float) -> None:
        """Try the new hosts beside the group that serves: in a whole group, or else alone."""
        replica.scouting = False
        if replica.group and has_room and (missing := self._missing(replica)):
            replica.regrowths += 1
            alone = max(size for size in shapes(replica.kind) if size <= missing)
            sizes = list(dict.fromkeys([replica.size, alone]))
            self._start(replica, Attempt(sizes, self._avoided(replica), 1.0), patient=False)
        elif replica.group:
            replica.not_before = now + _RETRY_SECONDS

    def updated(self) -> None:
        """Groups that do not serve yet would be judged by their answers with the old weights."""
        self.disputes.forget_answers()
        self.inquiries.all.clear()
        for replica in self.replicas:
            replica.outdated = replica.starting is not None
            if replica.ready:
                self._stop(replica, replica.ready.id)
                replica.ready = None

    def discard(self, replica: ReplicaState, group: Launched | None) -> None:
        """What came of an outdated order. Nobody is to blame, and the order is given again."""
        replica.starting, replica.outdated = None, False
        if group:
            self._stop(replica, group.id)

    def started(self, replica: ReplicaState, group: Launched, now: float) -> Exception | None:
        """Returns the disagreement, if the group's answers to its checks showed one."""
        replica.starting, last_resort = None, bool(group.nodes & replica.allowed)
        avoided, error = self._avoided(replica), None
        for case, answers in zip(replica.cases, group.answers, strict=False):
            if conflict := self.disputes.hear(case, group, answers):
                error = error or _mismatch(case, conflict, answers)
                if group.borders:  # What a faulty stage passes on would incriminate the next.
                    replica.search.doubted = [host.node for host in group.ranks]
                    break
        heard = zip(replica.inquiries, group.answers[len(replica.cases) :], strict=True)
        faults = [self.inquiries.hear(each, group, replica.kind.device, a) for each, a in heard]
        self.review()
        rehearsal = replica.group is not None and len(group.ranks) < replica.size
        if error:
            objection: str | None = "; ".join([str(error), *getattr(error, "__notes__", ())])
        else:
            objection = next(filter(None, faults), self._objection(group, last_resort, rehearsal))
        if objection or rehearsal:
            self._stop(replica, group.id)
        if objection:
            self._set_back(replica, objection, now, start_over=avoided != self._avoided(replica))
        elif rehearsal:
            self._make_way(replica)
        else:
            if replica.group:
                self.retire(replica, None, "a group of its full size is ready")
            replica.ready, replica.last_resort = group, last_resort
        return error

    def start_failed(self, replica: ReplicaState, failure: StartFailure, now: float) -> None:
        replica.starting, search, device = None, replica.search, replica.kind.device
        if failure.code == "too_small" and failure.ranks < replica.size:
            if replica.group:  # The new hosts passed every test that comes before the load.
                self._make_way(replica)
            else:
                search.least = failure.ranks + 1
                self._tell(replica, failure.message)
            return
        self.inquiries.start_failed(failure)
        self._log_findings()
        # Hosts that served together until now are not why a group with new ones fails.
        new = {node: name for node, name in failure.hosts.items() if node not in replica.last_nodes}
        for node, name in (hosts := new or failure.hosts).items():
            if failure.code == "unfit" and len(hosts) == 1:
                self.hosts.ban(AvoidedHost(node, name, "unfit", failure.message, device))
                self._actions.append(Log(f"the host {name} is faulty: {failure.message}"))
            else:
                certain = failure.code in _LASTING or (search.growing and bool(new))
                host = AvoidedHost(node, name, "failing", failure.message, device)
                self.hosts.failed(host, now, certain)
        search.timeouts += failure.code == "late"
        self._set_back(replica, failure.message, now, failure.code != "no_room", failure.traceback)

    def retire(self, replica: ReplicaState, fault: Fault | None, cause: str) -> None:
        """Stop the group that serves. Its requests wait only if a fault has to be looked into."""
        assert replica.group
        self.history.lost(replica.index, cause)
        self._router.close(replica.index)
        self._stop(replica, replica.group.id, fault)
        if fault is None:
            self._router.reclaim(replica.index)
        self.past_preemptions += replica.load.preemptions
        replica.group, replica.load, replica.due, replica.not_before = None, Load(), None, 0.0
        replica.search = Search()

    def garbled(self, replica: ReplicaState, fault: Fault, now: float) -> None:
        """The sender, the receiver or their link is at fault. A host that is in it twice rests."""
        group, device = replica.group, replica.kind.device
        assert group
        ends = group.ranks[fault.rank], group.ranks[max(0, fault.rank - group.width)]
        if again := [host for host in ends if host.node in self._garblers]:
            host = AvoidedHost(again[0].node, str(again[0]), "failing", fault.message, device)
            self.hosts.failed(host, now, at_once=True)
        for end in ends:
            self._garblers[end.node] = AvoidedHost(end.node, str(end), "suspected", fault.message)

    def suspected(self) -> list[AvoidedHost]:
        found = {
            host.node: host for host in (*self.disputes.suspected(), *self.inquiries.suspected())
        }
        return [*found.values(), *(h for h in self._garblers.values() if h.node not in found)]

    def review(self) -> None:
        """Stop the groups that may no longer serve, given what is now known of their hosts."""
        self._log_findings()
        asked = self.inquiries.group_to_replace([r.group.id for r in self.replicas if r.group])
        for replica in self.replicas:
            why = replica.group and self._reason_to_stop(replica.group, replica.last_resort)
            if not why and replica.group and replica.group.id == asked:
                why = "an audit has found a mismatch, which a new group must settle"
            if why:
                self._actions.append(Log(f"regrouping replica {replica.index}: {why}"))
                self.retire(replica, None, why)

    def _log_findings(self) -> None:
        self._actions += map(Log, self.disputes.findings)
        self.disputes.findings.clear()

    def readmit(self, node: str) -> None:
        self.hosts.readmit(node)
        self.disputes.readmit(node)
        self.inquiries.readmit(node)
        self._garblers.pop(node, None)
        for replica in self.replicas:
            replica.not_before, replica.regrowths, replica.search.attempt = 0.0, 0, 0

    def _avoided(self, replica: ReplicaState) -> frozenset[str]:
        return self.hosts.nodes(replica.kind.device)

    def _missing(self, replica: ReplicaState) -> int:
        """How many more ranks on sound hosts its group should have."""
        assert replica.group
        if not self.hosts.avoided:  # This is asked after every event.
            return replica.size - len(replica.group.ranks)
        wrong = self.hosts.wrong
        return replica.size - sum(host.node not in wrong for host in replica.group.ranks)

    def _sound_group_serves(self) -> bool:
        wrong = self.hosts.wrong
        return any(each.group and not each.group.nodes & wrong for each in self.replicas)

    def _reason_to_stop(self, group: Launched, last_resort: bool) -> str | None:
        wrong = self.hosts.wrong
        doubted = wrong | self.disputes.doubted
        if group.width == 1 and (hosts := [host for host in group.ranks if host.node in doubted]):
            return f"{hosts[0]} may compute wrongly, and one rank has nothing to check it"
        unavoidable = not self._hosts_can_join or (last_resort and not self._sound_group_serves())
        if not unavoidable and (hosts := [host for host in group.ranks if host.node in wrong]):
            return f"{hosts[0]} has computed wrongly"
        return None

    def _objection(self, group: Launched, last_resort: bool, rehearsal: bool) -> str | None:
        if rehearsal and not group.nodes & self.hosts.wrong:
            return None
        for hosts in (group.ranks[stage] for stage in group.stages):
            if len(nodes := {host.node for host in hosts}) == 1 and nodes <= self.disputes.parties:
                return f"ranks on {hosts[0]} disagreed with others, and no third host can tell why"
        return self._reason_to_stop(group, last_resort)

    def _attempts(self, replica: ReplicaState) -> list[Attempt]:
        doubted = [*(host.node for host in self.suspected()), *replica.search.doubted]
        last_resorts = not (self._hosts_can_join and self._sound_group_serves())
        return attempts(replica.kind, replica.search.least, self.hosts, doubted, last_resorts)

    def _start(self, replica: ReplicaState, attempt: Attempt, patient: bool) -> None:
        replica.cases = self.disputes.cases(replica.kind, attempt.avoid)
        replica.allowed = self.hosts.wrong - attempt.avoid
        replica.inquiries = list(self.inquiries.all)
        checks = [case.check for case in replica.cases] + [own.check for own in replica.inquiries]
        seconds = replica.kind.rendezvous_timeout + 4 * self._start_seconds
        seconds = doubling(seconds, replica.search.timeouts, _LONGEST_STAGE)
        order = Order(attempt.sizes, attempt.wait, attempt.avoid, patient, checks, seconds)
        replica.starting = order
        self._actions.append(Start(replica.index, order))

    def _serve(self, replica: ReplicaState, group: Launched, now: float) -> None:
        replica.ready = None
        if objection := self._objection(group, replica.last_resort, False):  # It has had to wait.
            self._stop(replica, group.id)
            self._set_back(replica, objection, now, start_over=True)
            return
        if replica.last_nodes or replica.search.told:
            hosts = ", ".join(dict.fromkeys(map(str, group.ranks)))
            text = f"replica {replica.index} is back with {len(group.ranks)} ranks on {hosts}"
            faulty = group.nodes & self.hosts.wrong
            self._actions.append(Log(text + ", as it finds no room on sound hosts" * bool(faulty)))
        replica.group, replica.reports, replica.busy_until = group, 0, 0.0
        replica.last_nodes = [host.node for host in group.ranks]
        replica.search, self.setback = Search(), ""
        replica.regrowths *= bool(self._missing(replica))
        self._wait_to_regrow(replica, now)
        self.history.back(replica.index)
        self.inquiries.note(group, replica.kind.device)
        self.hosts.served(group.nodes, replica.kind.device)
        self._actions.append(Serve(replica.index, group))
        self._router.open(replica.index, group.profile.limits, group.pace)
        self.review()

    def _stop(self, replica: ReplicaState, group: str, fault: Fault | None = None) -> None:
        replica.stopping[group] = fault
        self._actions.append(Stop(replica.index, group, diagnose=fault is not None))

    def _make_way(self, replica: ReplicaState) -> None:
        """The full size needs the places of the group that serves."""
        text = f"regrouping replica {replica.index}, since there is room for all its ranks"
        self._actions.append(Log(text))
        self.retire(replica, None, "there is room for all its ranks")
        replica.search.growing = True

    def _wait_to_regrow(self, replica: ReplicaState, now: float) -> None:
        pause = doubling(_REGROW_SECONDS, replica.regrowths - 1, _LONGEST_REGROW)
        replica.not_before = now + (pause if replica.regrowths else _RETRY_SECONDS)

    def _set_back(
        self, replica: ReplicaState, why: str, now: float, start_over: bool, traceback: str = ""
    ) -> None:
        """Go on to the next attempt. After the last, or with `start_over`, pause and begin anew."""
        search, left = replica.search, len(self._attempts(replica)) - replica.search.attempt - 1
        search.attempt += 1
        if replica.group:
            self._tell(replica, why, traceback)
            self._wait_to_regrow(replica, now)
        elif start_over or left <= 0:
            self._tell(replica, why, traceback)
            pause = doubling(_RETRY_SECONDS, search.passes - 1, _LONGEST_RETRY)
            replica.not_before = now + pause * bool(search.passes)
            search.attempt, search.least, search.passes = 0, 1, search.passes + 1
            self._router.stop_waiting_for(replica.index)

    def _tell(self, replica: ReplicaState, why: str, traceback: str = "") -> None:
        self.setback = why
        if why not in replica.search.told:
            replica.search.told.add(why)
            verb = "regrow" if replica.group else "rebuild"
            text = f"cannot {verb} replica {replica.index} yet: {why}\n{traceback}"
            self._actions.append(Log(text.rstrip()))
