"""Brings what the actors of a private Ray print to the user's stderr.

They append to a file, which a thread of the owner follows. Unlike a pipe, a file never makes a
rank wait for a slow reader.
"""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

_MARKERS = re.compile(rb"^:(actor_name|task_name|job_id|info_message|event_summary):.*\n", re.M)
_FOLLOW_SECONDS = 0.2


def print_to(path: str) -> None:
    """Send this process's stdout and stderr there, those of native libraries included."""
    output = os.open(path, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.close(output)


class Follower:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._file, self._closed = path.open("rb"), threading.Event()
        self._thread = threading.Thread(target=self._run, name="lockstep-output", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        unfinished = b""
        with self._file:
            while not self._closed.wait(_FOLLOW_SECONDS):
                lines, newline, unfinished = (unfinished + self._file.read()).rpartition(b"\n")
                _show(lines + newline)
            _show(unfinished + self._file.read())

    def close(self) -> None:
        """Show the rest, unless stderr is blocked."""
        self._closed.set()
        if self._thread is not threading.current_thread():  # The collector may close an engine.
            self._thread.join(2)


def _show(text: bytes) -> None:
    text = _MARKERS.sub(b"", text)
    with suppress(OSError):
        while text:
            text = text[os.write(2, text) :]
