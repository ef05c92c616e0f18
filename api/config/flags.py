"""Turns declared settings into flags."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from lockstep.api.config.config_file import read_config_file
from lockstep.cluster.declaration import Declared, SettingError, declared, nearest

_LISTS = ("replicas", "pipeline_layers")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None if text == "None" else text


def _parse(setting: Declared, text: str) -> Any:
    try:
        return setting.check(text if setting.takes(str) else _json_or_text(text))
    except SettingError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_flags(parser: argparse.ArgumentParser, settings: type, title: str) -> None:
    group = parser.add_argument_group(title)
    for setting in declared(settings).values():
        options: dict[str, Any] = {"default": setting.default}
        options["help"] = setting.help.replace("%", "%%")
        if setting.default not in (None, ""):
            options["help"] += f" Default: {setting.default}."
        if setting.takes(bool):
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["type"] = partial(_parse, setting)
            options["metavar"] = "|".join(setting.choices) or (
                "JSON" if setting.takes(dict) or setting.name in _LISTS else "X"
            )
        group.add_argument(_flag(setting.name), *setting.short_flags, **options)


def add_hidden_flags(
    parser: argparse.ArgumentParser, names: Iterable[str], is_switch: Callable[[str], bool]
) -> None:
    for name in sorted(names):
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        if is_switch(name):
            parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction, **options)
        else:
            parser.add_argument(_flag(name), type=_json_or_text, **options)


class _ReadConfig(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        try:
            settings = read_config_file(values)
        except SettingError as error:
            parser.exit(2, f"{parser.prog}: {error}\n")
        own = {action.dest for action in parser._actions}
        vars(namespace).update({name: value for name, value in settings.items() if name in own})


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        action=_ReadConfig,
        default=argparse.SUPPRESS,
        metavar="FILE",
        help="A deployment's YAML file. Flags override it.",
    )


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes dashes or underscores, and `--switch=False` for `--no-switch`."""

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: Any = None
    ) -> tuple[argparse.Namespace, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        first: list[str] = []
        rest: list[str] = []
        while words and words[0] != "--":
            flag, equals, value = (word := words.pop(0)).partition("=")
            if flag.startswith("--") and flag not in self._option_string_actions:
                flag = flag.replace("_", "-")
            action = self._option_string_actions.get(flag)
            if isinstance(action, _ReadConfig):  # First, so that every flag overrides it.
                first += [flag, *([value] if equals else words[:1])]
                del words[: 0 if equals else 1]
            elif isinstance(action, argparse.BooleanOptionalAction):
                if not equals and words and words[0].lower() in ("true", "false"):
                    equals, value = "=", words.pop(0)
                if equals and value.lower() not in _TRUTH:
                    self.error(f"{flag} takes true or false, not {value!r}")
                on = not flag.startswith("--no-")
                on = on == _TRUTH[value.lower()] if equals else on
                rest.append(next(o for o in action.option_strings if o.startswith("--no-") != on))
            else:
                rest.append(flag + equals + value if action else word)
        return super().parse_known_args(first + rest + words, namespace)

    def flag_hint(self, unknown: str) -> str:
        return nearest(unknown.partition("=")[0], self._option_string_actions)
