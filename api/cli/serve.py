"""`lockstep serve`"""

import argparse

from lockstep.api.cli.common import Commands, add_command, add_model_argument, engine_args
from lockstep.api.config.flags import add_flags
from lockstep.api.config.server_settings import ServerSettings
from lockstep.cluster.declaration import declared


def register(commands: Commands) -> None:
    summary = "Serve a model over OpenAI's HTTP API."
    parser = add_command(commands, "serve", run, summary, "MODEL [options]")
    add_flags(parser, ServerSettings, "server")
    for action in parser._actions:
        if action.dest in ("served_model_name", "api_key"):
            action.nargs = "+"
    add_model_argument(parser)


def run(args: argparse.Namespace) -> int:
    from lockstep.api.server.run import serve

    settings = ServerSettings(**{name: getattr(args, name) for name in declared(ServerSettings)})
    serve(engine_args(args), settings)
    return 0
