"""A launcher on a Ray of its own, for when no cluster is at hand.

The caller's process never joins that Ray, so its environment, its signal handlers and any later
`ray.init()` are as they would be without Lockstep.
"""

import logging
import math
import os
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from lockstep.cluster.errors import ClusterError, RayEndedError
from lockstep.cluster.kinds import kinds_of, ranks_of
from lockstep.cluster.on_ray.output import Follower
from lockstep.cluster.replica.blueprint import Blueprint
from lockstep.cluster.replica.launch import Diagnosis, Launched, Order, StartFailure
from lockstep.cluster.settings import Settings
from lockstep.kernels import host
from lockstep.workers.loading.identity import cache_folder

logger = logging.getLogger("lockstep")

_TRIES = 3  # Ray gives its own start 30 s, which a busy host can miss.
_WATCH_SECONDS = 0.5
_OBJECT_STORE_BYTES = 80 << 20  # Ray's least. No step passes through it.
_OUTPUT = "actors.log"
_QUIET = {
    # Ray would start an idle Python for each CPU.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # It would also keep the Python of an actor that was ended while it started.
    "num_workers_soft_limit": 0,
    # Nobody can read these, and whatever takes one rank's core holds up all the ranks.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
}


class _Start(Struct, tag=True):
    blueprint: Blueprint
    order: Order


class _Stop(Struct, tag=True):
    group: str
    diagnose: bool


def _environment() -> dict[str, str]:
    """The keeper has a home of its own, so name what is usually found through this one."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        "PYTHONUSERBASE": site.getuserbase(),
        "HF_HOME": str(cache / "huggingface"),
        "LOCKSTEP_CACHE": str(cache_folder()),
        "TRITON_CACHE_DIR": str(Path.home() / ".triton" / "cache"),
        "OPENBLAS_NUM_THREADS": "1",
    } | {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}


class _Keeper:
    """One life of a private Ray, as its owner sees it."""

    def __init__(self, cpus: int) -> None:
        self._channel, theirs = Pipe()
        self._lock = threading.Lock()
        with theirs:
            arguments = [str(theirs.fileno()), str(cpus), str(os.getpid())]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lockstep.cluster.on_ray.keeper", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment(),
                start_new_session=True,  # Ctrl-C is for the caller to handle.
            )
        try:
            self._folder = Path(os.fsdecode(self._channel.recv_bytes()))
        except EOFError:
            raise ClusterError(
                f"the private Ray's keeper exited with {self._process.wait()}"
            ) from None
        self._output = Follower(self._folder / _OUTPUT)

    def call(self, request: _Start | _Stop) -> bytes:
        try:
            with self._lock:
                self._channel.send_bytes(msgspec.msgpack.encode(request))
                return self._channel.recv_bytes()
        except (EOFError, OSError):
            raise RayEndedError("the private Ray has ended") from None

    def close(self) -> None:
        self._process.terminate()
        if self._process.wait() != 0:  # It was killed before it could clear up.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            shutil.rmtree(self._folder, ignore_errors=True)
        self._output.close()
        if self._process.stdin:
            self._process.stdin.close()
        with self._lock:
            self._channel.close()


class PrivateRay:
    hosts_can_join = False

    def __init__(self, settings: Settings) -> None:
        cpus = sum(ranks_of(k) * math.ceil(k.cpus_per_rank or 1) for k in kinds_of(settings))
        # Twice over, so that a new group need not wait for a frozen one to be ended.
        self._cpus = max(host.cores(), 2 * cpus)
        self._keeper = _Keeper(self._cpus)
        self._lock, self._closed = threading.RLock(), False

    def start(self, blueprint: Blueprint, order: Order) -> Launched | StartFailure:
        """If Ray has ended or does not come up, it is started afresh."""
        tries = 0
        while True:
            keeper, tries = self._keeper, tries + 1
            outcome: Launched | StartFailure
            try:
                answer = keeper.call(_Start(blueprint, order))
                outcome = msgspec.msgpack.decode(answer, type=Launched | StartFailure)
            except RayEndedError as error:
                outcome = StartFailure("ray_ended", str(error))
            if isinstance(outcome, Launched) or outcome.code != "ray_ended" or tries == _TRIES:
                return outcome
            with self._lock:
                if self._closed:
                    return outcome
                if self._keeper is keeper:  # Another replica's thread may have been first.
                    logger.warning("starting Ray again, since %s", outcome.message)
                    keeper.close()
                    self._keeper = _Keeper(self._cpus)

    def stop(self, group: str, diagnose: bool) -> Diagnosis:
        try:
            return msgspec.msgpack.decode(self._keeper.call(_Stop(group, diagnose)), type=Diagnosis)
        except RayEndedError:
            return Diagnosis()

    def has_room(self, blueprint: Blueprint, ranks: int, avoid: frozenset[str]) -> bool:
        return False  # One host gains no room by waiting.

    def own_address(self, interface: str | None) -> str:
        return "127.0.0.1"

    def publish(self, status: bytes) -> list[str]:
        return []  # Nobody else can join a private Ray to read it.

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._keeper.close()


def _start_ray(cpus: float, folder: Path) -> None:
    import ray
    from ray._private.node import Node

    # An autoscaler, a usage reporter and a log forwarder: seconds and 300 MB that serve nothing
    # here, and that `ray.init` has no switch for. Should Ray rename one, it merely runs again.
    for starter in ("start_monitor", "start_api_server", "start_log_monitor"):
        setattr(Node, starter, lambda *_, **__: None)
    ray.init(
        address="local",
        num_cpus=math.ceil(cpus),
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        log_to_driver=False,
        _temp_dir=str(folder),
        # At Ray's own niceness of 15, any other busy program would all but stop the ranks.
        _system_config=_QUIET | {"worker_niceness": os.nice(0)},
    )


def _end_with_ray() -> None:
    """Exit if one of Ray's servers does. The keeper then ends the rest, which its owner notices."""
    servers = [p for p in psutil.Process().children() if p.name() in ("raylet", "gcs_server")]
    with suppress(psutil.Error):
        while all(server.status() != psutil.STATUS_ZOMBIE for server in servers):
            time.sleep(_WATCH_SECONDS)
    os._exit(1)


def serve(channel: Connection, cpus: float, folder: Path) -> None:
    """The keeper's child: starts Ray, and carries out its owner's orders."""
    with suppress(EOFError):
        try:
            _start_ray(cpus, folder)
        except Exception as error:
            message = f"the private Ray did not start: {error}"
            failure = StartFailure("ray_ended", message, traceback=traceback.format_exc())
            while channel.recv_bytes():
                channel.send_bytes(msgspec.msgpack.encode(failure))
        threading.Thread(target=_end_with_ray, daemon=True).start()
        _obey(channel, folder)


def _obey(channel: Connection, folder: Path) -> None:
    import ray

    from lockstep.cluster.on_ray.launcher import RayLauncher

    launcher = RayLauncher(None, str(folder / _OUTPUT))
    while True:
        request = msgspec.msgpack.decode(channel.recv_bytes(), type=_Start | _Stop)
        answer: Launched | StartFailure | Diagnosis
        if isinstance(request, _Stop):
            answer = launcher.stop(request.group, request.diagnose)
        elif not any(node["Alive"] for node in ray.nodes()):
            answer = StartFailure("ray_ended", "the private Ray's raylet no longer answers")
        else:
            try:
                answer = launcher.start(request.blueprint, request.order)
            except Exception as error:
                answer = StartFailure.unforeseen(error)
        channel.send_bytes(msgspec.msgpack.encode(answer))
