"""Finds the host that computed wrongly.

When ranks disagree, the next groups compute the disputed chunk again before they serve. Sound
hosts all give the same bits and two faulty ones do not err alike, so what two hosts agree on is
the truth. Whoever answered otherwise was wrong.

Each backend digests its rows in its own way, so a case is heard only on the device where it arose.
In a pipeline it is about one stage. The last stage's answer is that of any group, and an earlier
one's that of a stage that ends at the same layer.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from lockstep.cluster.errors import RankAnswer
from lockstep.cluster.fleet.hosts import Hosts
from lockstep.cluster.fleet.status import AvoidedHost
from lockstep.cluster.replica.blueprint import Host
from lockstep.cluster.replica.launch import Launched
from lockstep.cluster.replica.wire import Check
from lockstep.cluster.settings import Settings

_MOST_REMEMBERED = 16  # disagreements in a case, and sets of suspects


class Vote(NamedTuple):
    node: str
    host: str
    rank: int
    digest: str


Votes: TypeAlias = tuple[Vote, ...]


def votes_of(ranks: Sequence[Host], answers: Sequence[RankAnswer]) -> Votes:
    return tuple(Vote(ranks[a.rank].node, str(ranks[a.rank]), a.rank, a.digest) for a in answers)


def _nodes(votes: Sequence[Vote]) -> set[str]:
    return {vote.node for vote in votes}


@dataclass(eq=False)
class Case:
    check: Check
    subject: str  # for messages
    device: str
    border: int | None = None  # where its stage ends, unless that is the last
    truth: str | None = None
    disagreements: list[Votes] = field(default_factory=list)  # that await the truth
    lone: dict[str, Vote] = field(default_factory=dict)  # what groups on one host agreed on

    @property
    def parties(self) -> set[str]:
        return {vote.node for votes in self.disagreements for vote in votes}

    def is_for(self, kind: Settings) -> bool:
        """Whether such a replica's digest would compare, and its step can hold the chunk whole."""
        fits = self.check.chunk.count <= kind.max_num_batched_tokens
        return kind.device == self.device and (fits or not kind.enable_chunked_prefill)


class Disputes:
    def __init__(self, hosts: Hosts, standard: Check, devices: Iterable[str]) -> None:
        self._hosts = hosts
        self._standards = [Case(standard, "the check at start", d) for d in dict.fromkeys(devices)]
        self._cases = list(self._standards)
        # The standard check in a pipeline, by device, border and the answer of the stage before.
        self._of_stages: dict[tuple[str, int | None, str], Case] = {}
        self._results: dict[str, tuple[Launched, Votes]] = {}  # by device, the first group's
        self._lost_cases: dict[str, Case] = {}  # the one that showed each wrong host up
        # An error in the residual reaches every rank through the next all-reduce. Then none has the
        # truth, and all that is known is a set of hosts with a faulty one among them.
        self._unexplained: list[Votes] = []
        self.findings: list[str] = []
        """For the log. The caller empties it."""

    def cases(self, kind: Settings, avoid: frozenset[str]) -> list[Case]:
        """What a new group must compute. A host that was wrong must get that chunk right."""
        exams = [case for node, case in self._lost_cases.items() if node not in avoid]
        cases, implied = dict.fromkeys([*self._cases, *exams]), self._of_stages.values()
        return [case for case in cases if case.is_for(kind) and case not in implied]

    @property
    def parties(self) -> set[str]:
        """The hosts of the disagreements whose truth is not known yet."""
        return {node for case in self._cases for node in case.parties}

    @property
    def doubted(self) -> set[str]:
        return self.parties.union(*map(_nodes, self._unexplained))

    def suspected(self) -> list[AvoidedHost]:
        """The hosts that may have computed wrongly, those in a minority first."""
        found: dict[str, AvoidedHost] = {}
        firsts = [case.disagreements[0] for case in self._cases if case.disagreements]
        for votes in (*firsts, *self._unexplained):
            support = Counter(vote.digest for vote in votes)
            reason = f"one of {', '.join(dict.fromkeys(v.host for v in votes))} computed wrongly"
            for vote in sorted(votes, key=lambda vote: support[vote.digest]):
                found.setdefault(vote.node, AvoidedHost(vote.node, vote.host, "suspected", reason))
        return list(found.values())

    def open(self, case: Case, votes: Votes) -> None:
        self._hear(case, votes)

    def hear(self, case: Case, group: Launched, answers: Sequence[RankAnswer]) -> Votes | None:
        """Take a new group's answers. If they conflict with anything, return the conflict."""
        stages = [votes_of(group.ranks, answers[stage]) for stage in group.stages]
        if case in self._standards:
            return self._hear_standard(case, group, stages)
        for votes in stages:
            border = group.border_after(votes[0].rank)
            # A stage can answer for its bits only if those that it was given have been checked.
            if border == case.border and (group.width > 1 or votes is stages[0]):
                conflict = self._hear(case, votes)
            elif len({vote.digest for vote in votes}) > 1:
                conflict = self._hear(Case(case.check, case.subject, case.device, border), votes)
            else:
                continue
            if conflict:
                return conflict
        return None

    def _hear_standard(self, case: Case, group: Launched, stages: list[Votes]) -> Votes | None:
        """Compares a stage with those that had the same input, so it is not blamed for that."""
        given = ""
        for votes in stages:
            own, border = case, group.border_after(votes[0].rank)
            if group.borders:
                new = Case(case.check, case.subject, case.device, border)
                own = self._of_stages.setdefault((case.device, border, given), new)
            if conflict := self._hear(own, votes):
                return conflict
            given = votes[0].digest
        # Groups with other borders share only their result, which cannot tell who was wrong.
        first, result = self._results.get(case.device, (None, ()))
        if first is None or first.nodes & self._hosts.wrong:
            self._results[case.device] = group, stages[-1]
        elif (first.borders or group.borders) and result[0].digest != given:
            return stages[-1][0], result[0]
        return None

    def _hear(self, case: Case, votes: Votes) -> Votes | None:
        conflict = self._conflict(case, votes)
        if conflict:
            if conflict not in case.disagreements and len(case.disagreements) < _MOST_REMEMBERED:
                case.disagreements.append(conflict)
            if case not in self._cases:
                self._cases.append(case)
        if truth := case.truth or (not conflict and self._likely_truth(case, votes)):
            disagreements, case.disagreements = case.disagreements, []
            case.lone = {node: vote for node, vote in case.lone.items() if vote.digest == truth}
            for disagreement in disagreements:
                self._judge(case, disagreement, truth)
        self._drop(self._hosts.wrong)
        return conflict

    def readmit(self, node: str) -> None:
        self._lost_cases.pop(node, None)
        for case in (*self._standards, *self._of_stages.values()):
            case.lone.pop(node, None)
        self._results = {d: each for d, each in self._results.items() if node not in each[0].nodes}
        self._drop(frozenset([node]))

    def forget_answers(self) -> None:
        """No group can give them again with other weights. Their hosts stay in doubt."""
        open_ones = [case.disagreements[0] for case in self._cases if case.disagreements]
        self._unexplained = [*self._unexplained, *open_ones][-_MOST_REMEMBERED:]
        for case in (*self._cases, *self._lost_cases.values()):
            case.truth, case.disagreements, case.lone = None, [], {}
        self._cases, self._of_stages, self._results = list(self._standards), {}, {}

    def _conflict(self, case: Case, votes: Votes) -> Votes | None:
        vote, nodes = votes[0], _nodes(votes)
        if any(other.digest != vote.digest for other in votes):
            return votes
        if case.truth is None:
            earlier = [*case.lone.values(), *(v for each in case.disagreements for v in each)]
            if len(nodes | _nodes([v for v in earlier if v.digest == vote.digest])) > 1:
                case.truth = vote.digest
                if others := [v for v in case.lone.values() if v.digest != vote.digest]:
                    case.disagreements.append((vote, *others))
        if case.truth:
            return None if vote.digest == case.truth else votes
        case.lone.setdefault(vote.node, vote)
        discredited = self._hosts.wrong - nodes
        others = [
            v for v in case.lone.values() if v.digest != vote.digest and v.node not in discredited
        ]
        return (vote, *others) if others else None

    def _likely_truth(self, case: Case, votes: Votes) -> str | None:
        """One host's word is enough if it is no party, or if it is the only one and has ranks that
        check each other."""
        node, parties = votes[0].node, case.parties
        impartial = node not in parties and node not in self._hosts.wrong
        return votes[0].digest if impartial or (parties == {node} and len(votes) > 1) else None

    def _judge(self, case: Case, votes: Votes, truth: str) -> None:
        wrong = [vote for vote in votes if vote.digest != truth]
        if len(wrong) == len(votes) and len(_nodes(votes)) > 1:
            wrong = self._source(votes)
        for node in dict.fromkeys(vote.node for vote in wrong):
            own = [vote for vote in wrong if vote.node == node]
            if node not in self._hosts.nodes(case.device, "wrong", "unfit"):
                ranks = " and ".join(dict.fromkeys(f"rank {vote.rank}" for vote in own))
                reason = (
                    f"{ranks} computed {case.subject} wrongly: its digest was {own[0].digest}, "
                    f"and computing it again gave {truth}"
                )
                self._hosts.ban(AvoidedHost(node, own[0].host, "wrong", reason, case.device))
                self._lost_cases[node] = case
                self.findings.append(f"the host {own[0].host} is faulty: {reason}")

    def _source(self, votes: Votes) -> list[Vote]:
        """Where an error that reached every rank began, if that can be told."""
        nodes = _nodes(votes)
        if nodes & self._hosts.wrong:
            return []
        for digest in dict.fromkeys(vote.digest for vote in votes):
            odd = [vote for vote in votes if vote.digest != digest]
            if odd and len(nodes - _nodes(odd)) > 1:
                return odd
        for earlier in self._unexplained:
            if len(common := nodes & _nodes(earlier)) == 1:
                return [vote for vote in votes if vote.node in common]
        if nodes not in map(_nodes, self._unexplained):
            self._unexplained = [*self._unexplained[1 - _MOST_REMEMBERED :], votes]
            hosts = ", ".join(dict.fromkeys(vote.host for vote in votes))
            self.findings.append(f"one of {hosts} is faulty, and its error reached every rank")
        return []

    def _drop(self, nodes: frozenset[str]) -> None:
        """Forget the disagreements that these hosts took part in, and the cases that then close."""
        self._unexplained = [votes for votes in self._unexplained if not nodes & _nodes(votes)]
        for case in self._cases:
            case.disagreements = [each for each in case.disagreements if not nodes & _nodes(each)]
        self._cases = [c for c in self._cases if c.disagreements or c in self._standards]
