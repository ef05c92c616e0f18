"""Replicas that are Ray actors. Recovery decides what happens to them, and this carries it out.

Here are the sockets, threads and clock that `fleet/recovery.py` does without. Whatever may block
runs on a thread of its own and comes back as an event.
"""

import io
import logging
import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec
import zmq
from msgspec.structs import replace

from lockstep.cluster.devices import Device
from lockstep.cluster.fleet import events
from lockstep.cluster.fleet.events import Action, Event
from lockstep.cluster.fleet.groups import first_order
from lockstep.cluster.fleet.recovery import Recovery
from lockstep.cluster.fleet.router import Router
from lockstep.cluster.fleet.status import Status
from lockstep.cluster.interface import Deployment
from lockstep.cluster.model import Model
from lockstep.cluster.on_ray.first_groups import pin, start_error
from lockstep.cluster.replica.blueprint import Blueprint, Profile
from lockstep.cluster.replica.launch import Diagnosis, Launched, Launcher, Order, StartFailure
from lockstep.cluster.replica.recompute import standard_check
from lockstep.cluster.replica.sockets import Connection
from lockstep.cluster.replica.wire import Command, Fault, Report
from lockstep.cluster.settings import Settings
from lockstep.cluster.weights.link import WeightServer
from lockstep.cluster.weights.updates import StagedVersion
from lockstep.scheduler.messages import Staged, Update
from lockstep.scheduler.sharing import thinned

logger = logging.getLogger("lockstep")

_TICK_SECONDS = 0.25
_STATUS_SECONDS = 0.5
_CLOSE_SECONDS = 5.0
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Report).decode


class _Clock:
    """It stops while nobody polls, so that no deadline passes while recovery cannot act."""

    def __init__(self) -> None:
        self._now, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - before, 2.0)
        return self._now


class OnRay(Deployment):
    def __init__(
        self, settings: Settings, model: Model, device: Device, launcher: Launcher
    ) -> None:
        super().__init__(settings, model, device)
        self._launcher = launcher
        self._weight_server: WeightServer | None = None
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._actions: deque[Action] = deque()
        self._updates: list[Update] = []
        # A file object, so that a late `wake` finds it closed and not reused.
        self._bell = io.FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+")
        self._bell_lock = threading.RLock()  # A signal handler may call `wake` too.
        self._poller = zmq.Poller()
        self._bell_number = self._bell.fileno()
        self._poller.register(self._bell_number, zmq.POLLIN)
        self._connections: dict[str, Connection] = {}  # by group; the starting threads add to it
        self._serving: dict[int, tuple[Launched, Connection]] = {}  # by replica
        self._threads: list[threading.Thread] = []
        self._clock, self._ticked, self._published = _Clock(), 0.0, 0.0
        self._began = time.monotonic()
        self._kinds = [blueprint.settings for blueprint in self.blueprints]  # each replica's
        self._standard = standard_check(model.spec.vocab_size, model.max_length, self._kinds)
        for index, kind in enumerate(self._kinds):
            self._carry_out(events.Start(index, first_order(kind, self._standard)))

    def wake(self) -> None:
        with self._bell_lock, suppress(ValueError):
            self._bell.write((1).to_bytes(8, "little"))

    def _first_profile(self) -> Profile:
        started: list[events.Started] = []
        while len(started) < len(self.blueprints):
            match self._events.get():
                case events.StartFailed(index, failure):
                    raise start_error(self.blueprints[index], failure)
                case events.Started() as event:
                    started.append(event)
        groups = [event.group for event in sorted(started, key=lambda event: event.replica)]
        profile, self.blueprints = pin(self.blueprints, groups)
        self.router = Router(len(started))
        took, can_join = time.monotonic() - self._began, self._launcher.hosts_can_join
        self._recovery = Recovery(self._kinds, self.router, self._standard, took, can_join)
        for event in started:
            self._handle(event)
        while self.error or not self.status().healthy:  # The ranks disagreed in their check.
            self.poll(None)
        self._publish()
        return profile

    def _offer(self, version: StagedVersion) -> Staged:
        if self._weight_server is None:
            interface = self.blueprint.settings.network_interface
            self._weight_server = WeightServer(self._launcher.own_address(interface))
        return self._weight_server.offer(version)

    def _updated(self, staged: Staged) -> None:
        self.blueprints = [
            replace(each, setup=replace(each.setup, staged=staged), pinned=self.profile.identity)
            for each in self.blueprints
        ]
        self._handle(events.Updated())

    def investigate(self, mismatch: events.Audited) -> None:
        self._handle(mismatch)

    def _blueprint_for(self, index: int) -> Blueprint:
        blueprint = self.blueprints[index]
        if blueprint.pinned and (result := self._recovery.model_result):
            return replace(blueprint, pinned=replace(blueprint.pinned, model_result=result))
        return blueprint

    def flush(self) -> None:
        self._handle(events.Submitted())

    def _poll(self, timeout: float | None) -> list[Update]:
        self.flush()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.error:
            wait = 0.0 if self._updates else min(deadline - time.monotonic(), _TICK_SECONDS)
            ready = dict(self._poller.poll(max(0, math.ceil(wait * 1000))))
            if self._bell_number in ready:
                self._bell.read(8)
            for index, (group, connection) in list(self._serving.items()):
                if connection.socket in ready:
                    self._receive(index, connection)
                elif connection.lost in ready and index in self._serving:
                    message = f"the driver on {group.driver} died, froze or was cut off"
                    self._handle(events.Disconnected(index, Fault("lost", message)))
            while not self._events.empty():
                self._handle(self._events.get())
            now = time.monotonic()
            if now >= self._ticked + _TICK_SECONDS:
                self._ticked = now
                self._handle(events.Tick())
            if (ready and not self.router) or now > self._published + _STATUS_SECONDS:
                self._publish()
            if ready or self._updates or now >= deadline:
                break
        updates, self._updates = self._updates, []
        if self.error and not updates:
            raise self.error
        return updates

    def _receive(self, index: int, connection: Connection) -> None:
        """One step's updates at a time, as a caller of `LLMEngine.step` expects."""
        before = len(self._updates)
        while len(self._updates) == before and self._hears(index, connection):
            self._handle(events.Reported(index, _decode(connection.socket.recv())))

    def _hears(self, index: int, connection: Connection) -> bool:
        serves = index in self._serving and self._serving[index][1] is connection
        return serves and bool(connection.socket.poll(0))

    def _handle(self, event: Event) -> None:
        if not self.error:
            # Should Ctrl-C land here, the next call carries out the rest.
            self._actions += self._recovery.handle(event, self._clock())
            while self._actions:
                self._carry_out(self._actions.popleft())

    def _carry_out(self, action: Action) -> None:
        match action:
            case events.Deliver(updates):
                self._updates += updates
            case events.Send(index, command):
                message = _encode(replace(command, add=thinned(command.add)))
                with suppress(zmq.Again):  # Its driver is gone, which the poll will show.
                    self._serving[index][1].socket.send(message, zmq.NOBLOCK)
            case events.Start(index, order):
                blueprint = self._blueprint_for(index)
                self._in_background(lambda: self._start(index, blueprint, order))
            case events.Serve(index, group):
                connection = self._connections[group.id]
                self._serving[index] = group, connection
                for socket in (connection.socket, connection.lost):
                    self._poller.register(socket, zmq.POLLIN)
                self._published = 0.0
            case events.Stop(index, group_id, diagnose):
                if index in self._serving and self._serving[index][0].id == group_id:
                    connection = self._serving.pop(index)[1]
                    for socket in (connection.socket, connection.lost):
                        self._poller.unregister(socket)
                self._connections.pop(group_id).close()
                self._published = 0.0
                self._in_background(lambda: self._stop(index, group_id, diagnose))
            case events.Scout(index, ranks, avoid):
                self._in_background(lambda: self._scout(index, ranks, avoid))
            case events.Log(text):
                logger.warning("%s", text)
            case events.GiveUp(error):
                self.error = error
                self._close()

    def _in_background(self, work: Callable[[], Event]) -> None:
        def run() -> None:
            self._events.put(work())
            self.wake()

        thread = threading.Thread(target=run, name="lockstep-supervisor", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _start(self, index: int, blueprint: Blueprint, order: Order) -> Event:
        try:
            group = self._launcher.start(blueprint, order)
            outcome = group if isinstance(group, StartFailure) else self._connect(index, group)
        except Exception as error:
            outcome = StartFailure.unforeseen(error)
        if isinstance(outcome, StartFailure):
            return events.StartFailed(index, outcome)
        return events.Started(index, outcome)

    def _connect(self, index: int, group: Launched) -> Launched | StartFailure:
        silence = self._kinds[index].heartbeat_timeout
        try:
            connection = Connection(zmq.DEALER, group.endpoint, silence)
        except (ConnectionError, zmq.ZMQError) as error:
            self._stop(index, group.id, False)
            message = f"cannot reach the driver on {group.driver}: {error}"
            return StartFailure("lost", message, {group.driver.node: str(group.driver)})
        with suppress(zmq.Again):
            connection.socket.send(_encode(Command()), zmq.NOBLOCK)
        self._connections[group.id] = connection
        if self.error and self._connections.pop(group.id, None):
            connection.close()
        return group

    def _stop(self, index: int, group: str, diagnose: bool) -> Event:
        diagnosis = Diagnosis()
        with suppress(Exception):  # If Ray has failed, the next start says how.
            diagnosis = self._launcher.stop(group, diagnose)
        return events.Stopped(index, group, diagnosis)

    def _scout(self, index: int, ranks: int, avoid: frozenset[str]) -> Event:
        has_room = False
        with suppress(Exception):  # The group that serves has no need of Ray.
            has_room = self._launcher.has_room(self.blueprints[index], ranks, avoid)
        return events.Scouted(index, has_room)

    def _publish(self) -> None:
        if not self.error:
            self._published = time.monotonic()
            for node in self._launcher.publish(_encode(self.status())):
                self._handle(events.Readmitted(node))

    def status(self) -> Status:
        status = self._recovery.status(stopped=self.error is not None)
        return replace(status, audits=replace(self.audits))

    def _close(self) -> None:
        with self._bell_lock:
            if self._bell.closed:
                return
            self._bell.close()
        self._serving.clear()
        with suppress(KeyError):
            while True:
                self._connections.popitem()[1].close()
        self._launcher.close()
        if self._weight_server:
            self._weight_server.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # The collector may close an engine.
                thread.join(max(0.0, deadline - time.monotonic()))
