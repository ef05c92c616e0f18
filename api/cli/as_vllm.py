"""`lockstep as-vllm`"""

import argparse
import hashlib
import os
import shlex
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from lockstep.api.cli.common import Commands, add_command
from lockstep.cluster.model import cache_folder
from lockstep.vllm_alias import VERSION

_INFO = f"vllm-{VERSION}.dist-info"
_FILES = {
    "vllm/__init__.py": "from lockstep.vllm_alias import install\n\ninstall()\n",
    f"{_INFO}/METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {VERSION}\n",
    f"{_INFO}/top_level.txt": "vllm\n",
    "bin/vllm": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m lockstep "$@"\n',
}


def register(commands: Commands) -> None:
    summary = "Run a program in which `import vllm` gives Lockstep, as it does in its children."
    parser = add_command(commands, "as-vllm", run, summary, "COMMAND [ARGUMENT ...]")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="The program and its arguments.")


def _stand_in() -> Path:
    """A folder with a package, a distribution and a command that are all called vllm."""
    folder = (
        cache_folder().absolute()
        / "as-vllm"
        / hashlib.sha256(repr(_FILES).encode()).hexdigest()[:16]
    )
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            for name, text in _FILES.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_text(text)
            (draft / "bin/vllm").chmod(0o755)
            with suppress(OSError):  # Another process was first.
                draft.rename(folder)
    return folder


def run(args: argparse.Namespace) -> int:
    if not (command := args.command[args.command[:1] == ["--"] :]):
        raise ValueError("give the command to run, as in: lockstep as-vllm python train.py")
    try:
        folder = _stand_in()
    except OSError as error:
        raise ValueError(f"{error}; set LOCKSTEP_CACHE to a folder that can be written") from None
    for name, first in (("PYTHONPATH", folder), ("PATH", folder / "bin")):
        os.environ[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"lockstep: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127
