"""One rank and its driver in the caller's process. Each poll runs a step."""

import gc
import math
import os
import socket
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from importlib.metadata import version

from lockstep.cluster.devices import Device, own_gpu
from lockstep.cluster.fleet.router import Router
from lockstep.cluster.fleet.status import ReplicaStatus, Status
from lockstep.cluster.interface import Deployment
from lockstep.cluster.model import Model
from lockstep.cluster.replica.blueprint import Host, Profile, profile_of
from lockstep.cluster.replica.driver import Driver
from lockstep.cluster.replica.wire import Load
from lockstep.cluster.settings import Settings
from lockstep.kernels import host
from lockstep.scheduler.messages import Holding, Reply, Step, Update
from lockstep.workers.collectives import Alone
from lockstep.workers.worker import Seat, Worker

_RARELY = 1000


class OwnRank:
    """A driver's `Ranks`, when its one rank is in the same thread."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._runner = worker, worker.runner
        self._replies: deque[Reply] = deque()

    def send(self, step: Step) -> None:
        self._runner.start(step, self._replies.append)

    def receive(self, in_flight: Sequence[Step]) -> list[Reply]:
        return [self._replies.popleft() if self._replies else self._runner.finish()]

    def hold(self, holding: Holding) -> list[str]:
        return [self._worker.hold(holding)]


class InProcess(Deployment):
    def __init__(self, settings: Settings, model: Model, device: Device) -> None:
        super().__init__(settings, model, device)
        cores, own = host.cores(), version("lockstep-serve")
        self._host = Host("", socket.gethostname(), "in process", os.getpid(), cores, own)
        self._load, self._woken = Load(), threading.Event()
        threads = math.ceil(self.blueprint.settings.cpus_per_rank or cores)
        seat = Seat(threads, gpu=own_gpu() if device == "cuda" else None)
        loader = ThreadPoolExecutor(1)
        self._worker = loader.submit(Worker, self.blueprint.setup, Alone(), seat)
        loader.shutdown(wait=False)

    def _first_profile(self) -> Profile:
        worker = self._worker.result()
        self.profile = profile_of([worker.readiness], self.blueprint, worker.runner.overlaps)
        worker.allocate(self.profile.limits.pages)
        self.router = Router(1)
        self._start_driver()
        # A GPU idles while a full collection walks all of torch, so make those rare. Freezing the
        # heap would keep the caller's garbage alive, and with it perhaps this engine.
        if worker.runner.overlaps:
            young, middle, old = self._thresholds = gc.get_threshold()
            gc.set_threshold(young, middle, max(old, _RARELY))
        return self.profile

    def _start_driver(self) -> None:
        worker = self._worker.result()
        worker.forget_requests()
        self._driver = Driver(self.profile.limits, OwnRank(worker), [str(self._host)])
        self.router.reclaim(0)
        self.router.open(0, self.profile.limits)

    def _poll(self, timeout: float | None) -> list[Update]:
        try:
            self.flush()
            report = self._driver.step()
        except BaseException:
            # Ctrl-C may land anywhere in a step. Starting afresh keeps the engine usable.
            self._start_driver()
            raise
        self._load = report.load
        if report.held:
            self.router.confirm(0, report.held[0])
        elif self._is_idle() and self._woken.wait(timeout):
            self._woken.clear()
        updates, in_order = self.router.deliver(report.updates)
        if not in_order:  # Ctrl-C landed between a step and its delivery.
            self._start_driver()
        return updates

    def _is_idle(self) -> bool:
        router = self.router
        return router.settled and (not router or router.paused or router.holding.asleep)

    def flush(self) -> None:
        for _, command in () if self.error else self.router.commands():
            self._driver.apply(command)

    def wake(self) -> None:
        self._woken.set()

    def status(self) -> Status:
        load = self._load
        replica = ReplicaStatus(
            "stopped" if self.error else "serving",
            self._host,
            [self._host],
            self.router.requests_on(0),
            load.running,
            load.pages_used / self.profile.limits.pages,
            0,
            self.blueprint.setup.device,
            tensor_parallel_size=1,
            kv_usage_by_kind=load.shares(self.profile.limits),
        )
        model, queued = self.blueprint.settings.model, self.router.queued
        return Status(model, 1, [replica], queued, load.preemptions, 0, audits=copy(self.audits))

    def _close(self) -> None:
        if thresholds := vars(self).pop("_thresholds", None):
            gc.set_threshold(*thresholds)
        for holder_of_weights in ("_driver", "_worker"):
            vars(self).pop(holder_of_weights, None)
