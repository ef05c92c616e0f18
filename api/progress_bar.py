"""A progress bar on a terminal or in a notebook, and a plain line now and then in a log."""

import io
import sys
from typing import Any

from tqdm.auto import tqdm

_LOG_SECONDS = 10.0


class _Lines(io.TextIOBase):
    def write(self, text: str) -> int:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)
        return len(text)


def progress_bar(**options: Any) -> "tqdm[Any]":
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(**options)
    line = "{desc}: {n}/{total} [{elapsed}<{remaining}]"
    return tqdm(file=_Lines(), mininterval=_LOG_SECONDS, miniters=1, bar_format=line, **options)
