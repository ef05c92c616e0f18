"""Reads a deployment's YAML: one mapping of settings, as vLLM's `--config` files are."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from lockstep.api.config import vllm_arguments
from lockstep.api.config.server_settings import ServerSettings
from lockstep.cluster.declaration import Declared, SettingError, declared, nearest
from lockstep.cluster.kinds import entry_setting
from lockstep.cluster.settings import Settings

SECTIONS: tuple[type, ...] = (Settings, ServerSettings)
"""The declarations whose settings a file may hold."""

_LARGEST = 1 << 20


class _Loader(yaml.SafeLoader):
    """Reads `1e6` as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _value(loader: _Loader, node: yaml.Node, setting: Declared | None) -> Any:
    if setting and isinstance(node, yaml.ScalarNode) and not node.tag.endswith((":null", ":bool")):
        # As it was written: YAML 1.1 would make `revision: 1.10` a float and `seed: 010` eight.
        return int(node.value) if setting.takes(int) and node.value.isdecimal() else node.value
    return loader.construct_object(node, deep=True)


def _entry(loader: _Loader, node: yaml.MappingNode, path: Path) -> dict[str, Any]:
    """One of `replicas`. Its values are read as the file's own are, and faults get their line."""
    values: dict[str, Any] = {}
    for key, value in node.value:
        try:
            setting = entry_setting(str(key.value))
            if setting.name in values:
                raise SettingError(f"{setting.name} is set twice")
            values[setting.name] = setting.check(_value(loader, value, setting))
        except SettingError as error:
            raise SettingError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return values


def _is_list_of_entries(node: yaml.Node) -> bool:
    return isinstance(node, yaml.SequenceNode) and all(
        isinstance(entry, yaml.MappingNode) for entry in node.value
    )


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(_LARGEST + 1)
    if len(content) > _LARGEST:
        raise SettingError(f"{path} has more than {_LARGEST} bytes, so it is no deployment file")
    loader = _Loader(content)
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise SettingError(f"{path} must hold lines of the form `name: value`")
    settings = {name: s for section in SECTIONS for name, s in declared(section).items()}
    values: dict[str, Any] = {}
    others: list[tuple[str, str]] = []
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).replace("-", "_")
        switched_off = name.startswith("no_") and name not in settings
        name = name.removeprefix("no_") if switched_off else name
        if name in values:
            raise SettingError(f"{where}: {name} is set twice")
        if name not in settings and name not in vllm_arguments.NAMES:
            hint = nearest(name, [*settings, *vllm_arguments.NAMES])
            raise SettingError(f"{where}: there is no setting {key.value!r}{hint}")
        if name == "replicas" and _is_list_of_entries(node):
            value: Any = [_entry(loader, entry, path) for entry in node.value]
        else:
            value = _value(loader, node, settings.get(name))
        values[name] = not value if switched_off and isinstance(value, bool) else value
        others.append((where, name))
    for where, name in others:
        try:
            if name in settings:
                values[name] = settings[name].check(values[name])
            else:
                vllm_arguments.check(name, values[name])
        except SettingError as error:
            raise SettingError(f"{where}: {error}") from None
    return values


def read_config_file(path: str | PathLike[str]) -> dict[str, Any]:
    """The settings that the file gives, checked. A fault is one `SettingError`."""
    try:
        return _read(Path(path).expanduser())
    except OSError as error:
        raise SettingError(f"{path} cannot be read: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise SettingError(
            f"{path} is not text in UTF-8, or in UTF-16 with a byte order mark "
            f"(see byte {error.position}); save it as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingError(f"{path}{line} is not valid YAML: {error.problem}") from None
    except RecursionError:
        raise SettingError(f"{path} is nested too deeply") from None
