"""`lockstep config check`"""

import argparse
import json

from lockstep.api.cli.common import Commands, add_command
from lockstep.api.config.config_file import read_config_file


def register(commands: Commands) -> None:
    actions = commands.add_parser("config", help="Work with a deployment's YAML file.")
    summary = "Validate a file and print what it sets. Nothing is downloaded or started."
    parser = add_command(actions.add_subparsers(required=True), "check", run, summary, "FILE")
    parser.add_argument("file", metavar="FILE")


def run(args: argparse.Namespace) -> int:
    for name, value in read_config_file(args.file).items():
        print(f"{name}: {json.dumps('***' if 'key' in name else value, default=str)}")
    return 0
