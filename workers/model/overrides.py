"""Applies `hf_overrides` to a config.

transformers 4 and 5 keep rotary settings in different fields. An override in either form is merged
into what the config has, in whichever form that is.
"""

from collections.abc import Mapping
from typing import Any

from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import MULTIMODAL

_FULL, _SLIDING = _LAYER_TYPES = "full_attention", "sliding_attention"
_ROTARY = ("rope_scaling", "rope_parameters", "rope_theta", "rope_local_base_freq")
_KEPT_BY_ANY_KIND = ("rope_theta", "partial_rotary_factor")


def _kind(table: Mapping[str, Any]) -> Any:
    return table.get("rope_type") or table.get("type")


def _merged(table: dict[str, Any], change: dict[str, Any], replaces: bool) -> dict[str, Any]:
    """A change to another kind of scaling drops the old kind's settings."""
    if not change or (_kind(change) and (replaces or _kind(change) != _kind(table))):
        table = {name: table[name] for name in _KEPT_BY_ANY_KIND if name in table}
    return table | change


def _by_layer_type(table: dict[str, Any], meant: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    if table.keys() & _LAYER_TYPES:
        return {kind: Fields(table).table(kind) for kind in _LAYER_TYPES if kind in table}
    return dict.fromkeys(meant, table)


def _rotary(config: Mapping[str, Any], overrides: Mapping[str, Any], two_tables: bool) -> Any:
    """The value of `rope_parameters` that says it all."""
    own, asked = Fields(config), Fields(overrides)
    # Gemma's windowed layers have a table of their own, which a plain setting does not mean.
    meant = (_FULL,) if two_tables else _LAYER_TYPES
    tables: dict[str, dict[str, Any]] = {_FULL: {}, _SLIDING: {}}
    tables |= _by_layer_type(own.table("rope_parameters"), _LAYER_TYPES)
    for kind in meant:
        if scaling := own.table("rope_scaling"):
            tables[kind] = _merged(tables[kind], {"rope_type": _kind(scaling) or "default"}, True)
            tables[kind] |= scaling
        if asked.get("rope_theta") is not None:
            tables[kind] = tables[kind] | {"rope_theta": overrides["rope_theta"]}
    if two_tables and asked.get("rope_local_base_freq") is not None:
        tables[_SLIDING] = tables[_SLIDING] | {"rope_theta": overrides["rope_local_base_freq"]}
    for name in ("rope_parameters", "rope_scaling"):
        if name in overrides and overrides[name] != {}:
            for kind, change in _by_layer_type(asked.table(name), meant).items():
                tables[kind] = _merged(tables[kind], change, replaces=name == "rope_scaling")
    return tables if two_tables or tables[_FULL] != tables[_SLIDING] else tables[_FULL]


def _of_text_model(
    config: Mapping[str, Any], overrides: Mapping[str, Any], two_tables: bool
) -> dict[str, Any]:
    result = {**config, **overrides}
    if overrides.keys() & _ROTARY:
        result["rope_parameters"] = _rotary(config, overrides, two_tables)
        result.pop("rope_scaling", None)
    return result


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    kind = overrides.get("model_type", config.get("model_type"))
    two_tables = str(kind).startswith(("gemma3", "gemma4"))
    if kind not in MULTIMODAL:
        return _of_text_model(config, overrides, two_tables)
    # Only the text model of a multimodal one runs, so an override is meant for that.
    outer = ("model_type", "architectures", "text_config")
    inner = {name: value for name, value in overrides.items() if name not in outer}
    inner |= Fields(overrides).table("text_config")
    text = _of_text_model(Fields(config).table("text_config"), inner, two_tables)
    plain = {name: value for name, value in overrides.items() if name not in _ROTARY}
    return {**config, **plain, "text_config": text}


def replaced(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The rule under which receipts and jobs of version 1 were made: a field replaces a field."""
    result = {**config, **overrides}
    if isinstance(text := overrides.get("text_config"), dict):
        result["text_config"] = (config.get("text_config") or {}) | text
    return result
