"""Runs `lockstep serve` on a free port of loopback, for the scripts beside it."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    return parser


@contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[str, int]]:
    """Gives the server's URL and its pid."""
    command = [sys.executable, "-m", "lockstep", "serve", model, "--port=0", *flags]
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen([*command, "--disable-uvicorn-access-log"], stderr=log)
        try:
            while not (url := re.search(r"serving .* at (\S+)\n", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.1)
            yield url[1], server.pid
        finally:
            server.terminate()
            server.wait()
            if server.returncode or "Traceback" in Path(log.name).read_text():
                print(Path(log.name).read_text()[-8000:], file=sys.stderr)
