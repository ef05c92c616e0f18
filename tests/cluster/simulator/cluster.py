"""Hosts, processes and a clock, in place of Ray and ZMQ. The drivers are the real ones."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from lockstep.cluster.fleet import events
from lockstep.cluster.kinds import shapes, size_of
from lockstep.cluster.replica.blueprint import Endpoint, Host, Profile
from lockstep.cluster.replica.driver import Driver
from lockstep.cluster.replica.launch import Diagnosis, Launched, StartFailure
from lockstep.cluster.replica.rank_check import answer_of
from lockstep.cluster.replica.recompute import recompute
from lockstep.cluster.replica.reporter import Reporter
from lockstep.cluster.replica.wire import Command, Fault, Faulted
from lockstep.cluster.settings import Settings
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Reply
from lockstep.scheduler.sharing import thinned
from tests.cluster.simulator import model

STEP_SECONDS, START_SECONDS = 0.5, 1.0
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Command).decode


@dataclass(eq=False)
class Machine:
    node: str
    slots: int = 1  # for each of its devices
    devices: tuple = ("cpu",)
    up: bool = True
    error_rate: float = 0.0  # of its steps
    errors_spread: bool = False  # as one in the residual does, to the other ranks' results
    errs_alike: bool = False  # Each of its ranks makes the same error.
    crashes: bool = False  # in every step, though not in the small check at start
    start_code: str | None = None  # how every start fails here
    failing_devices: tuple = ("cpu", "cuda")  # on which it does
    fails_in_company: bool = False  # Starts fail only beside other hosts, as on a bad network.
    errors: int = 0
    starts: int = 0

    @property
    def host(self):
        return Host(self.node, self.node, f"10.0.0.{self.node}", 0, 1, "")


@dataclass
class Kind:
    """What a replica is declared as, and what comes of that."""

    settings: Settings
    limits: Limits
    least_ranks: int = 1
    step_seconds: float = STEP_SECONDS


class Group:
    def __init__(self, cluster, replica, machines, weights):
        self.cluster, self.replica, self.machines = cluster, replica, machines
        self.id, self.kind = f"group {next(cluster.numbers)}", cluster.kinds[replica]
        self.settings = self.kind.settings
        stages = shapes(self.settings)[len(machines)]
        self.limits, self.width = replace(self.kind.limits, stages=stages), len(machines) // stages
        self.borders = [model.LAYERS * stage // stages for stage in range(1, stages)]
        self.ranks = model.Ranks(self.limits, self.settings.device, weights)
        names = [str(machine.host) for machine in machines]
        self.driver = Driver(self.limits, self, names)
        self.answered = deque()
        self.reporter = Reporter(self.driver, names[0], self._send)
        self.inbox, self.outbox = deque(), deque()
        self.serving = self.stepping = self.broken = self.died = False
        self.start_failure = self.rank_fault = None
        self.crashed_by_chance = self.misloads = False
        self.next_fault = None  # what befalls its next step, or its next report
        self._delay = 0.0

    def replies(self, reply):
        """Each rank's reply, given the right one. A stage's error reaches all of the next alike."""
        replies, inherited, received = [], 0, 0
        for stage, border in enumerate([*self.borders, None]):
            noises = self._noises(self.machines[stage * self.width :][: self.width])
            right = (
                [model.handed_on(o, border) for o in reply.outcomes] if border else reply.outcomes
            )
            noises = [hash((noise, inherited)) if inherited else noise for noise in noises]
            for noise in noises:
                outcomes = [model.spoilt(o, noise) for o in right] if noise else right
                replies.append(Reply(reply.step, outcomes, received, hash(noise) if border else 0))
            inherited, received = next(filter(None, noises), 0), replies[-self.width].sent
        return replies

    def _noises(self, machines):
        rng, noises = self.cluster.rng, [0] * len(machines)
        for machine in dict.fromkeys(machines):
            # Nothing can catch a lone rank's passing error, so none is made.
            visible = len(machines) > 1 or machine.error_rate == 1
            if machine.error_rate and visible and rng.random() < machine.error_rate:
                machine.errors += 1
                self.cluster.count("wrong result")
                for rank, own in enumerate(machines):
                    if own is machine:
                        alike = machine.errs_alike and machine.error_rate == 1
                        noises[rank] = hash((int(own.node), 1)) if alike else rng.random()
                    elif machine.errors_spread:
                        noises[rank] = noises[rank] or hash((int(machine.node), 2))
        return noises

    def send(self, step):
        self.answered.append(self._run(step))

    def receive(self, in_flight):
        return self.answered.popleft()

    def hold(self, holding):
        weights = int(holding.staged.digest) if holding.staged else 0
        self.ranks.weights = None if holding.asleep else weights
        noise, self.misloads = self.misloads, False
        if noise and not holding.asleep:
            self.ranks.weights += 0.5
        return [str(self.ranks.weights)] * len(self.machines)

    def _run(self, step):
        cluster, fault = self.cluster, None
        cluster.on_step(self, step)
        if self.next_fault in ("raise", "hang", "driver raises"):
            fault, self.next_fault = self.next_fault, None
        elif self.next_fault == "large step":
            self.next_fault, self._delay = None, 5 * self.settings.step_timeout
            self.reporter.announce(self._delay)
            self.outbox[-1][0] -= self._delay
            cluster.later(self.kind.step_seconds, self._arrive)
        rank = next((rank for rank, m in enumerate(self.machines) if m.crashes), 0)
        fault = "die" if self.machines[rank].crashes else fault
        try:
            reply = self.ranks.run(step)
        except model.Poisoned as poisoned:
            cluster.count("poison")
            fault = {model.CRASH: "die", model.HANG: "hang"}.get(*poisoned.args, "driver raises")
        if fault == "driver raises":
            raise MemoryError("as ordered")
        if fault:
            self.died, self._delay = (
                fault == "die",
                self.settings.step_timeout * (fault == "hang"),
            )
            code = {"die": "lost", "raise": "failed", "hang": "late"}[fault]
            raise Faulted(
                Fault(code, f"rank {rank} on {self.machines[rank].host}: {fault}", rank=rank)
            )
        replies = self.replies(reply)
        if self.borders and self.next_fault == "garble a link":
            self.next_fault = None
            replies[-1].received += 1
        return replies

    def _send(self, report):
        copies = 1
        if self.next_fault in ("lose a report", "repeat a report") and not report.fault:
            copies, self.next_fault = 2 * (self.next_fault == "repeat a report"), None
        due = self.cluster.now + self.kind.step_seconds + self._delay
        self.outbox += [[due, report] for _ in range(copies)]

    def command(self, command):
        self.inbox.append(_encode(replace(command, add=thinned(command.add))))
        if not self.stepping:
            self.stepping = True
            self.cluster.later(0.01, self._turn)

    def _commands(self):
        while self.inbox:
            yield _decode(self.inbox.popleft())
        if self.rank_fault:
            raise Faulted(self.rank_fault)

    def _turn(self):
        self._arrive()
        self.stepping = not self.broken and bool(self.inbox or self.driver.busy or self.rank_fault)
        if self.stepping:
            self._delay = 0.0
            self.broken = not self.reporter.turn(self._commands())
            self.cluster.later(self.kind.step_seconds + self._delay, self._turn)

    def _arrive(self):
        while self.serving and self.outbox and self.outbox[0][0] <= self.cluster.now + 1e-6:
            self.cluster.handle(events.Reported(self.replica, self.outbox.popleft()[1]))

    def lose_rank(self, died):
        """It is noticed at once if it died, and after the heartbeat's timeout if it fell silent."""

        def notice():
            running = list(self.ranks.requests)
            self.rank_fault = Fault("lost", "a rank died, froze or was cut off", requests=running)
            self.broken = False
            self.command(Command())

        if not self.broken:
            self.broken, self.died = True, died
            self.cluster.later(0.0 if died else self.settings.heartbeat_timeout, notice)

    def lose_driver(self, died):
        def notice():
            if self.serving:
                fault = Fault("lost", "the driver died, froze or was cut off")
                self.cluster.handle(events.Disconnected(self.replica, fault))

        self.died = self.died or died
        self.hang_driver()
        self.cluster.later(0.0 if died else self.settings.heartbeat_timeout, notice)

    def hang_driver(self):
        """Its sockets go on answering heartbeats."""
        self.broken, self.reporter.turn = True, lambda _: False
        self.outbox.clear()


class Cluster:
    """A subclass gives it `handle`, `on_step` and `count`."""

    def __init__(self, rng, kinds, machines):
        """`kinds` has each replica's."""
        self.rng, self.kinds, self.machines = rng, kinds, machines
        self.now, self.numbers, self._agenda = 0.0, itertools.count(), []
        self.groups, self.serving, self.weights = {}, {}, 0

    def later(self, seconds, call, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self.numbers), call, arguments))

    def advance(self):
        self.now, _, call, arguments = heapq.heappop(self._agenda)
        call(*arguments)

    def usable(self, replica, avoid=()):
        device = self.kinds[replica].settings.device
        return [m for m in self.machines if m.up and m.node not in avoid and device in m.devices]

    def free(self, replica, avoid):
        """A machine for each slot that is free for the replica's device."""
        device = self.kinds[replica].settings.device
        taken = [m for g in self.groups.values() if g.settings.device == device for m in g.machines]
        return [m for m in self.usable(replica, avoid) for _ in range(m.slots - taken.count(m))]

    def start(self, replica, order, waited=False, weights=None):
        weights = self.weights if weights is None else weights
        settings, free = self.kinds[replica].settings, self.free(replica, order.avoid)
        assert order.sizes[0] <= size_of(settings), "a replica has changed its kind"
        total = sum(m.slots for m in self.usable(replica, order.avoid))
        sizes = [size for size in order.sizes if size <= total] or order.sizes[:1] * order.patient
        if sizes and sizes[0] > len(free) and not waited:
            self.later(order.wait, self.start, replica, order, True, weights)
        elif size := next((size for size in sizes if size <= len(free)), None):
            places = {machine: self.rng.random() for machine in free}
            if settings.placement == "spread" and settings.pipeline_parallel_size == 1:
                free.sort(key=lambda _: self.rng.random())
            else:
                free.sort(key=places.get)
            group = Group(self, replica, free[:size], weights)
            self.groups[group.id] = group
            self.later(START_SECONDS, self._finish_start, group, order)
        else:
            failure = StartFailure("no_room", f"no room for {order.sizes[0]} ranks")
            self.later(0.1, self.handle, events.StartFailed(replica, failure))

    def _why_not(self, group):
        hosts, size = dict.fromkeys(group.machines), len(group.machines)
        for machine in hosts:
            machine.starts += 1
        for machine in hosts:
            own = group.settings.device in machine.failing_devices and machine.start_code
            code = "lost" if not machine.up else own or group.start_failure
            if code:
                return StartFailure(code, f"{code} on {machine.host}", _names([machine]), size)
            if machine.fails_in_company and len(hosts) > 1:
                return StartFailure("late", "the ranks did not connect", _names(hosts), size)
        if size < group.kind.least_ranks:
            return StartFailure("too_small", "the model does not fit", _names(hosts), size)
        return None

    def _finish_start(self, group, order):
        if failure := self._why_not(group):
            self.count("failed start")
            del self.groups[group.id]
            self.handle(events.StartFailed(group.replica, failure))
            return
        hosts, answers = [machine.host for machine in group.machines], []
        for check in order.checks:
            right = Reply(0, [recompute(check, group.ranks.run, group.limits)])
            each = enumerate(zip(hosts, group.replies(right), strict=True))
            answers.append(
                [answer_of(r, str(host), reply.outcomes[0]) for r, (host, reply) in each]
            )
        profile = Profile(None, group.limits, [])
        found = answers, group.kind.step_seconds, group.borders
        launched = Launched(group.id, Endpoint(""), profile, hosts[0], hosts, *found)
        self.handle(events.Started(group.replica, launched))

    def serve(self, replica, launched):
        assert replica not in self.serving, "two groups serve as one replica"
        group = self.serving[replica] = self.groups[launched.id]
        group.serving = True
        if not all(machine.up for machine in group.machines):
            group.lose_driver(died=False)

    def stop(self, replica, name, diagnose):
        group = self.groups[name]
        if group.serving:
            del self.serving[replica]
        group.serving = False
        group.hang_driver()
        lost = [str(machine.host) for machine in group.machines if not machine.up]
        diagnosis = Diagnosis(lost, group.died) if diagnose else Diagnosis()
        self.later(0.5, self.handle, events.Stopped(replica, name, diagnosis))
        self.later(self.rng.choice([0.4, 0.4, 0.4, 2.5]), self.groups.pop, name)

    def scout(self, replica, ranks, avoid):
        has_room = len(self.free(replica, avoid)) >= ranks
        self.later(0.1 if has_room else 3.0, self.handle, events.Scouted(replica, has_room))

    def cut_off(self, machine):
        machine.up = False
        for group in self.serving.values():
            if machine is group.machines[0]:
                group.lose_driver(died=False)
            elif machine in group.machines:
                group.lose_rank(died=False)


def _names(machines):
    return {machine.node: str(machine.host) for machine in machines}
