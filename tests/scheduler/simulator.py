"""Drives the real scheduler with a made-up model that can only be right if the pages are.

A slot of its cache holds a hash of the whole prefix, as does a recurrent state. A chunk reads all
that each kind of layer would, and fails unless it finds its own. A run replays from its seed.
"""

import random
from collections import deque

from lockstep.scheduler.cache.kinds import Kind, pages_of_block, pages_of_state
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Failure, Outcome, Request, Sampling, Score
from lockstep.scheduler.scheduler import Scheduler

EOS, TOKENS = 0, 4
POISON = 9  # A prompt token that overflows.


def slot(earlier, token):
    return hash((*earlier, token))


def predict(slots, seed):
    value = hash((*slots, seed))
    # Mostly one token, so that drafts are often right.
    return (value % TOKENS if value % 5 < 2 else 1), float(value % 1000)


def prompt_score(slots, token, sampling):
    return float(hash((*slots, token, sampling.prompt_logprobs)) % 1000)


def alone(request):
    """Its prompt scores, its tokens and why it ends."""
    sampling, tokens, slots, prompt_scores = request.sampling, list(request.prompt), [], []
    while True:
        if tokens[len(slots)] == POISON:
            return prompt_scores, [], "error"
        slots.append(slot(slots, tokens[len(slots)]))
        token, _ = predict(slots, sampling.seed)
        if len(slots) < len(request.prompt):
            if sampling.prompt_logprobs is not None:
                prompt_scores.append(prompt_score(slots, tokens[len(slots)], sampling))
            continue
        tokens.append(token)
        output = tokens[len(request.prompt) :]
        if token == EOS and not sampling.ignore_eos:
            return prompt_scores, output, "stop"
        if len(output) == sampling.max_tokens:
            return prompt_scores, output, "length"


class CountingGrammar:
    """Its masks allow everything, and say after how many tokens they hold."""

    error, tokens = None, 0

    def ready(self):
        return True

    def masks(self, drafts):
        return [bytes([self.tokens + nth]) for nth in range(len(drafts[:2]) + 1)]

    def advance(self, token):
        self.tokens += 1


class FakeRank:
    def __init__(self, limits):
        self.size, self.requests = limits.block_size, {}
        self.kinds = [
            kind for kind in limits.kinds if not kind.recurrent for _ in range(kind.pages)
        ]
        self.state_pages = pages_of_state(limits.kinds)
        self.cache = [["stale"] * limits.block_size for _ in range(limits.pages)]

    def run(self, step):
        for request in step.dropped:
            del self.requests[request]
        for admission in step.admitted:
            assert admission.request not in self.requests
            self.requests[admission.request] = admission, list(admission.tokens), [], []
        outcomes, self.touched, written = [], set(), set()
        for chunk in step.chunks:
            self.read, self.written = set(), set()
            outcomes.append(self.compute(chunk))
            assert not (self.written & self.touched or self.read & written), "two chunks race"
            self.touched |= self.read | self.written
            written |= self.written
        return outcomes

    def use_blocks(self, chunk, pages, slots):
        """`slots` is what belongs at each position."""
        for nth, kind in enumerate(self.kinds):
            first = max(chunk.start + 1 - kind.window, 0) if kind.window else 0
            for position in range(first, len(slots)):
                block, within = divmod(position, self.size)
                page = pages[block * len(self.kinds) + nth]
                if position >= chunk.start:
                    self.cache[page][within] = nth, slots[position]
                (self.written if position >= chunk.start else self.read).add(page)
                assert self.cache[page][within] == (nth, slots[position]), "another's keys"

    def use_state(self, chunk, slots):
        plan, pages = chunk.recurrence, range(self.state_pages)
        found = [self.cache[page][0] for page in plan.source]
        assert found == [("state", n, slots[chunk.start - 1]) for n in pages if chunk.start]
        self.read.update(plan.source)
        assert len(dict(plan.writes)) == len(plan.writes), "a row is written twice"
        assert all(own != plan.source for _, own in plan.writes[:-1])
        for end, own in plan.writes:
            assert chunk.start < end <= len(slots)
            self.written.update(own)
            for nth, page in zip(pages, own, strict=True):
                self.cache[page] = [("state", nth, slots[end - 1])] * self.size

    def compute(self, chunk):
        admission, tokens, pages, slots = self.requests[chunk.request]
        pages += chunk.new_pages
        tokens += [0] * (chunk.start == len(tokens))  # It was to be fed a draw that failed.
        assert chunk.token in (None, tokens[chunk.start])
        guessed, known, outcome = tokens + chunk.drafts, len(tokens), Outcome([])
        end, going = chunk.start + chunk.count, True
        del slots[chunk.start :]
        for token in guessed[len(slots) : end]:
            slots.append(slot(slots, token))
        self.use_blocks(chunk, pages, slots)
        if self.state_pages:
            self.use_state(chunk, slots)
        for position in range(chunk.start, end):
            if going and guessed[position] == POISON:
                outcome.failure, going = Failure(position, "overflow"), False
            if going and position >= end - chunk.scored:
                token, logprob = predict(slots[: position + 1], admission.sampling.seed)
                if position + 1 >= known:
                    if chunk.masks:
                        drawn = len(tokens) - admission.prompt_length
                        assert chunk.masks[position + 1 - known] == bytes([drawn]), "a stale mask"
                    tokens.append(token)
                    going = guessed[position + 1 : position + 2] == [token]
                else:
                    following = tokens[position + 1]
                    logprob = prompt_score(slots[: position + 1], following, admission.sampling)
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
        prompt_logprobs=rng.choice([None, None, None, 0, 0, 1]),
    )
    return Request(number, prompt, sampling, rng.choice(["", "", "salt"]))


def random_kinds(rng):
    """A third of the models have only full attention."""
    recurrent = Kind(rng.randint(1, 3), recurrent=True)
    window, full = Kind(rng.randint(1, 2), rng.randint(2, 9)), Kind(rng.randint(1, 2))
    mixed = [(window,), (window, full), (recurrent, full), (recurrent, full)]
    return rng.choice([*mixed, (recurrent, window, full), (window, Kind(1, 12)), *[(full,)] * 3])


def simulate(seed, scheduler_type=Scheduler):
    """Returns the events that the run had, each with every kind of cache that its model has."""
    rng = random.Random(seed)
    size = rng.choice([1, 2, 4])
    kinds = random_kinds(rng)
    states = pages_of_state(kinds) * rng.randint(2, 9)
    limits = Limits(
        pages=rng.randint(10, 70) // size * pages_of_block(kinds) + states,
        kinds=kinds,
        block_size=size,
        max_requests=rng.randint(1, 6),
        token_budget=rng.choice([1, 2, 7, 64]),
        chunked_prefill=rng.random() < 0.8,
        prefix_caching=rng.random() < 0.8,
        speculation=rng.choice([None, Speculation(prompt_lookup_min=1)]),
        stages=rng.choice([1, 1, 1, 2, 4]),
        ahead=rng.random() < 0.6,
        full_rows=rng.choice([None, 1, 3]),
    )
    scheduler, rank = scheduler_type(limits), FakeRank(limits)
    prefixes = [rng.choices([*range(TOKENS)] * 20 + [POISON], k=24) for _ in range(2)]
    arriving = [random_request(rng, number, prefixes) for number in range(rng.randint(1, 10))][::-1]
    live, flights = {}, deque()
    hits = right_drafts = fed = wasted = full = 0

    while arriving or live or flights:
        while arriving and rng.random() < 0.5:
            request = arriving.pop()
            if not limits.refusal(len(request.prompt), request.sampling.max_tokens):
                scheduler.add(request, CountingGrammar() if rng.random() < 0.1 else None)
                live[request.id] = request, [], []
        if live and rng.random() < 0.02:
            scheduler.abort(aborted := rng.choice(list(live)))
            del live[aborted]
        if rng.random() < 0.01:
            scheduler.forget_prefixes()
        while step := scheduler.schedule():
            flying = {c.request for s, _ in flights for c in s.chunks if scheduler.counts(s, c)}
            assert min(live) in {*flying, step.chunks[0].request}, "the oldest did not advance"
            assert len(step.chunks) <= limits.max_requests
            rows = sum(chunk.count for chunk in step.chunks)
            assert not limits.chunked_prefill or rows <= max(
                limits.token_budget // limits.stages, 1
            )
            for chunk in step.chunks:
                request, _, output = live[chunk.request]
                assert chunk.start + chunk.count < len(request.prompt) + request.sampling.max_tokens
                if chunk.start >= len(request.prompt) + len(output):
                    assert limits.ahead and limits.stages == 1 and chunk.count == 1
                    assert not any(c.drafts for s, _ in flights for c in s.chunks)
                    fed += 1
            # The rank is as far ahead as it can be, and overwrites pages at once.
            flights.append((step, rank.run(step)))
            assert rank.touched <= scheduler.pool._holders.keys(), "a page is used once it is free"
        assert len(flights) <= limits.steps_in_flight
        if not flights:
            assert not live, "a request was lost"
            continue

        full += len(flights) > limits.stages > 1
        step, outcomes = flights.popleft()
        wasted += sum(not scheduler.counts(step, chunk) for chunk in step.chunks)
        for update in scheduler.finish(step, outcomes):
            request, prompt_scores, output = live[update.request]
            prompt_scores += [score.logprob for score in update.prompt_scores]
            output += [score.token for score in update.scores]
            right_drafts += max(0, len(update.scores) - 1)
            if update.finish_reason:
                assert (prompt_scores, output, update.finish_reason) == alone(request)
                hits += update.cached_tokens > 0
                del live[update.request]

    assert len(scheduler) == 0
    taken = sorted(scheduler.pool.take(scheduler.pool.available))
    assert taken == list(range(limits.pages)), "a page leaked"
    seen = {"preemptions": scheduler.preemptions, "hits": hits, "right drafts": right_drafts}
    seen |= {"fed tokens": fed, "chunks that came to nothing": wasted, "full pipelines": full}
    names = {"states" if kind.recurrent else "windows" if kind.window else "all" for kind in kinds}
    return {(name, what) for name in names for what, count in seen.items() if count}
