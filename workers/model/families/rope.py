"""Reads rotary settings, in the forms of transformers 4 and 5."""

from typing import Any

from msgspec.structs import replace

from lockstep.kernels.rotary import Rope, yarn_amplitude
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.spec import ModelError

_SHARE = "partial_rotary_factor"
_COMMON = {"rope_type", "type", "rope_theta", _SHARE, "finetuned"}
_OF_IMAGES = {"mrope_section", "mrope_interleaved"}  # A text has one position on all three axes.
_ORIGINAL = "original_max_position_embeddings"
_YARN = {"attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"}
_KEYS = {
    "default": {"factor", _ORIGINAL},
    "linear": {"factor", _ORIGINAL},
    "proportional": {"factor"},
    "llama3": {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _ORIGINAL, *_YARN},
}


def _parameters(config: Fields, layer_type: str) -> dict[str, Any]:
    parameters, scaling = config.table("rope_parameters"), config.table("rope_scaling")
    if "full_attention" in parameters or "sliding_attention" in parameters:
        parameters = Fields(parameters).table(layer_type)
    theta = "rope_theta"
    if layer_type == "sliding_attention" and config.get("rope_local_base_freq"):
        theta, scaling = "rope_local_base_freq", {}
    if scaling:  # It replaces the kind, as when `hf_overrides` extends a context.
        parameters = {k: v for k, v in parameters.items() if k == "rope_theta"} | scaling
    outer = {_SHARE: config.get(_SHARE)}
    return outer | {"rope_theta": config.get(theta)} | parameters


def read_rope(config: Fields, layer_type: str, head_dim: int, partial: bool) -> Rope:
    """`partial` says that the family may turn only the first part of a head."""
    parameters = _parameters(config, layer_type)
    if partial:
        parameters = {name: value for name, value in parameters.items() if name not in _OF_IMAGES}
    rope, share = _of_whole_heads(config, parameters), Fields(parameters).number(_SHARE, 1)
    if _kind(parameters) == "proportional" and share <= 1:
        return replace(rope, still=head_dim // 2 - int(share * head_dim // 2))
    if share != 1 and not partial:
        raise ModelError(
            f"config.json sets {_SHARE}, which Lockstep does not implement for this family"
        )
    turned = int(head_dim * min(share, 1))
    if share > 1 or turned % 2 or not turned:
        raise ModelError(
            f"config.json's {_SHARE} is {share}, which must give an even number of a head's "
            f"{head_dim} elements"
        )
    return replace(rope, unturned=head_dim - turned)


def _kind(parameters: dict[str, Any]) -> Any:
    return parameters.get("rope_type") or parameters.get("type") or "default"


def _of_whole_heads(config: Fields, parameters: dict[str, Any]) -> Rope:
    fields, kind = Fields(parameters), _kind(parameters)
    if not isinstance(kind, str) or kind not in _KEYS:
        raise ModelError(
            f"config.json's rope_type is {kind!r}; Lockstep implements {', '.join(_KEYS)}"
        )
    if unknown := sorted(parameters.keys() - _COMMON - _KEYS[kind]):
        raise ModelError(f"config.json's {kind} rotary sets {unknown[0]}, which Lockstep lacks")

    theta = fields.number("rope_theta")
    if theta <= 1:
        raise ModelError(f"config.json's rope_theta must be above 1, not {theta}")
    if kind == "default":
        return Rope(theta)
    if kind == "proportional":
        return Rope(theta, factor=fields.number("factor", 1))
    if kind == "linear":
        return Rope(theta, "linear", fields.number("factor"))

    length = config.integer("max_position_embeddings")
    original = config.integer(_ORIGINAL, fields.integer(_ORIGINAL, length))
    if kind == "llama3":
        slow, fast = fields.number("low_freq_factor"), fields.number("high_freq_factor")
        if fast <= slow:
            raise ModelError("config.json's high_freq_factor must be above its low_freq_factor")
        return Rope(theta, "llama3", fields.number("factor"), original, slow, fast)

    factor = fields.number("factor", length / original)
    amplitude = yarn_amplitude(factor)
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        amplitude = yarn_amplitude(factor, fields.number("mscale"))
        amplitude /= yarn_amplitude(factor, fields.number("mscale_all_dim"))
    slow, fast = fields.number("beta_slow", 1), fields.number("beta_fast", 32)
    amplitude = fields.number("attention_factor", amplitude)
    return Rope(
        theta, "yarn", factor, original, slow, fast, fields.flag("truncate", True), amplitude
    )
