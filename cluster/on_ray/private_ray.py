"""A launcher on a Ray of its own, for when no cluster is at hand.

The caller's process never joins that Ray, so its environment, its signal handlers and any later
`ray.init()` are as they would be without Lockstep.
"""

import math
import os
import shutil
import signal
import site
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import msgspec
from msgspec import Struct

from lockstep.cluster import errors
from lockstep.cluster.errors import ClusterError
from lockstep.cluster.on_ray.output import Follower
from lockstep.cluster.replica.blueprint import Blueprint, Diagnosis, Launched
from lockstep.cluster.settings import Settings
from lockstep.kernels import host
from lockstep.workers.identity import cache_folder
from lockstep.workers.sizing import DoesNotFitError

_OBJECT_STORE_BYTES = 80 << 20  # Ray's least. No step passes through it.
_OUTPUT = "actors.log"
_QUIET = {
    # Ray would start an idle Python for each CPU.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Nobody can read these, and whatever takes one rank's core holds up all the ranks.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
}


class _Start(Struct, tag=True):
    blueprint: Blueprint
    least_ranks: int
    wait: float


class _Stop(Struct, tag=True):
    replica: str
    diagnose: bool


class _Failure(Struct, tag=True):
    kind: str
    message: str
    notes: list[str]


class _Success(Struct, tag=True):
    value: msgspec.Raw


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


class PrivateRay:
    def __init__(self, settings: Settings) -> None:
        ranks = settings.tensor_parallel_size * settings.data_parallel_size
        # Twice over, so that a new group need not wait for a frozen one to be ended.
        cpus = max(host.cores(), 2 * ranks * math.ceil(settings.cpus_per_rank or 1))
        self._channel, theirs = Pipe()
        self._lock = threading.Lock()
        with theirs:
            arguments = [str(theirs.fileno()), str(cpus), str(os.getpid())]
            self._keeper = subprocess.Popen(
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
                f"the private Ray's keeper exited with {self._keeper.wait()}"
            ) from None
        self._output = Follower(self._folder / _OUTPUT)

    def _call(self, order: _Start | _Stop) -> msgspec.Raw:
        try:
            with self._lock:
                self._channel.send_bytes(msgspec.msgpack.encode(order))
                answer = msgspec.msgpack.decode(
                    self._channel.recv_bytes(), type=_Success | _Failure
                )
        except (EOFError, OSError):
            raise errors.RayEndedError("the private Ray has ended") from None
        if isinstance(answer, _Success):
            return answer.value
        kind = {**vars(errors), "DoesNotFitError": DoesNotFitError}.get(answer.kind)
        error = kind(answer.message) if kind else ClusterError(f"{answer.kind}: {answer.message}")
        for note in answer.notes:
            error.add_note(note)
        raise error

    def start(self, blueprint: Blueprint, least_ranks: int, wait: float) -> Launched:
        return msgspec.msgpack.decode(
            self._call(_Start(blueprint, least_ranks, wait)), type=Launched
        )

    def stop(self, replica: str, diagnose: bool) -> Diagnosis:
        return msgspec.msgpack.decode(self._call(_Stop(replica, diagnose)), type=Diagnosis)

    def has_room(self, blueprint: Blueprint, ranks: int) -> bool:
        return False  # One host gains no room by waiting.

    def publish(self, status: bytes) -> None:
        """Nobody else can join a private Ray to read it."""

    def close(self) -> None:
        self._keeper.terminate()
        if self._keeper.wait() != 0:  # It was killed before it could clear up.
            with suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
            shutil.rmtree(self._folder, ignore_errors=True)
        self._output.close()
        if self._keeper.stdin:
            self._keeper.stdin.close()
        with self._lock:
            self._channel.close()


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


def serve(channel: Connection, cpus: float, folder: Path) -> None:
    """The keeper's child: starts Ray, and carries out its owner's orders."""
    launcher = None
    while True:
        try:
            order = msgspec.msgpack.decode(channel.recv_bytes(), type=_Start | _Stop)
        except EOFError:
            return
        answer: _Success | _Failure
        try:
            from lockstep.cluster.on_ray.launcher import RayLauncher

            if launcher is None:
                _start_ray(cpus, folder)
                launcher = RayLauncher(None, str(folder / _OUTPUT))
            result = (
                launcher.start(order.blueprint, order.least_ranks, order.wait)
                if isinstance(order, _Start)
                else launcher.stop(order.replica, order.diagnose)
            )
            answer = _Success(msgspec.Raw(msgspec.msgpack.encode(result)))
        except Exception as error:
            answer = _Failure(type(error).__name__, str(error), getattr(error, "__notes__", []))
        channel.send_bytes(msgspec.msgpack.encode(answer))
