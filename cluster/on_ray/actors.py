"""The Ray actors. Ray starts and ends them, and carries none of their steps."""

import os
import socket
import threading
from importlib.metadata import version

import msgspec
import psutil
import ray
import zmq
from msgspec.structs import replace

from lockstep.cluster.errors import HostRefusedError
from lockstep.cluster.on_ray.joined import assigned_gpu
from lockstep.cluster.on_ray.output import print_to
from lockstep.cluster.replica.blueprint import Blueprint, Endpoint, Host, Profile
from lockstep.cluster.replica.bus import DriverBus, RankBus
from lockstep.cluster.replica.driver import Driver
from lockstep.cluster.replica.sockets import Listener
from lockstep.cluster.replica.wire import Command, Faulted, Load, Report
from lockstep.kernels import host as this_host
from lockstep.scheduler.messages import Reply, Step
from lockstep.workers.collectives import (
    Alone,
    Group,
    MemoryAddress,
    SharedMemoryGroup,
    StoreAddress,
    TorchGroup,
)
from lockstep.workers.sharding import Shard
from lockstep.workers.worker import Readiness, Seat, Worker

# Far below any real device, so only a step that hangs is late.
_SLOWEST_FLOPS = {"cpu": 2e8, "cuda": 1e12}


def _own_address(interface: str | None) -> str:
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
            _own_address(blueprint.settings.network_interface),
            os.getpid(),
            this_host.cores(),
            version("lockstep-serve"),
        )
        return self.host


class WorkerActor(_Actor):
    def fetch(self) -> None:
        """Find or download the weights before joining, so no peer waits in a collective."""
        self.blueprint.setup.source.weight_files()

    def open_group(self, size: int, shared_memory: bool) -> MemoryAddress | StoreAddress:
        return SharedMemoryGroup.open(size) if shared_memory else TorchGroup.open(self.host.address)

    def join(
        self, address: MemoryAddress | StoreAddress | None, rank: int, size: int, seat: Seat
    ) -> None:
        """Connect to the other ranks. It comes before the load, so that its deadline is short."""
        if self.blueprint.setup.device == "cuda":
            seat = replace(seat, gpu=assigned_gpu())
            interface = self.blueprint.settings.network_interface or _interface_of(
                self.host.address
            )
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self._seat = seat
        self._group: Group = Alone()
        if isinstance(address, MemoryAddress):
            spin = seat.threads * seat.ranks_on_host <= self.host.cores
            self._group = SharedMemoryGroup(address, rank, size, spin)
        elif isinstance(address, StoreAddress):
            self._group = group = TorchGroup(address, rank, size, self.host.address, seat.gpu)
            group.connect()

    def load(self) -> Readiness:
        self.worker = Worker(self.blueprint.setup, self._group, self._seat)
        return self.worker.readiness

    def connect(self, blocks: int, steps: Endpoint) -> Endpoint:
        self.worker.allocate(blocks)
        host = self.host.address if steps.key else None
        self._bus = RankBus(host, steps, self.blueprint.settings.heartbeat_timeout)
        return self._bus.endpoint

    def serve(self) -> None:
        self._bus.serve(self.worker.run)


class DriverActor(_Actor):
    def open_bus(self, one_host: bool) -> Endpoint:
        self._bus = DriverBus(None if one_host else self.host.address)
        return self._bus.endpoint

    def connect(
        self, ranks: list[Endpoint], hosts: list[Host], profile: Profile, engine_is_here: bool
    ) -> Endpoint:
        names, spec = [str(host) for host in hosts], self.blueprint.setup.spec
        self._bus.join(ranks, names, self.blueprint.settings.heartbeat_timeout)
        rate = _SLOWEST_FLOPS[profile.identity.device_class.split("-")[0]] * len(hosts)
        # A weight has two bytes, and takes two operations for each token.
        self._token_seconds = Shard(spec).weight_bytes / rate
        self._pair_seconds = 4 * len(spec.layers) * spec.heads * spec.head_dim / rate
        self._driver = Driver(profile.limits, self._run, names)
        self._engine = Listener(zmq.ROUTER, None if engine_is_here else self.host.address)
        return self._engine.endpoint

    def _run(self, step: Step) -> list[Reply]:
        allowance = sum(
            c.count * (self._token_seconds + (c.start + c.count) * self._pair_seconds)
            for c in step.chunks
        )
        return self._bus.run(step, min(self.blueprint.settings.step_timeout + allowance, 1e6))

    def serve(self) -> None:
        """Never returns: Ray ends the process, after the engine has looked into any fault."""
        engine, driver = self._engine.socket, self._driver
        encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Command).decode
        peer, _ = engine.recv_multipart()  # The engine greets with an empty command.
        self._engine.remove_folder()
        try:
            while True:
                if not driver.busy:
                    self._bus.idle_until(engine)
                while engine.poll(0):
                    driver.apply(decode(bytes(engine.recv_multipart()[1])))
                engine.send_multipart([peer, encode(driver.step())])
        except Faulted as faulted:
            engine.send_multipart([peer, encode(Report([], Load(), faulted.fault))])
            threading.Event().wait()
