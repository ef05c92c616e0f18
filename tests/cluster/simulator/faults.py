"""A random run: a cluster, a load and a storm of faults, and then calm, in which all must mend."""

import math
import random
from collections import Counter

from lockstep.cluster.errors import NoCapacityError, RankLostError, RankMismatchError
from lockstep.cluster.fleet import events
from lockstep.cluster.kinds import size_of
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.limits import Limits
from tests.cluster.simulator import model
from tests.cluster.simulator.cluster import Machine
from tests.cluster.simulator.engine import Engine

STORM_SECONDS = 120
LONGEST = 20  # tokens of a request
CRASHES = ["kill a rank", "kill the driver", "raise", "hang", "driver raises", "hang the driver"]
CRASHES += ["lose a report"]  # If it is the last, the driver's silence looks like a hang.
HARMLESS = ["repeat a report", "large step"]
CONSEQUENCES = ["wrong result", "failed start", "poison"]  # of a spoilt host, or of a request
FAULTS = [*CRASHES, *HARMLESS, "freeze a rank", "freeze the driver", "kill a start"]
FAULTS += ["partition", "replace a host", "spoil a host", "hinder starts", "garble a link"]
FAULTS += ["update the weights", "sleep"]  # They are no faults, but may come in the midst of any.


def _entry(rng, device, count):
    stages = rng.choice([1, 1, 1, 2, 3])
    width = rng.choice([1, 2, 2, 3, 4] if stages == 1 else [1, 2, 2])
    size = stages * width
    limits = Limits(
        pages=rng.choice([12, 200, 200]),
        block_size=rng.choice([2, 4]),
        max_requests=rng.choice([2, 4, 8]),
        token_budget=rng.choice([6, 64, 64]),
        prefix_caching=rng.random() < 0.8,
        speculation=rng.choice([None, Speculation(prompt_lookup_min=1)]),
        ahead=rng.random() < 0.6,
    )
    return {
        "device": device,
        "count": count,
        "tensor_parallel_size": width,
        "pipeline_parallel_size": stages,
        "placement": rng.choice(["pack", "spread"]),
        "limits": limits,
        "least_ranks": rng.choice([1, 1, min(2, size), size]),
        "step_seconds": 0.5 if device == "cpu" else rng.choice([0.1, 0.1, 0.5]),
    }


def _machines(rng, entries):
    """Room for every replica, and perhaps more. Some hosts may have both devices."""
    slots, needed = rng.randint(1, 2), Counter()
    sizes = "tensor_parallel_size", "pipeline_parallel_size", "count"
    for entry in entries:
        needed[entry["device"]] += math.prod(entry[name] for name in sizes)
    hosts = Counter({d: -(-n // slots) + rng.choice([0, 1, 1, 2]) for d, n in needed.items()})
    total = rng.randint(max(hosts.values()), hosts.total())
    return [
        Machine(
            str(n), slots, ("cuda",) * (n < hosts["cuda"]) + ("cpu",) * (n >= total - hosts["cpu"])
        )
        for n in range(total)
    ]


class Run(Engine):
    def __init__(self, seed):
        rng = random.Random(f"cluster {seed}")
        if rng.random() < 0.5:
            entries = [_entry(rng, "cpu", rng.choice([1, 1, 2, 3]))]
        else:
            devices = rng.choice([["cuda", "cpu"], ["cpu", "cuda", "cuda"], ["cuda", "cuda"]])
            entries = [_entry(rng, device, 1) for device in devices]
        self.outside_faults = 0  # since the last token
        self.narrow_steps = Counter()
        self.trouble = None  # the one host at a time that is spoilt
        self.last_ran_on, self.handovers = {}, Counter()
        self.max_restarts = rng.choice([3, 8, 8])
        super().__init__(
            _machines(rng, entries),
            seed,
            replicas=entries,
            max_restarts=self.max_restarts,
            capacity_timeout=rng.choice([90.0, 600.0]),
        )
        self.poison_rate, self.fault_gap = rng.choice([0, 0, 0.05]), rng.choice([0.4, 1.0, 3.0])
        self.possible_since = 0.0

    def count(self, fault):
        super().count(fault)
        self.outside_faults += fault != "poison" and fault not in HARMLESS

    def _take(self, update):
        super()._take(update)
        # Some faults have been made and are yet to be noticed.
        self.outside_faults = sum(bool(g.broken or g.next_fault) for g in self.groups.values())

    def stop(self, replica, name, diagnose):
        for client in self.clients.values():
            client.outside_crashes += self.groups[name].crashed_by_chance
        super().stop(replica, name, diagnose)

    def on_step(self, group, step):
        """Batching is back within a bounded number of steps of a replica's start."""
        self.batches.append(len(step.chunks))
        for chunk in step.chunks:
            before = self.last_ran_on.get(chunk.request, group)
            self.last_ran_on[chunk.request] = group
            self.handovers["changed_device"] += before.settings.device != group.settings.device
            self.handovers["left_a_slow_replica"] += before is not group and not before.broken
        self.handovers["behind_another_step"] += bool(group.answered)
        places, held = group.limits.max_requests, self.router.requests_on(group.replica)
        slow = any(4 * g.kind.step_seconds < group.kind.step_seconds for g in self.serving.values())
        if self.router.queued and not slow and held < places and len(step.chunks) < places:
            self.narrow_steps[group.id] += 1
        # The suspects are at most all that the replicas held, and each needs only its prefill.
        stages = group.limits.stages
        prefill = stages * (-(-LONGEST * stages // group.limits.token_budget) + 2)
        most = 2 * sum(kind.limits.max_requests for kind in self.kinds) * prefill
        assert self.narrow_steps[group.id] <= most, "batching did not come back"

    def load(self):
        if self.now > STORM_SECONDS:
            return
        rng = self.rng
        if len(self.clients) < 20:
            for _ in range(rng.choice([1, 1, 1, 10])):
                prompt = rng.choices(range(model.TOKENS), k=rng.randint(1, 10))
                if rng.random() < self.poison_rate:
                    prompt.insert(rng.randint(0, len(prompt)), rng.choice(model.POISONS))
                scored = rng.choice([None, None, None, 0])
                self.submit(
                    prompt, rng.randint(1, 9), rng.choice([1, 1, 1, 3]), prompt_logprobs=scored
                )
        if self.clients and rng.random() < 0.1:
            self.abort(rng.choice(list(self.clients)))
        self.later(rng.expovariate(1 / 8), self.load)

    def storm(self):
        if self.now <= STORM_SECONDS:
            if self.inflict(fault := self.rng.choice(FAULTS)):
                self.count(fault)
            self.later(self.rng.expovariate(1 / self.fault_gap), self.storm)

    def inflict(self, fault):
        rng, busy = self.rng, [m for group in self.groups.values() for m in group.machines]
        machine = rng.choice([m for m in self.machines + busy * 3 if m.slots])
        if fault in ("partition", "replace a host") and rng.random() < 0.5:
            return False  # They last, so they would crowd out the other faults.
        if fault == "update the weights":
            self.update_weights()
            return True
        if fault == "sleep":
            self.set_asleep(True)
            self.later(rng.choice([0.1, 2, 10]), self.set_asleep, False)
            return True
        if fault == "kill a start":
            starting = [g for g in self.groups.values() if not g.serving and not g.broken]
            for group in starting[:1]:
                group.start_failure = rng.choice(["lost", "late", "failed"])
            return bool(starting)
        if fault == "partition" and machine.up:
            self.cut_off(machine)
            self.later(rng.choice([3, 10, 40]), setattr, machine, "up", True)
            return True
        if fault == "replace a host":
            self.cut_off(machine)
            successor = Machine(str(len(self.machines)), machine.slots, machine.devices, up=False)
            machine.slots = 0
            self.machines.append(successor)
            self.later(rng.choice([1, 10, 40]), setattr, successor, "up", True)
            return True
        if fault in ("spoil a host", "hinder starts"):
            return self.trouble is None and self.spoil(machine, fault == "spoil a host")
        whole = [g for g in self.serving.values() if not (g.broken or g.next_fault)]
        whole = [group for group in whole if group.borders or fault != "garble a link"]
        return bool(whole) and fault != "partition" and self.harm(rng.choice(whole), fault)

    def harm(self, group, fault):
        if fault in CRASHES:
            # Nothing tells a request that crashes its ranks from one that is killed each time it
            # runs, so no request meets three crashes by chance without advancing.
            pending = sum(g.crashed_by_chance for g in self.serving.values())
            met = max((client.outside_crashes for client in self.clients.values()), default=0)
            # A fault in an idle replica waits for the next request, and one of the three may be a
            # neighbour's doing.
            if met + pending + bool(self.poison_rate) >= 2:
                return False
        if fault in ("kill a rank", "freeze a rank"):
            group.lose_rank(died=fault in CRASHES)
        elif fault in ("kill the driver", "freeze the driver"):
            group.lose_driver(died=fault in CRASHES)
        elif fault == "hang the driver":
            group.hang_driver()
        else:
            group.next_fault = fault
        group.crashed_by_chance |= fault in CRASHES
        return True

    def spoil(self, machine, wrongly):
        rng = self.rng
        if wrongly:
            # Ranks that all err alike, or one rank alone, pass the rank check: that is its limit.
            widths = [g.width for g in self.groups.values() if machine in g.machines]
            kinds = [k.settings for k in self.kinds if k.settings.device in machine.devices]
            if 1 in [*(k.tensor_parallel_size for k in kinds), *widths]:
                return False
            machine.error_rate = rng.choice([1, 1, 0.3, 0.05])
            machine.errors_spread = rng.random() < 0.3
            machine.errs_alike = machine.slots == 1 and rng.random() < 0.5
        elif rng.random() < 0.3:
            machine.fails_in_company = True
        else:
            machine.start_code = rng.choice(["unfit", "refused", "no_model", "lost", "too_small"])
            machine.failing_devices = rng.choice([machine.devices, machine.devices[:1]])
        self.trouble = machine
        self.later(rng.choice([10, 20, 60]), self.mend, machine)
        return True

    def mend(self, machine):
        """The operator repairs it. Some time later, once it has been noticed, it is readmitted."""
        machine.error_rate, machine.start_code, machine.fails_in_company = 0, None, False
        self.later(20, self.readmit, machine)

    def readmit(self, machine):
        self.handle(events.Readmitted(machine.node))
        self.trouble = None

    def handle(self, event):
        super().handle(event)
        if isinstance(event, events.Started | events.StartFailed):
            for host in self.status().avoided:
                machine = self.machines[int(host.node)]
                assert host.code != "wrong" or machine.errors, "a sound host was named as wrong"
                unfit = machine is self.trouble and host.device in machine.failing_devices
                assert host.code != "unfit" or unfit, "a fit host was banned"
        if isinstance(event, events.Tick) and not any(
            map(self._could_serve, range(len(self.kinds)))
        ):
            self.possible_since = self.now

    def serve(self, replica, launched):
        super().serve(replica, launched)
        wrong = {host.node for host in self.status().avoided if host.code == "wrong"}
        assert not launched.nodes & wrong or launched.width > 1, "a wrong host serves unchecked"

    def _could_serve(self, replica):
        """Whether the sound hosts have room, and enough of them are up to outvote a wrong one."""
        sound = [m for m in self.usable(replica) if m.slots and m is not self.trouble]
        enough = sum(m.slots for m in sound) >= self.kinds[replica].least_ranks
        return enough and (self.trouble is None or len(sound) > 1)

    def check_giving_up(self):
        error = self.error
        if isinstance(error, NoCapacityError):
            waited = self.now - self.possible_since
            excused = waited < 90 or self.outside_faults > 3
            assert excused, f"it gave up though hosts had had room for {waited:.0f} s"
        else:
            assert isinstance(error, RankLostError | RankMismatchError)
            # A request that crashes its ranks costs two restarts before it is a suspect.
            own = 2 * any(client.poisoned for client in self.clients.values())
            assert self.outside_faults + own > self.max_restarts, "it gave up too soon"

    def whole(self):
        sizes = [size_of(kind.settings) for kind in self.kinds]
        return [len(replica.ranks) for replica in self.status().replicas] == sizes


def simulate(seed):
    """Returns how often each fault and each ending came about. A failure names its seed."""
    run = Run(seed)
    try:
        run.run_until(run.whole)
        run.load()
        run.storm()
        run.run_for(STORM_SECONDS + 1)
        run.finish(3000)
        if not run.error:  # Every host is mended in the end, so every replica must be too.
            run.run_until(lambda: run.trouble is None)
            for host in run.status().avoided:
                run.handle(events.Readmitted(host.node))
            run.submit([1, 2, 3])
            run.finish()
            run.run_until(run.whole, 1500)
        if run.error:
            run.check_giving_up()
        else:
            assert len(run.router) == 0, "the router holds a request that has ended"
            run.run_until(lambda: len(run.groups) == len(run.serving), 60)  # No group is left over.
    except Exception as error:
        history = "\n".join(f"{when:8.2f} {what!s:.220}" for when, what in run.history[-40:])
        error.add_note(f"The last events:\n{history}")
        error.add_note(f"To replay it: python scripts/simulate_recovery.py --seed {seed}")
        raise
    endings = Counter(finished=run.finished, blamed=len(run.failed), gave_up=bool(run.error))
    endings["hosts_named"] = sum(" is faulty: " in line for line in run.log)
    return run.counts, endings + run.handovers
