"""What the subcommands share."""

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.config.flags import FlexibleArgumentParser

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[FlexibleArgumentParser]
else:
    Commands = argparse._SubParsersAction


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int], help: str, usage: str
) -> FlexibleArgumentParser:
    parser = commands.add_parser(name, help=help, description=help, usage=f"%(prog)s {usage}")
    parser.set_defaults(run=run, parser=parser)
    return parser


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """MODEL without a flag, beside the engine's flags."""
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="As --model.")
    EngineArgs.add_cli_args(parser)


def engine_args(args: argparse.Namespace) -> EngineArgs:
    args.model = getattr(args, "model_tag", None) or args.model
    return EngineArgs.from_cli_args(args)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(str(c).ljust(w) for c, w in zip(row, widths, strict=True)).rstrip())
