"""A driver's side of grammars: it asks helpers for masks, and never waits long for them.

An answer whose mask is late sits a step out. So the clock decides in which step a token is drawn,
and nothing else.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from lockstep.cluster.grammar.channel import Channel
from lockstep.cluster.grammar.messages import Ask, Lexicon, Masks
from lockstep.cluster.grammar.processes import Helpers
from lockstep.scheduler.messages import Request, Update

_PATIENCE = 0.01
"""The seconds that one step may wait for masks."""
_KEPT_IDLE = 4
"""Helpers whose grammars nobody follows now, kept for the next request."""


class GrammarConstraint:
    """The scheduler's `Constraint`."""

    def __init__(self, request: Request, line: "_Line", number: int, lexicon: Lexicon) -> None:
        self.line, self.number, self._lexicon = line, number, lexicon
        self._eos = lexicon.eos_token_ids
        self._tokens = [token for token in request.output if token not in self._eos]
        self.error: str | None = None
        self._masks: list[bytes] = []  # for the next token, and for the one after each guess
        self._guesses: list[int] = []
        self._takes_drafts = False
        # An engine that decides on stops is told where the text is complete, with each token.
        self._reports = request.sampling.engine_stops
        self._reported = len(self._tokens)
        self._complete: deque[bytes] = deque()  # for the tokens after those reported
        self._held: deque[Update] = deque()

    def ready(self) -> bool:
        return bool(self._masks)

    def _known(self, drafts: Sequence[int]) -> int:
        pairs = zip(drafts, self._guesses, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        drafts = list(itertools.takewhile(lambda token: token not in self._eos, drafts))
        if drafts and self._takes_drafts and not self._known(drafts):
            self.line.look_ahead(self, drafts)
        return self._masks[: self._known(drafts) + 1]

    def advance(self, token: int) -> None:
        if token in self._eos:  # With ignore_eos, an EOS leaves the grammar where it was.
            return
        self._tokens.append(token)
        if self._guesses[:1] == [token]:
            del self._masks[0], self._guesses[0]
        else:
            self._masks, self._guesses = [], []

    def has_question(self) -> bool:
        return not self.error and (not self._masks or bool(self._held))

    def question(self, drafts: Sequence[int]) -> Ask:
        complete_from = self._reported + len(self._complete) if self._reports else None
        return Ask(self.number, self._tokens[:], [*drafts], complete_from)

    def receive(self, asked: Ask, reply: Masks) -> None:
        """The answer may have gone on since it asked, on the masks of its drafts."""
        since = self._tokens[len(asked.tokens) :]
        self._takes_drafts = reply.takes_drafts
        self._complete += reply.complete
        if reply.error and not since:
            self.error = f"the grammar for structured output cannot be followed: {reply.error}"
            self._masks, self._guesses = [bytes(self._lexicon.mask_bytes)], []
        elif since == asked.drafts[: len(since)] and len(since) < len(reply.masks):
            self._masks = reply.masks[len(since) :]
            self._guesses = asked.drafts[len(since) : len(reply.masks) - 1]

    def hold(self, update: Update) -> None:
        self._held.append(update)
        if update.scores and update.finish_reason not in (None, "error"):
            self.advance(update.scores[-1].token)  # The scheduler has no use for the last token.

    def updates(self) -> Iterator[Update]:
        """Those that were held, as soon as the helper has seen their tokens."""
        while self._held:
            if self._reports:
                ends = [score.token in self._eos for score in self._held[0].scores]
                if ends.count(False) > len(self._complete) and not self.error:
                    return
                self._reported += ends.count(False)
                self._held[0].complete = [
                    b"\1\1" if end else self._complete.popleft() if self._complete else b"\0\0"
                    for end in ends
                ]
            yield self._held.popleft()


class _Line:
    """The answers that follow one grammar. They have one round under way at a time."""

    def __init__(self, helpers: Helpers, grammar: str) -> None:
        self.grammar, self.channel = grammar, Channel(helpers, grammar)
        self.members: dict[GrammarConstraint, None] = {}
        self.dropped: list[int] = []
        self.round: Future[list[Masks]] | None = None
        self.sent_at = self.deadline = 0.0
        self._asked: dict[GrammarConstraint, Ask] = {}

    def _send(self, asked: dict[GrammarConstraint, Ask]) -> None:
        self._asked, self.round = asked, self.channel.send(self.dropped, [*asked.values()])
        self.dropped, self.sent_at = [], time.monotonic()

    @property
    def worth_waiting_for(self) -> bool:
        """Not if most of its answers have their masks: a step can take those instead."""
        return bool(self.members) and 4 * len(self._asked) >= len(self.members)

    def ask(self) -> None:
        if not self.round:
            asked = {
                member: member.question(()) for member in self.members if member.has_question()
            }
            if asked or (self.dropped and not self.members):
                self._send(asked)

    def look_ahead(self, member: GrammarConstraint, drafts: Sequence[int]) -> None:
        if not self.round and time.monotonic() < self.deadline:
            self._send({member: member.question(drafts)})
            self.collect(self.deadline)

    def collect(self, deadline: float) -> None:
        if self.round and wait([self.round], max(0, deadline - time.monotonic())).done:
            for (member, ask), reply in zip(self._asked.items(), self.round.result(), strict=True):
                member.receive(ask, reply)
            self.round, self._asked = None, {}


class Grammars:
    """Only the driver's thread uses it. It follows at most `most` grammars, and others wait."""

    def __init__(self, lexicon: Lexicon, most: int) -> None:
        self._lexicon, self._helpers, self._most = lexicon, Helpers(lexicon), most
        self._lines: dict[str, _Line] = {}  # The one that was left last comes last.
        self._waiting: dict[int, Request] = {}
        self._starting: dict[int, Request] = {}  # followed, and without their first mask
        self._followed: dict[int, GrammarConstraint] = {}
        self._numbers = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._followed)

    def add(self, request: Request) -> None:
        self._waiting[request.id] = request

    def drop(self, request: int) -> None:
        self._waiting.pop(request, None)
        self._starting.pop(request, None)
        if (constraint := self._followed.pop(request, None)) is None:
            return
        line = constraint.line
        del line.members[constraint]
        line.dropped.append(constraint.number)
        if not line.members:
            self._lines[line.grammar] = self._lines.pop(line.grammar)
            idle = [grammar for grammar, other in self._lines.items() if not other.members]
            for grammar in idle[:-_KEPT_IDLE]:
                self._lines.pop(grammar).channel.close()

    def _follow(self, request: Request) -> str:
        grammar = request.sampling.grammar
        assert grammar
        if (line := self._lines.get(grammar)) is None:
            line = self._lines[grammar] = _Line(self._helpers, grammar)
        constraint = GrammarConstraint(request, line, next(self._numbers), self._lexicon)
        self._starting[request.id], self._followed[request.id] = request, constraint
        line.members[constraint] = None
        return grammar

    def before_step(self) -> list[tuple[Request, GrammarConstraint]]:
        """Collects masks, and gives the requests that have just got their first."""
        in_use = {grammar for grammar, line in self._lines.items() if line.members}
        for request in list(self._waiting.values()):
            if request.sampling.grammar in in_use or len(in_use) < self._most:
                in_use.add(self._follow(self._waiting.pop(request.id)))
        deadline = time.monotonic() + _PATIENCE
        for line in self._lines.values():
            line.deadline = deadline
            line.collect(0)
            line.ask()
        for line in self._lines.values():
            if line.worth_waiting_for:  # A round that is already late is not waited for again.
                line.collect(min(deadline, line.sent_at + _PATIENCE))
        ready = [request for request in self._starting if self._followed[request].ready()]
        return [(self._starting.pop(request), self._followed[request]) for request in ready]

    def after_step(self, updates: list[Update], idle: bool) -> list[Update]:
        """The updates that can go out. If nothing could run, it waits a little for a mask."""
        ready = []
        for update in updates:
            if constraint := self._followed.get(update.request):
                constraint.hold(update)
            else:
                ready.append(update)
        ready += [update for each in self._followed.values() for update in each.updates()]
        for update in ready:
            if update.finish_reason:
                self.drop(update.request)
        for line in self._lines.values():
            line.ask()
        if idle and not ready:
            rounds = [line.round for line in self._lines.values() if line.round and line.members]
            wait(rounds, _PATIENCE, FIRST_COMPLETED)
        return ready
