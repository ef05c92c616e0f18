"""Parses the command line, and turns an expected failure into one line and an exit code."""

import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from lockstep.api import cli
from lockstep.api.config.flags import FlexibleArgumentParser
from lockstep.cluster.errors import ClusterError


def main(argv: Sequence[str] | None = None) -> int:
    parser = FlexibleArgumentParser(
        prog="lockstep", description="LLM serving on Ray whose answers never change."
    )
    parser.add_argument("--version", action="version", version=version("lockstep-serve"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(cli.__path__):
        if register := getattr(import_module(f"{cli.__name__}.{module.name}"), "register", None):
            register(commands)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.exit(2, f"lockstep: cannot use {unknown[0]!r}{args.parser.flag_hint(unknown[0])}\n")

    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("uvicorn.error").name = "uvicorn"  # It logs much besides errors.
    logging.getLogger("lockstep").setLevel(logging.INFO)
    try:
        return int(args.run(args))
    except (ValueError, ClusterError) as error:
        print(f"lockstep: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1 if isinstance(error, ClusterError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
