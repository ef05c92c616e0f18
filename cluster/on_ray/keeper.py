"""The process that keeps a private Ray, and removes every trace of it when its owner has gone.

It is run as `python -m lockstep.cluster.on_ray.keeper CHANNEL CPUS OWNER`. It imports nothing of
Ray, which runs in a child, so nothing that Ray does can keep it from clearing up.
"""

import ctypes
import os
import secrets
import select
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from lockstep.cluster.short_path import short_path

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_FOLDER = 32  # Ray puts some 70 bytes after it in its sockets' paths.


def sealed_environment(home: Path) -> dict[str, str]:
    """Settings with which Ray stays on loopback and contacts nobody."""
    # With this file, Ray does not ask cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off:",  # Ray reports even that reports are off.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback, and no look-up of a public route.
    }


def _end_descendants() -> None:
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        with suppress(ChildProcessError):
            os.wait()


def _run_ray(channel: Connection, cpus: float, folder: Path) -> None:
    log = os.open(folder / "keeper.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    os.environ.update(sealed_environment(folder), TMPDIR=str(folder))

    from lockstep.cluster.on_ray.private_ray import serve

    serve(channel, cpus, folder)


def main() -> None:
    channel, cpus, owner = Connection(int(sys.argv[1])), float(sys.argv[2]), int(sys.argv[3])
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay our descendants.
    stops = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    folder = Path(tempfile.mkdtemp(prefix="ls-"))
    keeper = os.getpid()
    try:
        channel.send_bytes(os.fsencode(folder))
        if (child := os.fork()) == 0:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
            with short_path(folder, _LONGEST_FOLDER) as short:
                _run_ray(channel, cpus, short)
            return
        channel.close()
        # A fork of the owner may hold our input open, so watch the owner itself too.
        while os.getppid() == owner and not select.select([sys.stdin], [], [], 0.1)[0]:
            while ended := os.waitpid(-1, os.WNOHANG)[0]:
                if ended == child:
                    return
            if signal.sigpending() & (stops - {signal.SIGCHLD}):
                return
    finally:
        if os.getpid() == keeper:
            _end_descendants()
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
