"""Replicas that are Ray actors, and their recovery. Recovery is recomputation."""

import io
import logging
import os
import queue
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec
import zmq
from msgspec.structs import replace

from lockstep.cluster.devices import Device
from lockstep.cluster.errors import NoCapacityError, RankLostError, RankMismatchError
from lockstep.cluster.fleet.router import Router
from lockstep.cluster.fleet.status import ReplicaStatus, State, Status
from lockstep.cluster.interface import Deployment
from lockstep.cluster.model import Model
from lockstep.cluster.on_ray.restarter import Event, RoomToGrow, Setback, Stopped, Supervisor
from lockstep.cluster.replica.blueprint import Launched, Launcher, Profile
from lockstep.cluster.replica.rank_check import check_identities
from lockstep.cluster.replica.sockets import Connection
from lockstep.cluster.replica.wire import Command, Fault, Load, Report
from lockstep.cluster.settings import Settings
from lockstep.scheduler.messages import Update

logger = logging.getLogger("lockstep")

_STATUS_SECONDS = 0.5
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Report).decode


@dataclass
class _Replica:
    supervisor: Supervisor
    launched: Launched | None = None
    connection: Connection | None = None
    load: Load = field(default_factory=Load)
    restarts: int = 0
    cause: str = ""  # of its last fault


class OnRay(Deployment):
    def __init__(
        self, settings: Settings, model: Model, device: Device, launcher: Launcher
    ) -> None:
        super().__init__(settings, model, device)
        self._settings, self._launcher = settings, launcher
        self._events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        # A file object, so that a late `wake` finds it closed and not reused.
        self._bell = io.FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+")
        self._poller = zmq.Poller()
        self._bell_number = self._bell.fileno()
        self._poller.register(self._bell_number, zmq.POLLIN)
        self._faults_in_a_row = self._mismatches = self._past_preemptions = 0
        self._down_since: float | None = None
        self._setback = ""
        self._published = 0.0
        self._replicas = [
            _Replica(Supervisor(launcher, self.blueprint, partial(self._tell, index)))
            for index in range(settings.data_parallel_size)
        ]

    def _tell(self, index: int, event: Event) -> None:
        self._events.put((index, event))
        self.wake()

    def wake(self) -> None:
        with suppress(ValueError):
            self._bell.write((1).to_bytes(8, "little"))

    def _first_profile(self) -> Profile:
        started: dict[int, Launched] = {}
        while len(started) < len(self._replicas):
            index, event = self._events.get()
            if isinstance(event, Setback):
                raise event.error
            if isinstance(event, Launched):
                started[index] = event
        profiles = [launched.profile for launched in started.values()]
        hosts = [launched.ranks[0] for launched in started.values()]
        check_identities([profile.identity for profile in profiles], hosts, None)
        profile = min(profiles, key=lambda profile: profile.limits.blocks)
        # Every later group must give these bits, and hold any request that is accepted now.
        longest = -(-self.blueprint.setup.max_length // profile.limits.block_size)
        setup = replace(self.blueprint.setup, least_blocks=min(profile.limits.blocks, longest))
        self.blueprint = replace(self.blueprint, setup=setup, pinned=profile.identity)
        self.router = Router(len(self._replicas), profile.limits)
        for index, launched in started.items():
            self._connect(index, launched)
        return profile

    def _poll(self, timeout: float | None) -> list[Update]:
        self.flush()
        if self._down_since is not None:
            timeout = 1.0 if timeout is None else min(timeout, 1.0)
        ready = dict(self._poller.poll(None if timeout is None else int(timeout * 1000)))
        updates: list[Update] = []
        for index, replica in enumerate(self._replicas):
            if replica.connection and replica.connection.socket in ready:
                updates += self._receive(index, replica.connection)
            elif replica.connection and replica.connection.lost in ready:
                driver = replica.launched and replica.launched.driver
                self._lose(
                    index, Fault("lost", f"the driver on {driver} died, froze or was cut off")
                )
        if self._bell_number in ready and not self.error:
            self._bell.read(8)
        while not self._events.empty() and not self.error:
            updates += self._handle(*self._events.get())
        self._check_capacity()
        if self.error and not updates:
            raise self.error
        if (ready and not self.router) or time.monotonic() > self._published + _STATUS_SECONDS:
            self._publish()
        return updates

    def flush(self) -> None:
        for index, command in self.router.commands():
            if connection := self._replicas[index].connection:
                with suppress(zmq.Again):  # Its driver is gone, which the poll will show.
                    connection.socket.send(_encode(command), zmq.NOBLOCK)

    def _receive(self, index: int, connection: Connection) -> list[Update]:
        updates: list[Update] = []
        # One step's at a time, as a caller of `LLMEngine.step` expects.
        while not updates and connection.socket.poll(0):
            report = _decode(connection.socket.recv())
            if report.fault:
                self._lose(index, report.fault)
                break
            self._replicas[index].load = report.load
            if updates := self.router.deliver(report.updates):
                self._faults_in_a_row = 0
        return updates

    def _connect(self, index: int, launched: Launched) -> None:
        replica = self._replicas[index]
        replica.launched = launched
        try:
            connection = Connection(zmq.DEALER, launched.endpoint, self._settings.heartbeat_timeout)
        except ConnectionError as error:
            self._lose(index, Fault("lost", f"the driver on {launched.driver} is gone: {error}"))
            return
        replica.connection, self._down_since = connection, None
        with suppress(zmq.Again):
            connection.socket.send(_encode(Command()), zmq.NOBLOCK)
        self._poller.register(connection.socket, zmq.POLLIN)
        self._poller.register(connection.lost, zmq.POLLIN)
        self.router.open(index)
        self._publish()

    def _disconnect(self, replica: _Replica) -> None:
        if replica.connection:
            self._poller.unregister(replica.connection.socket)
            self._poller.unregister(replica.connection.lost)
            replica.connection.close()
        self._past_preemptions += replica.load.preemptions
        replica.connection, replica.launched, replica.load = None, None, Load()

    def _rebuild(self, index: int, fault: Fault | None) -> None:
        self._disconnect(self._replicas[index])
        self.router.close(index)
        self._replicas[index].supervisor.rebuild(self.blueprint, fault)
        if not any(replica.connection for replica in self._replicas):
            self._down_since = self._down_since or time.monotonic()
        self._publish()

    def _lose(self, index: int, fault: Fault) -> None:
        error: Exception = RankLostError(fault.message)
        if mismatch := fault.mismatch:
            self._mismatches += 1
            name = self.router.name(mismatch.request)
            error = RankMismatchError(mismatch.step, name, mismatch.answers)
        if fault.traceback:
            error.add_note(fault.traceback.rstrip())
        self._faults_in_a_row += self.router.requests_on(index) > 0
        if max(self._faults_in_a_row, 1) > self._settings.max_restarts:
            self._give_up(error)
            return
        replica = self._replicas[index]
        replica.restarts, replica.cause = replica.restarts + 1, str(error)
        told = "\n".join([str(error), *getattr(error, "__notes__", ())])
        logger.warning("restarting replica %d (restart %d): %s", index, replica.restarts, told)
        self._rebuild(index, fault)

    def _handle(self, index: int, event: Event) -> list[Update]:
        replica = self._replicas[index]
        match event:
            case Launched():
                hosts = ", ".join(dict.fromkeys(map(str, event.ranks)))
                logger.warning(
                    "replica %d is back with %d ranks on %s", index, len(event.ranks), hosts
                )
                self._connect(index, event)
            case Stopped(fault, diagnosis):
                for host in diagnosis.unreachable:
                    logger.warning("replica %d has lost the host %s", index, host)
                # Silence, or a lost host, is nothing that a request can cause.
                ended = fault is not None and (fault.kind != "lost" or diagnosis.died)
                cause = replica.cause if ended and not diagnosis.unreachable else None
                if failures := self.router.reclaim(index, cause):
                    self._faults_in_a_row = 0
                return failures
            case RoomToGrow() if replica.connection:
                logger.warning(
                    "regrouping replica %d, since there is room for all its ranks", index
                )
                self._rebuild(index, None)
            case Setback(error, final):
                self._setback = f": {error}"
                if final:
                    self._give_up(error)
        return []

    def _check_capacity(self) -> None:
        limit = self._settings.capacity_timeout
        if not self.error and self._down_since and time.monotonic() > self._down_since + limit:
            message = f"no replica came back within capacity_timeout ({limit:g} s){self._setback}"
            self._give_up(NoCapacityError(message))

    def _give_up(self, error: Exception) -> None:
        self.error = error
        self._close()

    def _publish(self) -> None:
        if not self.error:
            self._published = time.monotonic()
            self._launcher.publish(_encode(self.status()))

    def status(self) -> Status:
        replicas = []
        for index, replica in enumerate(self._replicas):
            launched, load = replica.launched, replica.load
            state: State = "stopped" if self.error else "serving" if launched else "recovering"
            replicas.append(
                ReplicaStatus(
                    state,
                    launched.driver if launched else None,
                    launched.ranks if launched else [],
                    self.router.requests_on(index),
                    load.running,
                    load.blocks_used / launched.profile.limits.blocks if launched else 0.0,
                    replica.restarts,
                )
            )
        preemptions = self._past_preemptions + sum(r.load.preemptions for r in self._replicas)
        model, size = self._settings.model, self._settings.tensor_parallel_size
        return Status(model, size, replicas, self.router.queued, preemptions, self._mismatches)

    def _close(self) -> None:
        if self._bell.closed:
            return
        self._bell.close()
        for replica in self._replicas:
            replica.supervisor.close()
            self._disconnect(replica)
        self._launcher.close()
        for replica in self._replicas:
            replica.supervisor.join(5)
