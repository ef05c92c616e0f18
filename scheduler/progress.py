"""How far one request has come."""

from collections.abc import Iterator

from lockstep.scheduler.block_pool import block_hash, root_hash
from lockstep.scheduler.messages import Failure, Outcome, Request, Update

_CAUSES = {
    "overflow": "the model's activations overflowed or were not finite at position {}",
    "nothing to draw": (
        "no token can follow position {}: the sampling parameters mask every token, "
        "or push a logit out of range"
    ),
}


class Progress:
    """A request has tokens known and tokens computed. It can run while the first are more."""

    __slots__ = ("blocks", "cached", "computed", "hashes", "next_scored", "request", "tokens")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.computed = 0
        self.blocks: list[int] = []
        self.hashes: list[bytes] = []
        self.cached: int | None = None  # tokens found in the prefix cache when it first ran
        # The first position whose logits are still wanted. No prefix hit may skip it.
        self.next_scored = len(self.tokens) - 1 if request.sampling.prompt_logprobs is None else 0

    def block_hashes(self, begin: int, end: int, block_size: int) -> Iterator[bytes]:
        for index in range(begin, end):
            while (known := len(self.hashes)) <= index:
                parent = self.hashes[-1] if known else root_hash(self.request.cache_salt)
                tokens = self.tokens[known * block_size : (known + 1) * block_size]
                self.hashes.append(block_hash(parent, tokens))
            yield self.hashes[index]

    def advance(self, count: int, outcome: Outcome) -> Update:
        self.computed += count
        sampling, prompt_length = self.request.sampling, len(self.request.prompt)
        update = Update(self.request.id, cached_tokens=self.cached or 0)
        for score in outcome.scores:
            self.next_scored += 1
            if self.next_scored < prompt_length:
                update.prompt_scores.append(score)
                continue
            update.scores.append(score)
            self.tokens.append(score.token)
            if score.token in sampling.stop_token_ids or (
                score.token in sampling.eos_token_ids and not sampling.ignore_eos
            ):
                update.finish_reason = "stop"
            elif len(self.tokens) - prompt_length >= sampling.max_tokens:
                update.finish_reason = "length"
        if outcome.failure:
            update.finish_reason, update.error = "error", _explain(outcome.failure)
        return update


def _explain(failure: Failure) -> str:
    return _CAUSES[failure.cause].format(failure.position)
