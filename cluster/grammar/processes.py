"""The owner's side of the helpers: starting them, talking to them and ending them."""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from msgspec import msgpack

from lockstep.cluster.grammar.messages import Job, Lexicon, Result, Round

CPU_SECONDS = 15.0
"""The backstop for one compile or one mask."""
MEMORY_BYTES = 2 << 30
ATTEMPTS = 3
"""A helper may have been killed, or have left for being idle. Then another does its work."""

_EXHAUSTED = {
    -signal.SIGPROF: "it takes far more time than its size accounts for",
    -signal.SIGABRT: "it is too large to compile or follow, or is chained too deeply",
    -signal.SIGSEGV: "it is too large to compile, or its references are chained too deeply",
}
_T = TypeVar("_T")


class HelperEnded(RuntimeError):
    def __init__(self, status: int | None) -> None:
        super().__init__(f"the grammar helper ended with status {status}")
        self.exhausted = _EXHAUSTED.get(status or 0)
        """What is wrong with the grammar, if the helper met a backstop."""


def _stop(control: socket.socket, process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's helpers alone.
        with suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)  # The nursery ends its helpers, and leaves.
        control.close()
        process.wait()


class _Nursery:
    def __init__(self, lexicon: Lexicon | None) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.helper", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for its owner, whose end closes its socket.
            )
        self._owner = os.getpid()
        self.stop = weakref.finalize(self, _stop, self._control, process, self._owner)
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(msgpack.encode(lexicon))
        if not (greeting := self._control.recv(4096)):
            raise HelperEnded(process.wait())
        if error := msgpack.decode(greeting, type=Result).error:
            raise ValueError(error)

    @property
    def usable(self) -> bool:
        """Not in a forked child, where it would take its parent's replies."""
        return self.stop.alive and self._owner == os.getpid()

    def call(self, message: bytes, *sockets: int) -> int | None:
        """Gives `None` if the nursery is gone."""
        with self._lock:
            reply = b""
            try:
                with suppress(OSError):
                    socket.send_fds(self._control, [message], sockets)
                    reply = self._control.recv(32)
            finally:
                if not reply:  # After Ctrl-C too, or the next call would get this one's reply.
                    self.stop()
            return int(reply) if reply else None


class Helper:
    """One thread uses it at a time."""

    def __init__(self, nursery: _Nursery, job: Job) -> None:
        ours, theirs = socket.socketpair()
        self._nursery, self._connection = nursery, Connection(ours.detach())
        self._unsent = [job]
        with theirs:
            self._pid = nursery.call(b"fork", theirs.fileno())

    def ask(self, round: Round | None, reply: type[_T]) -> _T:
        try:
            for message in filter(None, [*self._unsent, round]):
                self._connection.send_bytes(msgpack.encode(message))
            self._unsent = []
            return msgpack.decode(self._connection.recv_bytes(), type=reply)
        except (EOFError, OSError):
            raise HelperEnded(self.end()) from None

    def end(self) -> int | None:
        pid, self._pid = self._pid, None
        status = self._nursery.call(b"%d" % pid) if pid else None
        self._connection.close()
        return status


class Helpers:
    """Any thread may use it. It runs no process until one is needed."""

    def __init__(self, lexicon: Lexicon | None) -> None:
        self._lexicon, self._lock = lexicon, threading.Lock()
        self._nursery: _Nursery | None = None

    def start(self, job: Job) -> Helper:
        with self._lock:
            if not (self._nursery and self._nursery.usable):
                self._nursery = _Nursery(self._lexicon)
            nursery = self._nursery
        return Helper(nursery, job)
