"""The Ray actors. Ray starts and ends them, and carries none of their steps."""

import gc
import os
import socket
import time
import timeit
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version

import msgspec
import psutil
import ray
import zmq
from msgspec.structs import replace

from lockstep.cluster.errors import HostRefusedError
from lockstep.cluster.on_ray.joined import assigned_gpu
from lockstep.cluster.on_ray.output import print_to
from lockstep.cluster.replica.blueprint import Allowance, Blueprint, Endpoint, Host, Profile
from lockstep.cluster.replica.bus import DriverBus, RankBus
from lockstep.cluster.replica.driver import Driver
from lockstep.cluster.replica.recompute import recompute
from lockstep.cluster.replica.reporter import Reporter
from lockstep.cluster.replica.sockets import Listener
from lockstep.cluster.replica.wire import Check, Command
from lockstep.cluster.weights.link import open_remote
from lockstep.kernels import host as this_host
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Holding, Outcome, Reply, Step
from lockstep.workers.collectives import (
    Alone,
    Group,
    MemoryAddress,
    SharedMemoryGroup,
    StoreAddress,
    TorchGroup,
)
from lockstep.workers.pipeline import Links
from lockstep.workers.worker import Readiness, Seat, Worker

TIMED_RUNS = 3
_decode = msgspec.msgpack.Decoder(Command).decode


class Place(msgspec.Struct, frozen=True):
    """Where a rank is in its replica, and where it meets its peers."""

    stage: int
    stages: int
    rank: int  # within its stage
    width: int
    group: MemoryAddress | StoreAddress | None
    before: StoreAddress | None
    after: StoreAddress | None


def own_address(interface: str | None) -> str:
    if interface is None:
        return str(ray.util.get_node_ip_address())
    interfaces = psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for address in interfaces.get(interface, ()):
            if address.family == family:
                return address.address
    raise HostRefusedError(
        f"network_interface is {interface!r}, and the interfaces with an address here are "
        + ", ".join(sorted(interfaces))
    )


def _interface_of(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            return name
    raise HostRefusedError(f"no interface here has Ray's address {address}; set network_interface")


@contextmanager
def _serving() -> Iterator[None]:
    """Exits on a failure: Ray would keep the process, whose sockets would answer heartbeats."""
    gc.freeze()  # Or each full collection would hold up a step while it walked every module.
    try:
        yield
    except Exception:  # Not `SystemExit`, which is how Ray ends an actor.
        traceback.print_exc()
    finally:
        os._exit(1)


class _Actor:
    def describe(
        self, blueprint: Blueprint, environment: dict[str, str], output: str | None
    ) -> Host:
        if output:
            print_to(output)
        # As an argument, since Ray logs a runtime_env's variables.
        os.environ.update(environment)
        self.blueprint = blueprint
        self.host = Host(
            ray.get_runtime_context().get_node_id(),
            socket.gethostname(),
            own_address(blueprint.settings.network_interface),
            os.getpid(),
            this_host.cores(),
            version("lockstep-serve"),
        )
        return self.host


class WorkerActor(_Actor):
    def fetch(self) -> None:
        """Find or download the weights before joining, so no peer waits in a collective."""
        if not self.blueprint.setup.staged:
            self.blueprint.setup.source.weight_files()

    def open(
        self, width: int, shared_memory: bool, link: bool
    ) -> tuple[MemoryAddress | StoreAddress | None, StoreAddress | None]:
        """A rendezvous for its stage, unless `width` is 0, and one for its link to the next."""
        group: MemoryAddress | StoreAddress | None = None
        if width and shared_memory:
            group = SharedMemoryGroup.open(width)
        elif width:
            group = TorchGroup.open(self.host.address)
        return group, TorchGroup.open(self.host.address) if link else None

    def join(self, place: Place, seat: Seat) -> None:
        """Connect to the other ranks. It comes before the load, so that its deadline is short."""
        if self.blueprint.setup.device == "cuda":
            seat = replace(seat, gpu=assigned_gpu())
            interface = self.blueprint.settings.network_interface or _interface_of(
                self.host.address
            )
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self._seat, address = seat, place.group

        def connected(store: StoreAddress, rank: int, size: int) -> TorchGroup:
            group = TorchGroup(store, rank, size, self.host.address, seat.gpu)
            group.connect()
            return group

        self._group: Group = Alone()
        if isinstance(address, MemoryAddress):
            spin = seat.threads * seat.ranks_on_host <= self.host.cores
            self._group = SharedMemoryGroup(address, place.rank, place.width, spin)
        elif isinstance(address, StoreAddress):
            self._group = connected(address, place.rank, place.width)
        before = connected(place.before, 1, 2) if place.before else None
        after = connected(place.after, 0, 2) if place.after else None
        self._links = Links(place.stage, place.stages, before, after)

    def load(self) -> Readiness:
        fetch = partial(open_remote, silence=self.blueprint.settings.heartbeat_timeout)
        self.worker = Worker(self.blueprint.setup, self._group, self._seat, self._links, fetch)
        return self.worker.readiness

    def connect(self, pages: int, steps: Endpoint) -> Endpoint:
        self.worker.allocate(pages)
        host = self.host.address if steps.key else None
        self._bus = RankBus(host, steps, self.blueprint.settings.heartbeat_timeout)
        return self._bus.endpoint

    def recompute(self, check: Check, limits: Limits) -> Outcome:
        """With digests even in a lone rank, so that the outcome compares with any group's."""
        runner = self.worker.runner
        usually, runner.with_digests = runner.with_digests, True
        outcome = recompute(check, self.worker.run, limits)
        runner.with_digests = usually
        return outcome

    def pace(self, check: Check, limits: Limits) -> float:
        """The seconds that the step takes at best: the first run may have to compile or page in."""
        run = partial(recompute, check, self.worker.run, limits)
        return min(timeit.repeat(run, number=1, repeat=TIMED_RUNS))

    def serve(self) -> None:
        with _serving():
            self._bus.serve(self.worker)


class DriverActor(_Actor):
    def open_bus(self, one_host: bool) -> Endpoint:
        self._bus = DriverBus(None if one_host else self.host.address)
        return self._bus.endpoint

    def connect(
        self, ranks: list[Endpoint], hosts: list[Host], profile: Profile, engine_is_here: bool
    ) -> Endpoint:
        names = [str(host) for host in hosts]
        self._bus.join(ranks, names, self.blueprint.settings.heartbeat_timeout)
        self._allowance = Allowance(self.blueprint.setup, len(hosts) // profile.limits.stages)
        self._driver = Driver(profile.limits, self, names)
        self._engine = Listener(zmq.ROUTER, None if engine_is_here else self.host.address)
        return self._engine.endpoint

    def send(self, step: Step) -> None:
        self._bus.send(step)

    def receive(self, in_flight: Sequence[Step]) -> list[Reply]:
        """A GPU's rank may answer only once it has launched the next step, so all of them count."""
        timeout = self.blueprint.settings.step_timeout
        allowance = sum(self._allowance(step.chunks) for step in in_flight)
        if allowance > timeout:
            self._reporter.announce(allowance)
        return self._bus.receive(in_flight[0], min(timeout + allowance, 1e6))

    def hold(self, holding: Holding) -> list[str]:
        allowance = self._allowance.for_loading
        self._reporter.announce(allowance)
        return self._bus.hold(holding, min(self.blueprint.settings.step_timeout + allowance, 1e6))

    def _commands(self) -> Iterator[Command]:
        engine = self._engine.socket
        if not self._driver.busy:
            self._bus.idle_until(engine)
        while engine.poll(0):
            yield _decode(bytes(engine.recv_multipart()[1]))

    def serve(self) -> None:
        """Never returns: Ray ends the process, after the engine has looked into any fault."""
        with _serving():
            engine, encode = self._engine.socket, msgspec.msgpack.Encoder().encode
            peer, _ = engine.recv_multipart()  # The engine greets with an empty command.
            self._engine.remove_folder()
            self._reporter = Reporter(
                self._driver, str(self.host), lambda r: engine.send_multipart([peer, encode(r)])
            )
            while self._reporter.turn(self._commands()):
                pass
            while True:
                time.sleep(3600)
