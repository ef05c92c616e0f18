"""How far one request has come."""

from lockstep.scheduler.cache.pages import Held
from lockstep.scheduler.cache.pool import block_hash, root_hash
from lockstep.scheduler.constraint import Constraint
from lockstep.scheduler.drafts import Drafter, Speculation
from lockstep.scheduler.messages import Chunk, FinishReason, Outcome, Request, Score, Update
from lockstep.scheduler.sharing import Siblings

_CAUSES = {
    "overflow": "the model's activations overflowed or were not finite at position {}",
    "nothing to draw": (
        "no token can follow position {}: the sampling parameters mask every token, "
        "or push a logit out of range"
    ),
}


class RequestState:
    """A request has tokens known and tokens computed. It can run while the first are more."""

    def __init__(self, request: Request, siblings: Siblings, constraint: Constraint | None) -> None:
        self.request, self.siblings, self.constraint = request, siblings, constraint
        self.drafter = Drafter()
        self.tokens = request.prompt + request.output
        self.delivered = request.prompt_scored + len(request.output)  # scores
        self.computed = 0  # positions that the ranks have agreed on
        self.sent = 0  # those, and the ones in flight
        self.since = 0  # the step that last admitted it
        self.on_ranks = False  # whether they have been told of it since then
        self.length = len(request.prompt) + request.sampling.max_tokens  # at most
        self._enders = siblings.enders(request.sampling.eos_token_ids)
        self._safe_length = self.length if request.claim is None else 0
        self.held = Held()
        self.awaited: tuple[RequestState, int] | None = None
        """Another request, and how many positions that one must compute before this one starts."""
        self.hashes: list[bytes] = []
        self.cached: int | None = None  # tokens found in the prefix cache when it first ran
        # The first position whose logits are still wanted. No prefix hit may pass it
        # without `skip`.
        self.next_scored = len(self.tokens) - 1
        if request.sampling.prompt_logprobs is not None and not request.output:
            self.next_scored = request.prompt_scored
        self.recent_scores: list[Score] = []  # the prompt's, since its last whole block
        self._skipped: list[Score] = []  # for its next update

    @property
    def scores_prompt(self) -> bool:
        """Whether some of its prompt's scores are still wanted."""
        return self.next_scored < len(self.request.prompt) - 1

    def skip(self, scores: list[Score]) -> None:
        """Take the prompt's next scores from another request that had them."""
        self._skipped += scores
        self.next_scored += len(scores)

    @property
    def awaits_mask(self) -> bool:
        return self.constraint is not None and not self.constraint.ready()

    @property
    def in_flight(self) -> bool:
        return self.sent > self.computed

    def wants(self, ahead: bool) -> int:
        """The positions that it could compute now, or `ahead` of the token that is being drawn."""
        return len(self.tokens) - self.sent or (1 if ahead and self.sent + 1 < self.length else 0)

    def block_name(self, block_size: int, index: int) -> bytes:
        while (known := len(self.hashes)) <= index:
            parent = self.hashes[-1] if known else root_hash(self.request.cache_salt)
            tokens = self.tokens[known * block_size : (known + 1) * block_size]
            self.hashes.append(block_hash(parent, tokens))
        return self.hashes[index]

    def drafts(self, most: int, speculation: Speculation | None) -> list[int]:
        """Guesses at the next tokens. The last token of an answer is never computed."""
        request, generated = self.request, len(self.tokens) - len(self.request.prompt)
        most = min(most, request.sampling.max_tokens - generated - 1)
        if request.claim is not None:
            return request.claim[generated : min(generated + most, len(request.claim) - 1)]
        return self.drafter.propose(self.tokens, most, speculation) if speculation else []

    def advance(self, chunk: Chunk, outcome: Outcome) -> Update:
        scores, tokens = outcome.scores, self.tokens
        update = Update(self.request.id, [], [], self.cached or 0, offset=self.delivered)
        if (in_prompt := len(self.request.prompt) - 1 - self.next_scored) > 0:
            update.prompt_scores, scores = scores[:in_prompt], scores[in_prompt:]
        for score in scores:
            update.scores.append(score)
            tokens.append(token := score.token)
            # Most tokens cannot end an answer, and this is a step's hottest loop.
            if token in self._enders or len(tokens) >= self._safe_length:
                update.finish_reason = self._finish_reason(token)
                if update.finish_reason:
                    break
            if self.constraint:
                self.constraint.advance(token)
        taken = len(update.prompt_scores) + len(update.scores)
        self.next_scored, self.delivered = self.next_scored + taken, self.delivered + taken
        if self._skipped:
            self.delivered += len(self._skipped)
            update.prompt_scores, self._skipped = self._skipped + update.prompt_scores, []
        self.computed += chunk.count
        if drafts := len(chunk.drafts):
            # A right draft was computed with the token that was then drawn.
            right = max(len(update.scores) - 1, 0)
            # But a recurrent state has stayed before all drafts, so they are computed again.
            kept = chunk.recurrence is None or chunk.recurrence.writes[-1][0] == self.computed
            self.computed = self.sent = self.computed - drafts + right * kept
            self.drafter.record(drafts, right)
        if (failure := outcome.failure) and not update.finish_reason:
            update.finish_reason = "error"
            update.error = _CAUSES[failure.cause].format(failure.position)
            update.code = "overflow" if failure.cause == "overflow" else "nothing_to_draw"
            if self.constraint and self.constraint.error:
                update.error, update.code = self.constraint.error, "grammar"
        return update

    def _finish_reason(self, token: int) -> FinishReason | None:
        sampling, claim = self.request.sampling, self.request.claim
        generated = len(self.tokens) - len(self.request.prompt)
        if (token in self.siblings.stop_token_ids and not sampling.engine_stops) or (
            token in sampling.eos_token_ids and not sampling.ignore_eos
        ):
            return "stop"
        if generated >= sampling.max_tokens:
            return "length"
        if claim is not None and (generated >= len(claim) or token != claim[generated - 1]):
            return "abort"
        return None
