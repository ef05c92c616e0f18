"""Keeps one replica in being. Its thread does the waiting, so the other replicas go on serving."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from msgspec.structs import replace

from lockstep.cluster.errors import HostRefusedError, NoCapacityError, RayEndedError
from lockstep.cluster.replica.blueprint import Blueprint, Diagnosis, Launched, Launcher
from lockstep.cluster.replica.wire import Fault
from lockstep.workers.sizing import DoesNotFitError

logger = logging.getLogger("lockstep")

# Ray takes 5 s to end a frozen rank and free its place.
_REGROUP_SECONDS = 8.0
_RETRY_SECONDS = 1.0


@dataclass
class Stopped:
    fault: Fault | None  # None if it was stopped in order to grow
    diagnosis: Diagnosis


@dataclass
class Setback:
    """An attempt to start has failed. Unless it is final, there will be another."""

    error: Exception
    final: bool


class RoomToGrow:
    """The cluster can again hold the replica at its configured size."""


Event: TypeAlias = Launched | Stopped | Setback | RoomToGrow


class Supervisor:
    def __init__(
        self, launcher: Launcher, blueprint: Blueprint, tell: Callable[[Event], None]
    ) -> None:
        self._launcher, self._blueprint, self._tell = launcher, blueprint, tell
        self._orders: queue.SimpleQueue[tuple[Blueprint, Fault | None] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lockstep-supervisor", daemon=True)
        self._thread.start()

    def rebuild(self, pinned: Blueprint, fault: Fault | None) -> None:
        self._orders.put((pinned, fault))

    def close(self) -> None:
        self._closed.set()
        self._orders.put(None)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        size, wait = (
            self._blueprint.settings.tensor_parallel_size,
            self._blueprint.settings.placement_timeout,
        )
        try:
            launched: Launched | None = self._launcher.start(self._blueprint, size, wait)
            while launched:
                self._tell(launched)
                if (order := self._next_order(size - len(launched.ranks))) is None:
                    return
                self._blueprint, fault = order
                self._tell(Stopped(fault, self._launcher.stop(launched.id, fault is not None)))
                launched = self._regroup()
        except Exception as error:
            self._tell(Setback(error, final=True))

    def _next_order(self, missing: int) -> tuple[Blueprint, Fault | None] | None:
        while missing:
            try:
                return self._orders.get(timeout=_RETRY_SECONDS)
            except queue.Empty:
                if self._launcher.has_room(self._blueprint, missing):
                    self._tell(RoomToGrow())
                    break
        return self._orders.get()

    def _regroup(self) -> Launched | None:
        least, last = 1, ""
        while not self._closed.is_set():
            try:
                return self._launcher.start(self._blueprint, least, _REGROUP_SECONDS)
            except RayEndedError:
                raise
            except Exception as error:
                if isinstance(error, HostRefusedError):
                    refused = self._blueprint.refused_nodes | {error.node}
                    self._blueprint = replace(self._blueprint, refused_nodes=refused)
                elif isinstance(error, NoCapacityError):  # A refused host may have been mended.
                    self._blueprint = replace(self._blueprint, refused_nodes=frozenset())
                elif isinstance(error, DoesNotFitError):
                    least = min(least + 1, self._blueprint.settings.tensor_parallel_size)
                if str(error) != last and not self._closed.is_set():
                    logger.warning("cannot rebuild the replica yet: %s", last := str(error))
                self._tell(Setback(error, final=False))
                self._closed.wait(_RETRY_SECONDS)
        return None
