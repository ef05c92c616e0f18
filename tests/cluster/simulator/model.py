"""A made-up model whose answers are right only if blocks, chunks and failover all are."""

from lockstep.scheduler.messages import Outcome, Reply, Score

TOKENS, LAYERS = 4, 12
CRASH, HANG, CRASH_DRIVER = POISONS = 7, 8, 9  # prompt tokens that do so when they are reached


def predict(state, seed):
    value = hash((state, seed))
    # Mostly one token, so that drafts are often right.
    return (value % TOKENS if value % 5 < 2 else 1), float(value % 1000)


def undisturbed(request, weights=0):
    """Every score that the request gets, the prompt's first."""
    sampling, prompt, state, scores = request.sampling, request.prompt, weights, []
    for position in range(len(prompt) + sampling.max_tokens - 1):
        state = hash((state, prompt[position] if position < len(prompt) else scores[-1].token))
        token, logprob = predict(state, sampling.seed)
        if position + 1 >= len(prompt):
            scores.append(Score(token, logprob))
        elif sampling.prompt_logprobs is not None:
            scores.append(Score(prompt[position + 1], predict(state, 0)[1]))
    return scores


class Poisoned(Exception):
    pass


class Ranks:
    """What every sound rank of a group computes. A slot of the cache hashes the whole prefix."""

    def __init__(self, limits, device, weights=0):
        self.weights = weights  # None while asleep
        self.size, self.requests = limits.block_size, {}
        self.budget, self.salt = limits.token_budget, len(device)
        self.cache = [[-1] * limits.block_size for _ in range(limits.pages)]

    def run(self, step):
        assert sum(chunk.count for chunk in step.chunks) <= self.budget, "a step is too large"
        assert self.weights is not None, "a step for ranks that sleep"
        for request in step.dropped:
            del self.requests[request]
        for admission in step.admitted:
            assert admission.request not in self.requests and not admission.shared
            self.requests[admission.request] = admission, list(admission.tokens), []
        return Reply(step.number, [self._compute(chunk) for chunk in step.chunks])

    def _compute(self, chunk):
        admission, tokens, blocks = self.requests[chunk.request]
        blocks += chunk.new_pages
        guessed, known, scores = tokens + chunk.drafts, len(tokens), []
        end, going, size = chunk.start + chunk.count, True, self.size
        block, slot = divmod(chunk.start - 1, size)
        state = self.cache[blocks[block]][slot] if chunk.start else self.weights
        for position in range(chunk.start, end):
            if guessed[position] in POISONS and position < known:
                raise Poisoned(guessed[position])
            state = hash((state, guessed[position]))
            self.cache[blocks[position // size]][position % size] = state
            if going and position >= end - chunk.scored:
                token, logprob = predict(state, admission.sampling.seed)
                if position + 1 >= known:
                    tokens.append(token)
                    going = guessed[position + 1 : position + 2] == [token]
                else:
                    logprob = predict(state, 0)[1]
                scores.append(Score(tokens[position + 1], logprob))
        # As in the real model, the digest depends on the chunk's bounds and on the device.
        return Outcome(scores, hidden_digest=hash((state, chunk.count, self.salt)) % (1 << 63))


def handed_on(outcome, border):
    """What a stage that ends there makes of the chunk."""
    return Outcome([], hidden_digest=hash((outcome.hidden_digest, border)) % (1 << 63))


def spoilt(outcome, noise):
    """With other tokens, so that it shows if it ever gets out."""
    scores = [Score((score.token + 1) % TOKENS, score.logprob) for score in outcome.scores]
    return Outcome(scores, hidden_digest=hash((outcome.hidden_digest, noise)) % (1 << 63))
