"""The flags of commands that talk to a server."""

import argparse
import os

from lockstep.api.cli.common import positive


def add_remote_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--base-url", required=True, metavar="URL", help="Such as http://127.0.0.1:8000/v1."
    )
    parser.add_argument("--model", metavar="NAME", help="By default, the first that it lists.")
    parser.add_argument(
        "--api-key",
        default=os.environ.get("LOCKSTEP_API_KEY"),
        metavar="KEY",
        help="By default LOCKSTEP_API_KEY.",
    )
    add_count(parser, "--timeout", 600, "Seconds that one request may take.")
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")


def add_count(parser: argparse.ArgumentParser, flag: str, default: int, help: str) -> None:
    help = f"{help} Default: {default}."
    parser.add_argument(flag, type=positive, default=default, metavar="N", help=help)
