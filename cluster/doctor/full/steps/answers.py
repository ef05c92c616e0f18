"""Requests through a real worker and scheduler, with no engine around them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import msgspec
import numpy as np

from lockstep.cluster.doctor.cpu import cpu_name
from lockstep.kernels.checks.findings import Finding, digest_of, same_bits
from lockstep.scheduler.cache.kinds import pages_for
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Outcome, Request, Sampling, Score
from lockstep.scheduler.scheduler import Scheduler
from lockstep.workers.pipeline import Links
from lockstep.workers.worker import Worker, WorkerSetup

KV_CACHE_BYTES = 256 << 20


def _of_last_stage(worker: Worker, links: Links, own: list[Outcome]) -> list[Outcome]:
    backend, sent = worker.decoder.backend, msgspec.json.encode(own)
    size = int.from_bytes(links.from_last(backend, (len(sent) + -len(sent) % 4).to_bytes(4)))
    return msgspec.json.decode(
        links.from_last(backend, sent.ljust(size)[:size]), type=list[Outcome]
    )


class Answers:
    """Every rank of a group schedules alike, so each can run this for itself."""

    def __init__(
        self,
        worker: Worker,
        setup: WorkerSetup,
        lengths: Sequence[int],
        links: Links | None = None,
        **sampling: Any,
    ) -> None:
        """A made-up prompt of each length, all at once."""
        size, width = worker.readiness.block_size, setup.spec.vocab_size
        kinds, stages = worker.readiness.kinds, links.stages if links else 1
        worker.allocate(pages := len(lengths) * pages_for(kinds, size, setup.max_length))
        scheduler = Scheduler(
            Limits(pages, size, len(lengths), setup.token_budget, stages=stages, kinds=kinds)
        )
        self.prompts = [
            np.random.default_rng(nth).integers(1, width, length).tolist()
            for nth, length in enumerate(lengths)
        ]
        for nth, prompt in enumerate(self.prompts):
            scheduler.add(Request(nth, prompt, Sampling(nth, vocabulary=width, **sampling)))
        self.prompt_scores: list[list[Score]] = [[] for _ in lengths]
        self.scores: list[list[Score]] = [[] for _ in lengths]
        self.digests: list[int] = []  # what the rank check compares, besides the scores
        self.identity = worker.readiness.identity
        while step := scheduler.schedule():
            outcomes = worker.run(step).outcomes
            if links:
                outcomes = _of_last_stage(worker, links, outcomes)
            self.digests += [d for o in outcomes for d in (o.hidden_digest, o.logits_digest)]
            for update in scheduler.finish(step, outcomes):
                if update.error:
                    raise RuntimeError(f"request {update.request} failed: {update.error}")
                self.prompt_scores[update.request] += update.prompt_scores
                self.scores[update.request] += update.scores

    def numbers(self) -> list[float]:
        scores = [score for scores in self.prompt_scores + self.scores for score in scores]
        ranked = [(s.token, s.logprob, s.rank, *sum(s.alternatives, ())) for s in scores]
        return [number for numbers in ranked for number in numbers]


@contextmanager
def counting(owner: type, method: str) -> Iterator[Any]:
    with mock.patch.object(
        owner, method, autospec=True, side_effect=getattr(owner, method)
    ) as calls:
        yield calls
        calls.reset_mock()  # It holds the graphs, and they the weights.


def same_numbers(name: str, wanted: Sequence[float], *others: Sequence[float]) -> Finding:
    """Token ids and float32 logprobs, each of which a float64 holds exactly."""
    return same_bits(name, *((np.array(got, float), np.array(wanted, float)) for got in others))


def same_hash(gpu: Sequence[float], cpu: Sequence[float]) -> Finding:
    found = same_numbers("against the CPU", cpu, gpu)
    ours, theirs = (digest_of(np.array(numbers, float))[:16] for numbers in (gpu, cpu))
    detail = f"the GPU's hash is {ours}, and that of {cpu_name()} {theirs}; {found.detail}"
    return Finding(found.name, found.passed, detail)


def same_identity(*ranks: Answers) -> Finding:
    """A deployment refuses a rank whose identity is not that of the others."""
    identities = {rank.identity for rank in ranks}
    return Finding("identities", len(identities) == 1, f"{len(identities)} in {len(ranks)} ranks")
