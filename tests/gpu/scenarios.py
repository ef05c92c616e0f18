"""Checks meant for a real GPU. The stand-in runs them too, at small sizes, so they stay runnable.

Each is a generator for `doctor.in_processes`, and needs no Ray, ZMQ or compiled extension.
"""

import numpy as np

from lockstep.kernels.checks.findings import same_bits
from lockstep.scheduler.messages import Request, Sampling
from lockstep.scheduler.scheduler import Limits, Scheduler
from lockstep.workers.worker import Worker


def collectives_in_a_graph(place):
    backend, group = place.backend(), place.join()
    rows = group.size**2 + 1
    given = backend.upload(np.zeros((rows, 48), np.int64))

    def work():
        scattered = group.gather_rows(group.reduce_scatter(given), rows)
        group.all_reduce(given)
        return scattered, group.all_gather(given)

    work()
    replay, (scattered, gathered) = backend.gpu.capture(work, backend.gpu.graph_pool())
    for turn in range(3):
        parts = np.random.default_rng(turn).integers(-(1 << 58), 1 << 58, (group.size, rows, 48))
        given.copy_(backend.upload(parts[group.rank]))
        replay()
        results = backend.download(scattered), *backend.download(gathered)
        yield same_bits(f"replay {turn}", *((got, parts.sum(0)) for got in results))


def answers(place, setup, lengths, tokens):
    """The same requests all at once, and then singly in small chunks. Each rank schedules alike."""
    worker = Worker(setup, place.join(), place.seat())
    worker.allocate(blocks := len(lengths) * -(-setup.max_length // 64))
    yield worker.decoder.backend.one_tile
    for requests, budget in ((len(lengths), setup.token_budget), (1, max(lengths) // 3 + 1)):
        worker.forget_requests()
        scheduler, results = Scheduler(Limits(blocks, 64, requests, budget)), [[] for _ in lengths]
        for nth, length in enumerate(lengths):
            prompt = np.random.default_rng(nth).integers(setup.spec.vocab_size, size=length)
            sampling = Sampling(nth, tokens, setup.spec.vocab_size, top_p=0.9, logprobs=2)
            scheduler.add(Request(nth, prompt.tolist(), sampling))
        while scheduler:
            step = scheduler.schedule()
            for update in scheduler.finish(step, worker.run(step).outcomes):
                assert update.error is None, update.error
                results[update.request] += [
                    (s.token, s.logprob.hex(), s.rank) for s in update.scores
                ]
        assert [len(result) for result in results] == [tokens] * len(lengths)
        yield results
