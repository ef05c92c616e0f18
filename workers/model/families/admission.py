"""Finds a config's family, and refuses by its field whatever Lockstep would get wrong."""

from collections.abc import Container, Mapping
from typing import Any

from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.families.table import FAMILIES, NEUTRAL, Family
from lockstep.workers.model.spec import MULTIMODAL, ModelError

_SUPPORTED = "Lockstep runs " + ", ".join(f.name for f in FAMILIES.values())
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
# Each of these changes the results when it is set to anything true.
_UNSUPPORTED_FIELDS = (
    "use_bidirectional_attention",
    "rope_interleaved",
    "dual_chunk_attention_config",
    "attention_chunk_size",
    "clip_qkv",
    "per_layer_config",
)
# The same, of other mixtures of experts.
_OTHER_MIXTURES = {
    "kv_lora_rank": "latent attention",
    "mamba_d_state": "Mamba layers",
    "linear_num_value_heads": "another kind of linear attention",
    "shared_intermediate_size": "Granite's shared MLP",
    "interleave_moe_layer_step": "Llama 4's experts",
    "input_jitter_noise": "Phi-MoE's router",
    "lm_head_bias": "a bias on the logits",
}


def _other_mixture(config: Mapping[str, Any], own: Container[str] = ()) -> str | None:
    text = config.get("text_config")
    for name, what in _OTHER_MIXTURES.items():
        if name not in own and (config.get(name) or (isinstance(text, dict) and text.get(name))):
            return f"sets {name}, for {what}, which Lockstep does not implement"
    return None


def _family(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        cause = f", and it {other}" if (other := _other_mixture(config)) else ""
        raise ModelError(f"config.json's model_type is {kind!r}{cause}. {_SUPPORTED}")
    family = FAMILIES[kind]
    architectures = config.get("architectures") or [family.architecture]
    if family.architecture.lower() not in str(architectures).lower():
        raise ModelError(f"the model is {architectures}, not {family.architecture}. {_SUPPORTED}")
    return family


def _name_of_count(config: Mapping[str, Any], family: Family) -> dict[str, str]:
    """Makers and versions of transformers differ in what they call the number of experts."""
    counts = {name: config[name] for name in _EXPERT_COUNTS if config.get(name) is not None}
    for name, count in counts.items():
        if count and family.feed_forward != "experts" and not family.layers_differ:
            raise ModelError(f"config.json sets {name}, but {family.name} has no experts")
        if count and count != next(iter(counts.values())):
            raise ModelError(f"config.json's {' and '.join(counts)} differ; give only one")
    return {"num_experts": next(iter(counts))} if counts else {}


def _refuse_variants(config: Mapping[str, Any], family: Family, implied: Mapping[str, Any]) -> None:
    if other := _other_mixture(config, family.defaults):
        raise ModelError(f"config.json {other}")
    for name, own in implied.items():
        if (value := config.get(name)) not in (None, own) and (value or own):
            remedy = "leave it out" if own is None else f"it can only be {own!r}"
            raise ModelError(
                f"config.json's {name} is {value!r}, which Lockstep does not implement for "
                f"{family.name}; {remedy}"
            )


def _text_model(config: Mapping[str, Any]) -> dict[str, Any]:
    kind = f"{config['model_type']}_text"
    text = Fields(config).table("text_config") | {"model_type": kind, "architectures": None}
    if (tied := config.get("tie_word_embeddings")) is not None or FAMILIES[kind].gemma:
        text["tie_word_embeddings"] = tied is not False
    return text


def _refuse_unsupported(config: Mapping[str, Any], family: Family) -> None:
    for name in _UNSUPPORTED_FIELDS:
        # Only images would look ahead.
        harmless = name == "per_layer_config" or config.get(name) == "vision"
        if config.get(name) and not (family.layers_differ and harmless):
            raise ModelError(f"config.json sets {name}, which Lockstep does not implement")
    gated = family.features.get("gated_attention")
    for name in ("is_causal", "attn_output_gate") if gated else ("is_causal",):
        if config.get(name) is False:
            raise ModelError(f"config.json sets {name} to false, which Lockstep does not implement")


def family_and_fields(config: Mapping[str, Any]) -> tuple[Family, Fields]:
    if config.get("model_type") in MULTIMODAL:
        return family_and_fields(_text_model(config))
    family = _family(config)
    _refuse_unsupported(config, family)
    implied = {name: value for name, value in NEUTRAL.items() if name not in family.defaults}
    implied |= family.implied
    if family.feed_forward == "experts":
        _refuse_variants(config, family, implied)
    values = {**family.defaults, **config, **implied, **family.fixed}
    if values.get("rope_parameters") is None:
        values["rope_parameters"] = family.defaults.get("rope_parameters")
    if family is FAMILIES["gemma"] and values["hidden_act"] == "gelu":  # They mean the tanh form.
        values["hidden_act"] = "gelu_pytorch_tanh"
    return family, Fields(values, {**family.renamed, **_name_of_count(config, family)})
