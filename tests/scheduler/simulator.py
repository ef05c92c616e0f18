"""Drives the real scheduler with a made-up model that can only be right if the blocks are.

A slot of its cache holds a hash of the whole prefix, and each row reads every earlier slot through
the block table, as attention does. A run replays from its seed.
"""

import random

from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.messages import Failure, Outcome, Request, Sampling, Score
from lockstep.scheduler.scheduler import Limits, Scheduler

EOS, TOKENS = 0, 4
POISON = 9  # A prompt token that overflows, and spoils its slot.


def slot(earlier, token):
    return hash((*earlier, token))


def predict(slots, seed):
    value = hash((*slots, seed))
    # Mostly one token, so that drafts are often right.
    return (value % TOKENS if value % 5 < 2 else 1), float(value % 1000)


def alone(request):
    """Its prompt scores, its tokens and why it ends."""
    sampling, tokens, slots, prompt_scores = request.sampling, list(request.prompt), [], []
    while True:
        if tokens[len(slots)] == POISON:
            return prompt_scores, [], "error"
        slots.append(slot(slots, tokens[len(slots)]))
        token, logprob = predict(slots, sampling.seed)
        if len(slots) < len(request.prompt):
            prompt_scores += [logprob] if sampling.prompt_logprobs is not None else []
            continue
        tokens.append(token)
        output = tokens[len(request.prompt) :]
        if token == EOS and not sampling.ignore_eos:
            return prompt_scores, output, "stop"
        if len(output) == sampling.max_tokens:
            return prompt_scores, output, "length"


class FakeRank:
    def __init__(self, limits):
        self.size, self.requests = limits.block_size, {}
        self.cache = [["stale"] * limits.block_size for _ in range(limits.blocks)]

    def run(self, step):
        for request in step.dropped:
            del self.requests[request]
        for admission in step.admitted:
            assert admission.request not in self.requests
            self.requests[admission.request] = admission, list(admission.tokens), []
        return [self.compute(chunk) for chunk in step.chunks]

    def compute(self, chunk):
        admission, tokens, blocks = self.requests[chunk.request]
        blocks += chunk.new_blocks
        guessed, known, outcome = tokens + chunk.drafts, len(tokens), Outcome([])
        slots = [self.cache[blocks[p // self.size]][p % self.size] for p in range(chunk.start)]
        end, going = chunk.start + chunk.count, True
        for position in range(chunk.start, end):
            poisoned = guessed[position] == POISON
            slots.append("spoilt" if poisoned else slot(slots, guessed[position]))
            self.cache[blocks[position // self.size]][position % self.size] = slots[-1]
            if going and poisoned:
                outcome.failure, going = Failure(position, "overflow"), False
            if going and position >= end - chunk.scored:
                token, logprob = predict(slots, admission.sampling.seed)
                if position + 1 >= known:
                    tokens.append(token)
                    going = guessed[position + 1 : position + 2] == [token]
                outcome.scores.append(Score(tokens[position + 1], logprob))
        return outcome


def random_request(rng, number, prefixes):
    prompt = rng.choice(prefixes)[: rng.randint(1, 24)]
    prompt = prompt + rng.choices(range(TOKENS), k=rng.choice([0, 0, 1, 5]))
    sampling = Sampling(
        rng.randrange(3),
        rng.randint(1, 14),
        TOKENS,
        eos_token_ids=(EOS,),
        ignore_eos=rng.random() < 0.5,
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )
    return Request(number, prompt, sampling, rng.choice(["", "", "salt"]))


def simulate(seed, scheduler_type=Scheduler):
    """Returns how many preemptions, prefix hits and right drafts the run had."""
    rng = random.Random(seed)
    size = rng.choice([1, 2, 4])
    limits = Limits(
        blocks=rng.randint(10, 70) // size,
        block_size=size,
        max_requests=rng.randint(1, 6),
        token_budget=rng.choice([1, 2, 7, 64]),
        chunked_prefill=rng.random() < 0.8,
        prefix_caching=rng.random() < 0.8,
        speculation=rng.choice([None, Speculation(prompt_lookup_min=1)]),
    )
    scheduler, rank = scheduler_type(limits), FakeRank(limits)
    prefixes = [rng.choices([*range(TOKENS)] * 20 + [POISON], k=24) for _ in range(2)]
    arriving = [random_request(rng, number, prefixes) for number in range(rng.randint(1, 10))][::-1]
    live, hits, right_drafts = {}, 0, 0

    while arriving or live:
        while arriving and rng.random() < 0.5:
            request = arriving.pop()
            if not limits.refusal(len(request.prompt), request.sampling.max_tokens):
                scheduler.add(request)
                live[request.id] = request, [], []
        if live and rng.random() < 0.02:
            scheduler.abort(aborted := rng.choice(list(live)))
            del live[aborted]
        if rng.random() < 0.01:
            scheduler.pool.forget_prefixes()
        if (step := scheduler.schedule()) is None:
            assert not live, "a request was lost"
            continue

        assert step.chunks and step.chunks[0].request == min(live), "the oldest did not advance"
        assert len(step.chunks) <= limits.max_requests
        assert (
            not limits.chunked_prefill or sum(c.count for c in step.chunks) <= limits.token_budget
        )
        for update in scheduler.finish(step, rank.run(step)):
            request, prompt_scores, output = live[update.request]
            prompt_scores += [score.logprob for score in update.prompt_scores]
            output += [score.token for score in update.scores]
            right_drafts += max(0, len(update.scores) - 1)
            if update.finish_reason:
                assert (prompt_scores, output, update.finish_reason) == alone(request)
                hits += update.cached_tokens > 0
                del live[update.request]

    assert len(scheduler) == 0
    taken = sorted(scheduler.pool.take() for _ in range(scheduler.pool.available))
    assert taken == list(range(limits.blocks)), "a block leaked"
    return scheduler.preemptions, hits, right_drafts
