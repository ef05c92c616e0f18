"""Starts and ends groups on the Ray cluster that this process has joined."""

import math
import os
import threading
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import remove_placement_group

from lockstep.cluster.errors import HostRefusedError, RankAnswer
from lockstep.cluster.on_ray.actor_group import ActorGroup
from lockstep.cluster.on_ray.actors import TIMED_RUNS, DriverActor, Place, WorkerActor, own_address
from lockstep.cluster.on_ray.neighbours import Neighbours, bundle_of
from lockstep.cluster.on_ray.placement import Placer
from lockstep.cluster.on_ray.status_board import StatusBoard
from lockstep.cluster.replica.blueprint import Allowance, Blueprint, Host, profile_of
from lockstep.cluster.replica.launch import Diagnosis, Launched, Order, StartError, StartFailure
from lockstep.cluster.replica.rank_check import answer_of, check_identities
from lockstep.cluster.replica.recompute import standard_check
from lockstep.cluster.replica.wire import Check
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Chunk
from lockstep.workers.worker import Seat

_PASSED_ON = ("HF_", "NCCL_", "LOCKSTEP_ISA", "LOCKSTEP_WEIGHT_BITS")
_DEATH_NOTICE_SECONDS = 1.5
_SCOUT_SECONDS = 3
_TIMED_TOKENS = 32  # They fit the one block that the smallest cache has.


class _Start:
    """The phases by which actors become a group that can serve."""

    def __init__(self, group: ActorGroup, blueprint: Blueprint, order: Order) -> None:
        self._group, self._order = group, order
        self._blueprint = blueprint.for_ranks(len(group.nodes))
        self._layers = self._blueprint.setup.stage_layers or (0,)
        self._width = len(group.nodes) // len(self._layers)
        self._workers = [group.actor(WorkerActor, rank) for rank in range(len(group.nodes))]
        self._driver = group.actor(DriverActor, 0)

    def run(self, name: str, neighbours: Neighbours, output: str | None) -> Launched:
        group, blueprint, workers, driver = (
            self._group,
            self._blueprint,
            self._workers,
            self._driver,
        )
        environment = {k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON)}
        calls = [actor.describe.remote(blueprint, environment, output) for actor in group.actors]
        *hosts, driver_host = self._phase("start", calls)
        for host in hosts:
            if host.version != (own := version("lockstep-serve")):
                message = f"{host} has Lockstep {host.version}, and this program has {own}"
                raise group.error("refused", message, {host.node: str(host)})
        calls = [worker.fetch.remote() for worker in workers]
        self._phase("fetch the weights", calls, blueprint.settings.capacity_timeout)

        one_host = len({host.node for host in hosts}) == 1
        self._join(neighbours.seats(hosts, group.nodes), hosts)
        ranks = self._phase("load", [worker.load.remote() for worker in workers])
        try:
            check_identities([rank.identity for rank in ranks], hosts, blueprint.pinned)
        except HostRefusedError as error:
            odd = {host.node: str(host) for host in hosts if host.node == error.node}
            raise group.error("refused", str(error), odd) from None
        profile = profile_of(ranks, blueprint)

        connect = partial(self._phase, "connect to their driver")
        [steps] = connect([driver.open_bus.remote(one_host)])
        replies = connect([w.connect.remote(profile.limits.pages, steps) for w in workers])
        here = ray.get_runtime_context().get_node_id() == driver_host.node
        [endpoint] = connect([driver.connect.remote(replies, hosts, profile, here)])
        answers = [self._answers(check, profile.limits, hosts) for check in self._order.checks]
        pace = self._pace(profile.limits) if blueprint.speeds_may_differ else 1.0
        group.serving = [actor.serve.remote() for actor in group.actors]
        borders = list(accumulate(self._layers[:-1]))
        return Launched(name, endpoint, profile, driver_host, hosts, answers, pace, borders)

    def _phase(self, task: str, calls: Sequence[Any], extra: float = 0) -> list[Any]:
        seconds = (self._order.stage_seconds or math.inf) + extra
        return self._group.results(calls, seconds, f"did not {task} within {seconds:.0f} s")

    def _places(self, hosts: Sequence[Host]) -> list[Place]:
        """The first rank of a stage opens its group, and each rank its link to the next stage."""
        workers, width, stages = self._workers, self._width, len(self._layers)
        on_cpus, calls = self._blueprint.setup.device == "cpu", []
        for rank, worker in enumerate(workers):
            one_host = len({host.node for host in hosts[rank : rank + width]}) == 1
            opens = width > 1 and rank % width == 0
            calls.append(
                worker.open.remote(width * opens, on_cpus and one_host, rank < len(workers) - width)
            )
        groups, links = zip(*self._phase("open their rendezvous", calls), strict=True)
        places = []
        for at in range(len(workers)):
            (stage, rank), before = divmod(at, width), links[at - width] if at >= width else None
            places.append(Place(stage, stages, rank, width, groups[at - rank], before, links[at]))
        return places

    def _join(self, seats: Sequence[Seat], hosts: Sequence[Host]) -> None:
        each = zip(self._workers, self._places(hosts), seats, strict=True)
        seconds = self._blueprint.settings.rendezvous_timeout
        self._group.results(
            [worker.join.remote(place, seat) for worker, place, seat in each],
            seconds,
            f"did not connect to each other within rendezvous_timeout ({seconds:g} s). Set "
            "network_interface to one on which they reach each other on every port; on GPUs, "
            "NCCL_DEBUG=INFO shows what NCCL tries",
        )

    def _answers(self, check: Check, limits: Limits, hosts: Sequence[Host]) -> list[RankAnswer]:
        outcomes = self._trial([w.recompute.remote(check, limits) for w in self._workers], check)
        return [answer_of(rank, str(hosts[rank]), each) for rank, each in enumerate(outcomes)]

    def _pace(self, limits: Limits) -> float:
        """Every replica is timed on the same step, so that the router can compare them."""
        setup, kinds = self._blueprint.setup, self._blueprint.kinds
        check = standard_check(setup.spec.vocab_size, setup.max_length, kinds, _TIMED_TOKENS)
        calls = [worker.pace.remote(check, limits) for worker in self._workers]
        return float(max(self._trial(calls, check, TIMED_RUNS)))

    def _trial(self, calls: Sequence[Any], check: Check, runs: int = 1) -> list[Any]:
        settings, whole = self._blueprint.settings, check.chunk.start + check.chunk.count
        allowance = Allowance(self._blueprint.setup, self._width)([Chunk(0, 0, whole, 0, [])])
        seconds = settings.rendezvous_timeout + runs * (settings.step_timeout + allowance)
        late = f"did not finish a trial step within {seconds:.0f} s"
        return self._group.results(calls, seconds, late)


class RayLauncher:
    hosts_can_join = True

    def __init__(self, board: StatusBoard | None, output: str | None = None) -> None:
        """`output` is a file for what the actors print, if Ray does not forward that."""
        self._board, self._output = board, output
        self._groups: dict[str, ActorGroup] = {}
        self._placed: Counter[int] = Counter()  # groups, by kind
        self._lock, self._closed = threading.Condition(), False

    def start(self, blueprint: Blueprint, order: Order) -> Launched | StartFailure:
        name = uuid.uuid4().hex
        try:
            if not ray.is_initialized():
                return StartFailure("ray_ended", "this program has left its Ray cluster")
            placer = Placer(blueprint, order.avoid)
            if not blueprint.pinned:
                self._await_turn(blueprint, placer.neighbours.placed_first())
            group = ActorGroup(
                placer.place(order, lambda: self._closed), bundle_of(blueprint.settings)
            )
            with self._lock:
                self._groups[name] = group
                self._placed[blueprint.kind] += 1
                self._lock.notify_all()
                if self._closed:
                    raise group.error("ray_ended", "the engine was shut down", {})
            group.bundles, group.nodes = placer.ranks_in(group.places)
            return _Start(group, blueprint, order).run(name, placer.neighbours, self._output)
        except BaseException as error:
            self.stop(name, False)
            if isinstance(error, StartError):
                return error.failure
            raise

    def _await_turn(self, blueprint: Blueprint, first: list[int]) -> None:
        """At start, so that no replica takes the only room of another. If one fails, all close."""
        counts = Counter({kind: blueprint.kinds[kind].data_parallel_size for kind in first})
        with self._lock:
            self._lock.wait_for(lambda: self._closed or counts <= self._placed)

    def stop(self, group: str, diagnose: bool) -> Diagnosis:
        with self._lock:
            stopped = self._groups.pop(group, None)
        diagnosis = Diagnosis()
        if stopped is None:
            return diagnosis
        try:
            if diagnose:
                ended, _ = ray.wait(stopped.serving, timeout=_DEATH_NOTICE_SECONDS)
                diagnosis = Diagnosis(list(stopped.unreachable().values()), bool(ended))
        finally:
            stopped.end()
        return diagnosis

    def has_room(self, blueprint: Blueprint, ranks: int, avoid: frozenset[str]) -> bool:
        placer = Placer(blueprint, avoid)
        if places := placer.reserve([1] * ranks, _SCOUT_SECONDS, lambda: self._closed):
            remove_placement_group(places)
        return places is not None

    def own_address(self, interface: str | None) -> str:
        return own_address(interface)

    def publish(self, status: bytes) -> list[str]:
        return self._board.publish(status) if self._board else []

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._lock.notify_all()
        if ray.is_initialized():  # If not, the job has ended, and its actors with it.
            with suppress(RayError):
                for name in list(self._groups):
                    self.stop(name, False)
                if self._board:
                    self._board.close()
