"""`lockstep config check`"""

import argparse
import json

from lockstep.api.cli.common import Commands, add_command
from lockstep.api.config.config_file import read_config_file
from lockstep.api.config.engine_args import EngineArgs
from lockstep.cluster.arithmetic import refuse_version_1_on_gpus
from lockstep.cluster.declaration import SettingError
from lockstep.cluster.kinds import asks_for_gpus


def register(commands: Commands) -> None:
    actions = commands.add_parser("config", help="Work with a deployment's YAML file.")
    summary = "Validate a file and print what it sets. Nothing is downloaded or started."
    parser = add_command(actions.add_subparsers(required=True), "check", run, summary, "FILE")
    parser.add_argument("file", metavar="FILE")


def run(args: argparse.Namespace) -> int:
    values = read_config_file(args.file)
    try:  # What is wrong only together. Other commands wait for the flags, which may mend it.
        settings = EngineArgs.from_cli_args(argparse.Namespace(**values))
        refuse_version_1_on_gpus(settings, asks_for_gpus(settings))
    except SettingError as error:
        raise SettingError(f"{args.file}: {error}") from None
    for name, value in values.items():
        print(f"{name}: {json.dumps('***' if 'key' in name else value, default=str)}")
    return 0
