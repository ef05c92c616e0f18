"""Computes a share of the finished answers again, by one prefill each, and compares the bits.

The rank check is blind to a fault that all ranks share, such as a wrong partial sum.
"""

import json
import logging
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from lockstep.api.request.answer import Answer, Sample
from lockstep.cluster.fleet.events import Audited
from lockstep.cluster.fleet.status import AuditCounts
from lockstep.cluster.interface import Deployment
from lockstep.cluster.replica.wire import Check
from lockstep.scheduler.messages import (
    AUDITS,
    LOWEST_PRIORITY,
    Admission,
    Chunk,
    Request,
    Sampling,
    Score,
    Update,
)

logger = logging.getLogger("lockstep")

_MOST_WAITING_TOKENS = 4 << 20  # Past this, the oldest audits are skipped.


@dataclass(slots=True)
class _Audit:
    answer: Answer
    sample: Sample
    agreed: int = 0  # tokens
    sampling: Sampling = field(init=False)

    def __post_init__(self) -> None:
        # No more room is asked for than the answer took.
        self.sampling = replace(
            self.answer.request.sampling,
            seed=self.sample.seed % (1 << 64),
            max_tokens=len(self.sample.tokens),
            engine_stops=self.answer.engine_stops,
            logprobs=None,
            prompt_logprobs=None,
        )

    @property
    def size(self) -> int:
        return len(self.answer.request.prompt) + len(self.sample.tokens)

    def claimed(self, at: int) -> Score:
        return Score(self.sample.tokens[at], self.sample.scores[at])

    def source_of(self, at: int) -> tuple[int, str] | None:
        return next((own for first, own in reversed(self.sample.sources) if first <= at), None)

    def check(self, got: Score) -> Check | None:
        """The draw that differs, as a group can repeat it that has no grammar."""
        prompt, sampling = self.answer.request.prompt, self.sampling
        if sampling.grammar:
            if got.token != self.sample.tokens[self.agreed] or "raw" not in sampling.logprobs_mode:
                return None
            lists = {"allowed_token_ids": (got.token,), "bad_words": (), "min_tokens": 0}
            sampling = replace(sampling, grammar=None, **lists)
        tokens = prompt + self.sample.tokens[: self.agreed]
        chunk = Chunk(0, len(tokens) - 1, 1, 1, [])
        return Check(Admission(0, tokens, len(prompt), sampling), chunk, scores_only=True)


def _bits(score: Score) -> bytes:
    return struct.pack("<if", score.token, score.logprob)


class Auditor:
    def __init__(
        self, fraction: float, deployment: Deployment, ids: Iterator[int], most_running: int
    ) -> None:
        self._fraction, self._deployment, self._ids = fraction, deployment, ids
        self._most_running, self._credit = most_running, 0.0
        self._waiting: deque[_Audit] = deque()
        self._waiting_tokens = 0
        self._running: dict[int, _Audit] = {}
        self._counts: AuditCounts = deployment.audits

    def __bool__(self) -> bool:
        return bool(self._waiting or self._running)

    def offer(self, answer: Answer, sample: Sample) -> None:
        """An answer has ended. Those that are taken are evenly spaced."""
        whole = sample.finish_reason in ("stop", "length") and answer.request.claim is None
        self._credit += self._fraction * whole
        if self._credit < 1 - 1e-9:
            return
        self._credit -= 1
        self._waiting.append(audit := _Audit(answer, sample))
        self._waiting_tokens += audit.size
        while self._waiting_tokens > _MOST_WAITING_TOKENS:
            self._waiting_tokens -= self._waiting.popleft().size
            self._counts.skipped += 1

    def submit_due(self) -> None:
        while self._waiting and len(self._running) < self._most_running:
            self._running[id := next(self._ids)] = audit = self._waiting.popleft()
            self._waiting_tokens -= audit.size
            prompt, tokens = list(audit.answer.request.prompt), list(audit.sample.tokens)
            request = Request(id, prompt, audit.sampling, claim=tokens, group=AUDITS)
            request.priority, source = LOWEST_PRIORITY, audit.source_of(len(tokens))
            name = f"the audit of {audit.answer.name}"
            self._deployment.router.submit(request, name, source[0] if source else None)

    def drop_all(self) -> None:
        """The weights are about to change."""
        for id in self._running:
            self._deployment.router.abort(id)
        self._counts.skipped += len(self._running) + len(self._waiting)
        self._running, self._waiting, self._waiting_tokens = {}, deque(), 0

    def take(self, update: Update) -> None:
        if (audit := self._running.get(update.request)) is None:
            return
        for score in update.scores:
            if _bits(score) != _bits(audit.claimed(audit.agreed)):
                self._end(update, audit, score)
                return
            audit.agreed += 1
        if update.code in ("crashed_ranks", "grammar"):  # These say nothing of the answer's bits.
            del self._running[update.request]
            self._counts.skipped += 1
        elif update.finish_reason:
            self._end(update, audit, None)

    def _end(self, update: Update, audit: _Audit, got: Score | None) -> None:
        del self._running[update.request]
        self._deployment.router.abort(update.request)
        self._counts.done += 1
        if (at := audit.agreed) == len(audit.sample.tokens):
            return
        self._counts.failed += 1
        claimed, name = audit.claimed(at), audit.answer.name
        logger.error(
            "an audit differs from request %r at token %d: it was %d with the logprob %s, and "
            "computed again it is %s. The receipt: %s",
            *(name, at, claimed.token, claimed.logprob.hex()),
            f"{got.token} with {got.logprob.hex()}" if got else f"missing ({update.error})",
            json.dumps(audit.answer.receipt(audit.sample)),
            extra={"request_id": audit.answer.request.trace},
        )
        source, check = audit.source_of(at), got and audit.check(got)
        if got and check and source and update.source:
            witnesses = [(source[1], claimed), (update.source[1], got)]
            self._deployment.investigate(
                Audited(check, f"token {at} of request {name!r}", witnesses)
            )
