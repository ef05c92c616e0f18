"""Finds the host behind an audit's mismatch.

All ranks of a group may share such a fault, so here a group is one witness, however many hosts it
has. New groups draw the disputed token before they serve, on any device. What two witnesses with no
host in common agree on is the truth, and a host that gives two answers is faulty in any case.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from lockstep.cluster.errors import RankAnswer
from lockstep.cluster.fleet.events import Audited
from lockstep.cluster.fleet.hosts import Hosts
from lockstep.cluster.fleet.status import AvoidedHost
from lockstep.cluster.replica.launch import Launched, StartFailure
from lockstep.cluster.replica.rank_check import answer_of
from lockstep.cluster.replica.wire import Check
from lockstep.scheduler.messages import Outcome

_MOST_OPEN, _MOST_WITNESSES, _MOST_GROUPS = 4, 16, 256


class _Witness(NamedTuple):
    hosts: dict[str, str]  # their names, by node
    device: str
    digest: str


@dataclass(eq=False)
class Inquiry:
    check: Check
    subject: str
    witnesses: list[_Witness]
    untried: list[str]  # the first two witnesses' groups, which are replaced in turn
    awaits_group: bool = False
    truth: str | None = None


class Inquiries:
    def __init__(self, hosts: Hosts, findings: list[str]) -> None:
        self._hosts, self._findings = hosts, findings
        self.all: list[Inquiry] = []
        """Those that are settled stay, as a test for every later group."""
        self._groups: OrderedDict[str, tuple[dict[str, str], str]] = OrderedDict()

    def note(self, group: Launched, device: str) -> None:
        """It serves. An audit may end long after it has gone."""
        self._groups[group.id] = {host.node: str(host) for host in group.ranks}, device
        if len(self._groups) > _MOST_GROUPS:
            self._groups.popitem(last=False)

    def open(self, event: Audited) -> None:
        if any(group not in self._groups for group, _ in event.witnesses):
            return
        witnesses = [
            _Witness(*self._groups[group], answer_of(0, "", Outcome([score])).digest)
            for group, score in event.witnesses
        ]
        nodes = {node for witness in witnesses for node in witness.hosts}
        # More of the same would only restart the same groups again.
        if nodes & self._hosts.wrong or any(nodes <= self._parties(each) for each in self._open):
            return
        groups = list(dict.fromkeys(group for group, _ in event.witnesses))
        self.all = [
            *self.all[1 - _MOST_OPEN :],
            Inquiry(event.check, event.subject, witnesses, groups),
        ]
        self._judge(self.all[-1])

    @property
    def _open(self) -> list[Inquiry]:
        """Those that have shown no host to be wrong."""
        return [each for each in self.all if not self._parties(each) & self._hosts.wrong]

    @staticmethod
    def _parties(inquiry: Inquiry) -> set[str]:
        return {node for witness in inquiry.witnesses for node in witness.hosts}

    def suspected(self) -> Iterator[AvoidedHost]:
        for inquiry in self._open:
            doubted = [own for own in inquiry.witnesses if own.digest != inquiry.truth]
            hosts = {node: name for own in doubted for node, name in own.hosts.items()}
            reason = f"one of {', '.join(hosts.values())} computed {inquiry.subject} wrongly"
            yield from (
                AvoidedHost(node, name, "suspected", reason) for node, name in hosts.items()
            )

    def group_to_replace(self, serving: Sequence[str]) -> str | None:
        """Only a new group can be asked, and the other party keeps serving meanwhile."""
        for inquiry in self._open:
            while inquiry.untried and not (inquiry.truth or inquiry.awaits_group):
                if (group := inquiry.untried.pop(0)) in serving:
                    inquiry.awaits_group = True
                    return group
        return None

    def hear(
        self, inquiry: Inquiry, group: Launched, device: str, answers: Sequence[RankAnswer]
    ) -> str | None:
        """Why the group may not serve, if it may not."""
        if inquiry not in self.all:
            return None
        digest = " and ".join(dict.fromkeys(each.digest for each in answers[group.stages[-1]]))
        witness = _Witness({host.node: str(host) for host in group.ranks}, device, digest)
        if witness not in inquiry.witnesses and len(inquiry.witnesses) < _MOST_WITNESSES:
            inquiry.witnesses.append(witness)
        inquiry.awaits_group = False
        self._judge(inquiry)
        if inquiry.truth in (None, digest):
            return None
        return f"ranks on {', '.join(witness.hosts.values())} compute {inquiry.subject} wrongly"

    def start_failed(self, failure: StartFailure) -> None:
        """A witness whose host no longer passes the tests at start needs no other."""
        for inquiry in self._open if failure.code in ("refused", "unfit") else ():
            for witness in inquiry.witnesses:
                if len(witness.hosts) == 1 and witness.hosts.keys() == failure.hosts.keys():
                    self._convict(inquiry, witness, min(witness.hosts), f"now {failure.message}")

    def _judge(self, inquiry: Inquiry) -> None:
        for one, other in combinations(inquiry.witnesses, 2):
            if one.digest == other.digest and not one.hosts.keys() & other.hosts.keys():
                inquiry.truth = inquiry.truth or one.digest
            elif one.digest != other.digest and len(one.hosts | other.hosts) == 1:
                self._convict(inquiry, one, min(one.hosts), "it has given two answers")
        if inquiry.truth is None:
            return
        for witness in self._wrong(inquiry):
            # Of a group's several hosts, the one that other wrong groups have too.
            others = (own.hosts.keys() for each in self.all for own in self._wrong(each))
            for common in (witness.hosts.keys() & nodes for nodes in others):
                if len(common) == 1 and not witness.hosts.keys() & self._hosts.wrong:
                    self._convict(
                        inquiry, witness, min(common), "other hosts agree on another answer"
                    )

    @staticmethod
    def _wrong(inquiry: Inquiry) -> list[_Witness]:
        return [own for own in inquiry.witnesses if inquiry.truth not in (None, own.digest)]

    def _convict(self, inquiry: Inquiry, witness: _Witness, node: str, why: str) -> None:
        if node not in self._hosts.wrong:
            name, reason = witness.hosts[node], f"an audit differs on {inquiry.subject}, and {why}"
            self._hosts.ban(AvoidedHost(node, name, "wrong", reason, witness.device))
            self._findings.append(f"the host {name} is faulty: {reason}")

    def readmit(self, node: str) -> None:
        self.all = [each for each in self.all if node not in self._parties(each)]
