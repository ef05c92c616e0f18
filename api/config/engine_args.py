"""An engine's settings, as Python arguments and as flags."""

import argparse
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self, TypeVar

from lockstep.api.config import vllm_arguments
from lockstep.api.config.config_file import read_config_file
from lockstep.api.config.flags import add_config_flag, add_flags, add_hidden_flags
from lockstep.cluster.declaration import UnknownSettingError, declared, nearest
from lockstep.cluster.kinds import kinds_of
from lockstep.cluster.settings import Settings
from lockstep.scheduler import plain

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)


@dataclass(init=False)
class EngineArgs(Settings):
    """docs/settings.md lists the arguments. A wrong one is a `ValueError` that names it."""

    def __init__(self, model: str | PathLike[str] | None = None, **arguments: Any) -> None:
        settings = declared(Settings)
        arguments = {name: plain.unboxed(value) for name, value in arguments.items()}
        arguments["model"] = plain.unboxed(model)
        if arguments.get("dtype") is not None:  # It may be a torch.dtype.
            arguments["dtype"] = str(arguments["dtype"]).removeprefix("torch.")
        if arguments.get("worker_use_ray"):
            arguments["distributed_executor_backend"] = "ray"
        launched = arguments.get("distributed_executor_backend") == "external_launcher"
        if launched and arguments.get("tensor_parallel_size") in (None, 1):
            arguments["distributed_executor_backend"] = "uni"  # Each process is a whole engine.
        for name, setting in settings.items():
            setattr(self, name, setting.check(arguments.pop(name, None)))
        for name, value in arguments.items():
            if name not in vllm_arguments.NAMES:
                hint = nearest(name, [*settings, *vllm_arguments.NAMES])
                raise UnknownSettingError(f"there is no engine argument {name!r}{hint}")
            vllm_arguments.check(name, value)
        kinds_of(self)  # Refuse a wrong entry of replicas now.

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        add_config_flag(parser)
        add_flags(parser, Settings, "engine")
        add_hidden_flags(parser, vllm_arguments.NAMES, vllm_arguments.is_switch)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls._from_mixed(vars(args))

    @classmethod
    def from_config(cls, path: str | PathLike[str], **overrides: Any) -> Self:
        """The engine settings of a deployment's YAML file. Arguments override it."""
        return cls(**vars(cls._from_mixed(read_config_file(path))) | overrides)

    @classmethod
    def _from_mixed(cls, values: dict[str, Any]) -> Self:
        names = declared(Settings).keys() | vllm_arguments.NAMES
        return cls(**{name: value for name, value in values.items() if name in names})


AsyncEngineArgs = EngineArgs
