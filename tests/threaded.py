"""A real driver and real ranks in threads: tensor parallelism without the wait for Ray."""

from concurrent.futures import ThreadPoolExecutor

import msgspec

from lockstep.cluster.in_process import OwnRank
from lockstep.cluster.replica.driver import Driver
from lockstep.cluster.replica.wire import Command
from lockstep.scheduler.cache.kinds import pages_of_block, pages_of_state
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Request, Step
from lockstep.workers.collectives import Alone, SharedMemoryGroup, TorchGroup
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.model.families import read_config
from lockstep.workers.model.quantisation import with_setting
from lockstep.workers.model.sharding import stage_layers
from lockstep.workers.pipeline import Links
from lockstep.workers.worker import Seat, Worker, WorkerSetup
from tests.bits import digest

HOST = "127.0.0.1"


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
        stages=1,
        expert_parallel=False,
        quantization=None,
        states=24,
    ):
        """`stages` is a number, or each one's count of layers. Each has `ranks` ranks."""
        source = ModelSource.find(str(model))
        own_spec, length = read_config(config := source.config())
        own_spec = with_setting(own_spec, config, quantization)
        self.spec = spec or own_spec
        if isinstance(stages, int):
            stages = map(len, stage_layers(self.spec, stages))
        counts = tuple(stages)
        self.stages, total = len(counts), len(counts) * ranks
        setup = WorkerSetup(
            source,
            self.spec,
            length,
            enforce_eager=eager,
            arithmetic=arithmetic,
            stage_layers=counts if len(counts) > 1 else None,
            expert_parallel=expert_parallel,
        )
        rendezvous = (
            (lambda: TorchGroup.open(HOST)) if gloo else lambda: SharedMemoryGroup.open(ranks)
        )
        addresses = [rendezvous() for _ in counts if ranks > 1]
        onward = [TorchGroup.open(HOST) for _ in range(total - ranks)]

        def start(at):
            (stage, rank), group = divmod(at, ranks), Alone()
            if ranks > 1 and gloo:
                group = TorchGroup(addresses[stage], rank, ranks, HOST)
            elif ranks > 1:
                group = SharedMemoryGroup(addresses[stage], rank, ranks, spin=False)
            before = TorchGroup(onward[at - ranks], 1, 2, HOST) if stage else None
            after = TorchGroup(onward[at], 0, 2, HOST) if at < len(onward) else None
            links = Links(stage, self.stages, before, after)
            started = worker(setup, group, Seat(threads, total), links)
            kinds = started.readiness.kinds
            self.pages = blocks * pages_of_block(kinds) + states * pages_of_state(kinds)
            started.allocate(self.pages)
            return started

        self._threads = [ThreadPoolExecutor(1) for _ in range(total)]
        starts = [thread.submit(start, at) for at, thread in enumerate(self._threads)]
        self.workers = [started.result() for started in starts]
        self.steps, self.most_in_flight, self._own = [], 0, []

    def each(self, call):
        """Begin `call(rank, worker)` in each rank's thread, after all that it was given before."""

        def run(rank, worker):
            try:
                return call(rank, worker)
            except BaseException:
                if isinstance(worker.decoder.group, SharedMemoryGroup):
                    worker.decoder.group.abandon()
                raise

        each = enumerate(zip(self._threads, self.workers, strict=True))
        return [thread.submit(run, rank, worker) for rank, (thread, worker) in each]

    def send(self, step):
        self.steps.append(step)
        sent = msgspec.msgpack.encode(step)
        self._begun += self.each(
            lambda rank, _: self._own[rank].send(msgspec.msgpack.decode(sent, type=Step))
        )

    def receive(self, in_flight):
        self.most_in_flight = max(self.most_in_flight, len(in_flight))
        while self._begun:
            self._begun.pop(0).result()
        return [own.result()[0] for own in self.each(lambda rank, _: self._own[rank].receive([]))]

    def hold(self, holding):
        return [own.result() for own in self.each(lambda _, worker: worker.hold(holding))]

    def driver(self, budget=512, **limits):
        """A new one, with an empty prefix cache."""
        self.steps, self.most_in_flight, self._begun = [], 0, []
        for forgotten in self.each(lambda _, worker: worker.forget_requests()):
            forgotten.result()
        self._own = [OwnRank(worker) for worker in self.workers]
        size = self.workers[0].readiness.block_size
        limits = {"pages": self.pages, "max_requests": 64, "stages": self.stages} | limits
        limits["kinds"] = self.workers[0].readiness.kinds
        hosts = [f"host-{rank}" for rank in range(len(self.workers))]
        return Driver(Limits(block_size=size, token_budget=budget, **limits), self, hosts)

    def updates(self, jobs, driver=None, **limits):
        """Each job is a prompt's ids and its `Sampling`. Returns each one's updates."""
        driver = driver or self.driver(**limits)
        driver.apply(Command([Request(i, list(p), s) for i, (p, s) in enumerate(jobs)]))
        updates = [[] for _ in jobs]
        while driver.busy:
            for update in driver.step().updates:
                update.prefill_seconds = 0.0
                updates[update.request].append(update)
        return updates

    def digests(self, jobs, **options):
        results = []
        for updates in self.updates(jobs, **options):
            assert updates[-1].error is None, updates[-1].error
            scores = [s for update in updates for s in update.prompt_scores + update.scores]
            results.append(digest([s.token for s in scores], [s.logprob for s in scores]))
        return results
