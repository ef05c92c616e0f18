"""The engine's side: the real recovery, its clients, and the checks on all that they see."""

import random
from collections import Counter
from dataclasses import dataclass, field

from lockstep.cluster.fleet import events
from lockstep.cluster.fleet.groups import first_order
from lockstep.cluster.fleet.recovery import Recovery
from lockstep.cluster.fleet.router import Router
from lockstep.cluster.kinds import kinds_of
from lockstep.cluster.replica.recompute import standard_check
from lockstep.cluster.settings import Settings
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Holding, Request, Sampling, Staged
from tests.cluster.simulator import model
from tests.cluster.simulator.cluster import START_SECONDS, Cluster, Kind, Machine

_MADE_UP = ("limits", "least_ranks", "step_seconds")


@dataclass
class Client:
    name: str
    expected: list
    poisoned: bool
    received: int = 0
    outside_crashes: int = 0  # since it last advanced
    errors: list = field(default_factory=list)


def _kinds(settings, usual):
    settings = {"device": "cpu", "heartbeat_timeout": 2.0, "step_timeout": 3.0} | settings
    kinds = []
    for entry in settings.pop("replicas", [{"count": settings.get("data_parallel_size", 1)}]):
        made_up = usual | {name: entry[name] for name in _MADE_UP if name in entry}
        declared = {name: value for name, value in entry.items() if name not in _MADE_UP}
        declared["max_num_batched_tokens"] = made_up["limits"].token_budget
        [kind] = kinds_of(Settings(**settings, replicas=[declared]))
        kinds += [Kind(kind, **made_up)] * kind.data_parallel_size
    return kinds


class Engine(Cluster):
    def __init__(self, machines, seed=0, least_ranks=1, limits=None, can_join=True, **settings):
        """`machines` is a list, or how many there are with one slot each.

        An entry of `replicas` may also have its own `limits`, `least_ranks` and `step_seconds`.
        """
        if isinstance(machines, int):
            machines = [Machine(str(number)) for number in range(machines)]
        limits = limits or Limits(pages=400, block_size=4, max_requests=32, token_budget=256)
        kinds = _kinds(settings, {"limits": limits, "least_ranks": least_ranks})
        super().__init__(random.Random(seed), kinds, machines)
        declared = [kind.settings for kind in kinds]
        self.router, standard = Router(len(kinds)), standard_check(model.TOKENS, 64, declared)
        self.recovery = Recovery(declared, self.router, standard, START_SECONDS, can_join)
        self.clients, self.failed, self.finished = {}, [], 0
        self.log, self.history, self.batches, self.counts = [], [], [], Counter()
        self.error = None
        for replica, kind in enumerate(declared):
            self.start(replica, first_order(kind, standard))
        self._tick()

    def count(self, fault):
        self.counts[fault] += 1

    def _tick(self):
        self.handle(events.Tick())
        self.later(1.0, self._tick)

    def run_until(self, condition, seconds=600):
        deadline = self.now + seconds
        while not self.error and not condition():
            assert self.now < deadline, f"still waiting after {seconds} s"
            self.advance()

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, seconds + 2)

    def finish(self, seconds=600):
        self.run_until(lambda: not self.clients, seconds)

    def status(self):
        return self.recovery.status()

    def avoided(self):
        return {host.node: host.code for host in self.status().avoided}

    def submit(self, prompt, max_tokens=10, samples=1, **sampling):
        group = next(self.numbers)
        for seed in range(samples):
            settings = Sampling(seed, max_tokens, model.TOKENS, **sampling)
            request = Request(next(self.numbers), prompt, settings, group=group)
            poisoned = any(token in model.POISONS for token in prompt)
            self.clients[request.id] = Client(
                f"r{group}", model.undisturbed(request, self.weights), poisoned
            )
            self.router.submit(request, f"r{group}")
        self.handle(events.Submitted())
        return f"r{group}"

    def abort(self, request):
        del self.clients[request]
        self.router.abort(request)
        self.handle(events.Submitted())

    def update_weights(self):
        for request in list(self.clients):
            self.abort(request)
        self.weights, holding = self.weights + 1, self.router.holding
        staged = Staged(str(self.weights), "", ())
        self.router.hold(Holding(holding.number + 1, staged, holding.asleep))
        self.handle(events.Updated())

    def set_asleep(self, asleep):
        """Requests are kept."""
        self.router.pause()
        self.handle(events.Submitted())
        self.router.paused, holding = False, self.router.holding
        self.router.hold(Holding(holding.number + 1, holding.staged, asleep))
        self.handle(events.Submitted())

    def on_step(self, group, step):
        self.batches.append(len(step.chunks))

    def handle(self, event):
        if not isinstance(event, events.Tick | events.Submitted | events.Reported):
            self.history.append((self.now, event))
        for action in self.recovery.handle(event, self.now):
            assert not self.error, "an action after giving up"
            match action:
                case events.Deliver(updates):
                    for update in updates:
                        self._take(update)
                case events.Send(replica, command):
                    self.serving[replica].command(command)
                case events.Start(replica, order):
                    self.start(replica, order)
                case events.Serve(replica, group):
                    self.serve(replica, group)
                case events.Stop(replica, group, diagnose):
                    self.stop(replica, group, diagnose)
                case events.Scout(replica, ranks, avoid):
                    self.scout(replica, ranks, avoid)
                case events.Log(text):
                    self.log.append(text)
                    self.history.append((self.now, text))
                case events.GiveUp(error):
                    assert str(error), "it gave up without a reason"
                    self.error = error

    def _take(self, update):
        assert update.request in self.clients, "an update for a request that has ended"
        client, scores = self.clients[update.request], update.prompt_scores + update.scores
        start, client.received = client.received, client.received + len(scores)
        assert update.offset == start, "an update was lost or repeated"
        assert scores == client.expected[start : client.received], "a wrong token was delivered"
        client.outside_crashes = 0
        if update.error:
            assert client.poisoned, "a sound request was blamed"
            assert update.code == "crashed_ranks" and "10.0.0" not in update.error
            self.failed.append(client.name)
        elif update.finish_reason:
            assert client.received == len(client.expected), "an answer was cut short"
            self.finished += 1
        if update.finish_reason:
            del self.clients[update.request]
