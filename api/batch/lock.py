"""Keeps a second job off an output while the first lives, and not after it has died.

The rows' safety does not rest on it: a part is named by its job and content, so two writers could
only repeat each other's work.
"""

import errno
import fcntl
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lockstep.api.batch.storage import Location, StorageError

logger = logging.getLogger("lockstep")

LEASE_SECONDS = 10.0
"""A lease that is not renewed for this long, by the watcher's own clock, is a dead job's."""

_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class BusyError(ValueError):
    """A live job is writing the same output."""

    def __init__(self, file: Location) -> None:
        holder = ""
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(file.read() or b"")
            holder = f" (process {fields['pid']} on {fields['host']})"
        super().__init__(f"a live job{holder} is writing this output: it holds {file}")


def _signature(**more: object) -> bytes:
    return json.dumps({"host": socket.gethostname(), "pid": os.getpid(), **more}).encode()


class _Lease:
    """For storage without locks: a file that its holder keeps rewriting."""

    def __init__(self, file: Location) -> None:
        self._file, self._token = file, secrets.token_hex(16)
        self._beats, self._lost, self._over = 0, False, threading.Event()
        self._interval = LEASE_SECONDS / 10
        if (seen := file.read()) is not None:
            logger.info("watching %s for %g s, to see if its job lives", file, LEASE_SECONDS)
            deadline = time.monotonic() + LEASE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(self._interval)
                if (now := file.read()) is None:
                    break
                if now != seen:
                    raise BusyError(file)
        self._renew()
        time.sleep(self._interval / 2)  # Of two that start together, the later write wins.
        if self._taken():
            raise BusyError(file)
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._thread.start()

    def _renew(self) -> None:
        self._beats += 1
        self._file.write(_signature(token=self._token, beat=self._beats))

    def _taken(self) -> bool:
        return self._token.encode() not in (self._file.read() or b"")

    def _keep(self) -> None:
        while not self._lost and not self._over.wait(self._interval):
            with suppress(StorageError):  # If it lasts, the job's own writes will say so.
                self._lost = self._taken()
                if not self._lost:
                    self._renew()

    def check(self) -> None:
        if self._lost:
            raise BusyError(self._file)

    def release(self) -> None:
        self._over.set()
        self._thread.join()
        with suppress(StorageError):
            if not self._taken():
                self._file.remove()


@contextmanager
def hold(folder: Location) -> Iterator[Callable[[], None]]:
    """Gives a check that raises `BusyError` if another job has taken this one for dead."""
    if folder.local:
        file = folder.plus("/lock")
        with file.attempt("open"):
            handle = Path(file.path).open("ab", buffering=0)  # noqa: SIM115
        with handle:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BusyError(file) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS_HERE:
                    raise StorageError(f"cannot lock {file}: {error.strerror}") from None
            else:
                with suppress(OSError):  # It only makes a message better.
                    handle.truncate(0)
                    handle.write(_signature())
                yield lambda: None
                return
    lease = _Lease(folder.plus("/lease"))
    try:
        yield lease.check
    finally:
        lease.release()
