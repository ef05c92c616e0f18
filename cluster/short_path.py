"""A short path for a folder that holds Unix sockets, whose paths may have only 107 bytes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def short_path(folder: Path, longest: int) -> Iterator[Path]:
    """The folder's own path if that is short enough, or else one by way of this process.

    The user's other processes can use it too, until the block ends.
    """
    if len(os.fsencode(folder)) <= longest:
        yield folder
        return
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield Path("/proc/self").resolve() / "fd" / str(descriptor)
    finally:
        os.close(descriptor)
