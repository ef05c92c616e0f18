"""A real driver and real ranks in threads: tensor parallelism without the wait for Ray."""

from concurrent.futures import ThreadPoolExecutor

import msgspec

from lockstep.cluster.replica.driver import Driver
from lockstep.cluster.replica.wire import Command
from lockstep.scheduler.messages import Request, Step
from lockstep.scheduler.scheduler import Limits
from lockstep.workers.collectives import Alone, SharedMemoryGroup, TorchGroup
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.model.families import read_config
from lockstep.workers.worker import Seat, Worker, WorkerSetup
from tests.bits import digest


class ThreadedRanks:
    def __init__(
        self,
        model,
        ranks=1,
        threads=1,
        gloo=False,
        spec=None,
        blocks=96,
        worker=Worker,
        eager=False,
        arithmetic=1,
    ):
        source = ModelSource.find(str(model))
        own_spec, length = read_config(source.json("config.json"))
        self.spec, self.blocks = spec or own_spec, blocks
        setup = WorkerSetup(source, self.spec, length, enforce_eager=eager, arithmetic=arithmetic)
        self._pool = ThreadPoolExecutor(ranks)
        if ranks > 1:
            address = TorchGroup.open("127.0.0.1") if gloo else SharedMemoryGroup.open(ranks)

        def start(rank):
            group = Alone()
            if ranks > 1 and gloo:
                group = TorchGroup(address, rank, ranks, "127.0.0.1")
            elif ranks > 1:
                group = SharedMemoryGroup(address, rank, ranks, spin=False)
            started = worker(setup, group, Seat(threads, ranks))
            started.allocate(blocks)
            return started

        self.workers = list(self._pool.map(start, range(ranks)))
        self.steps = []

    def _run(self, step):
        self.steps.append(step)
        sent = msgspec.msgpack.encode(step)

        def run(worker):
            try:
                return worker.run(msgspec.msgpack.decode(sent, type=Step))
            except BaseException:
                if isinstance(worker.decoder.group, SharedMemoryGroup):
                    worker.decoder.group.abandon()
                raise

        return list(self._pool.map(run, self.workers))

    def driver(self, budget=512, **limits):
        """A new one, with an empty prefix cache."""
        self.steps = []
        for worker in self.workers:
            worker.forget_requests()
        size = self.workers[0].readiness.block_size
        limits = {"blocks": self.blocks, "max_requests": 64} | limits
        hosts = [f"host-{rank}" for rank in range(len(self.workers))]
        return Driver(Limits(block_size=size, token_budget=budget, **limits), self._run, hosts)

    def updates(self, jobs, driver=None, **limits):
        """Each job is a prompt's ids and its `Sampling`. Returns each one's updates."""
        driver = driver or self.driver(**limits)
        driver.apply(Command([Request(i, list(p), s) for i, (p, s) in enumerate(jobs)]))
        updates = [[] for _ in jobs]
        while driver.busy:
            for update in driver.step().updates:
                updates[update.request].append(update)
        return updates

    def digests(self, jobs, **options):
        results = []
        for updates in self.updates(jobs, **options):
            assert updates[-1].error is None, updates[-1].error
            scores = [s for update in updates for s in update.prompt_scores + update.scores]
            results.append(digest([s.token for s in scores], [s.logprob for s in scores]))
        return results
