"""Reads a `config.json` into a spec. Families differ only by the data in `FAMILIES`.

Defaults are written here rather than taken from transformers, so that upgrading it cannot change a
model's bits. The tests compare the two.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.workers.model.blocks import KINDS
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.rope_config import read_rope
from lockstep.workers.model.spec import LayerSpec, ModelError, ModelSpec


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str
    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any] = field(default_factory=dict)  # fields that the family does not read
    features: Mapping[str, Any] = field(default_factory=dict)  # fields of its `ModelSpec`
    renamed: Mapping[str, str] = field(default_factory=dict)
    gemma: bool = False  # norms scale by 1 + w, and embeddings by sqrt(hidden)
    mixer: str = "attention"
    feed_forward: str = "gated_mlp"


def _sizes(vocab: int, hidden: int, inner: int, layers: int, heads: int, length: int) -> Any:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": length,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "hidden_act": "silu",
    }


_QWEN = _sizes(151936, 4096, 22016, 32, 32, 32768) | {
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"}
_GEMMA_2 = _sizes(256000, 2304, 9216, 26, 8, 8192) | _GEMMA
_GEMMA_2 |= {
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_PLAIN_SCORES = dict.fromkeys(
    ["query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"]
) | dict.fromkeys(["sliding_window_pattern", "rope_local_base_freq"])
_NO_WINDOW = {"sliding_window": None, "layer_types": None}
_NO_MLP_BIAS = {"mlp_bias": False}
_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
_NO_SWITCH = {"use_sliding_window": True, "max_window_layers": 0}

FAMILIES = {
    "llama": Family(
        "Llama",
        "LlamaForCausalLM",
        _sizes(32000, 4096, 11008, 32, 32, 2048),
        _PLAIN_SCORES | _NO_WINDOW,
    ),
    "mistral": Family(
        "Mistral",
        "MistralForCausalLM",
        _sizes(32000, 4096, 14336, 32, 32, 131072)
        | {"num_key_value_heads": 8, "sliding_window": 4096},
        _PLAIN_SCORES | _NO_BIAS | _NO_SWITCH,
    ),
    "qwen2": Family(
        "Qwen 1.5 to 2.5", "Qwen2ForCausalLM", _QWEN, _PLAIN_SCORES | _NO_BIAS, {"qkv_bias": True}
    ),
    "qwen3": Family(
        "Qwen 3",
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        _PLAIN_SCORES | _NO_MLP_BIAS,
        {"qk_norm": True},
    ),
    "gemma": Family(
        "Gemma",
        "GemmaForCausalLM",
        _sizes(256000, 3072, 24576, 28, 16, 8192) | _GEMMA | {"num_key_value_heads": 16},
        _PLAIN_SCORES | _NO_WINDOW | _NO_MLP_BIAS,
        gemma=True,
    ),
    "gemma2": Family(
        "Gemma 2",
        "Gemma2ForCausalLM",
        _GEMMA_2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _NO_MLP_BIAS | _NO_SWITCH | {"sliding_window_pattern": 2, "rope_local_base_freq": None},
        {"post_norms": True},
        {"hidden_act": "hidden_activation"},
        gemma=True,
    ),
    "gemma3_text": Family(
        "Gemma 3",
        "Gemma3ForCausalLM",
        _GEMMA_2
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        _NO_MLP_BIAS | _NO_SWITCH,
        {"qk_norm": True, "post_norms": True},
        {"hidden_act": "hidden_activation"},
        gemma=True,
    ),
}

_SUPPORTED = "Lockstep runs dense, unquantised " + ", ".join(f.name for f in FAMILIES.values())
_EXPERT_FIELDS = ("num_local_experts", "num_experts", "n_routed_experts")
# Each of these changes the results when it is set to anything true.
_UNSUPPORTED_FIELDS = (
    "use_bidirectional_attention",
    "rope_interleaved",
    "dual_chunk_attention_config",
    "attention_chunk_size",
    "clip_qkv",
    "per_layer_config",
)


def _family_and_fields(config: Mapping[str, Any]) -> tuple[Family, Fields]:
    if config.get("quantization_config") or config.get("quantization"):
        raise ModelError(f"the model is quantised. {_SUPPORTED}")
    if any(config.get(name) for name in _EXPERT_FIELDS):
        raise ModelError(f"the model is a mixture of experts. {_SUPPORTED}")
    kind = config.get("model_type")
    if kind == "gemma3":  # multimodal
        outer = Fields(config)
        text = outer.table("text_config") | {"model_type": "gemma3_text", "architectures": None}
        tied = {"tie_word_embeddings": config.get("tie_word_embeddings") is not False}
        return _family_and_fields(text | tied)
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(f"the model's type is {kind!r}. {_SUPPORTED}")
    family = FAMILIES[kind]
    architectures = config.get("architectures") or [family.architecture]
    if family.architecture.lower() not in str(architectures).lower():
        raise ModelError(f"the model is {architectures}, not {family.architecture}. {_SUPPORTED}")
    for name in _UNSUPPORTED_FIELDS:
        if config.get(name):
            raise ModelError(f"config.json sets {name}, which Lockstep does not implement")
    if config.get("is_causal") is False:
        raise ModelError("config.json sets is_causal to false, which Lockstep does not implement")
    values = {**family.defaults, **config, **family.fixed}
    if kind == "gemma" and values["hidden_act"] == "gelu":  # Its configs mean the tanh form.
        values["hidden_act"] = "gelu_pytorch_tanh"
    return family, Fields(values, family.renamed)


def _layers(family: Family, fields: Fields) -> tuple[LayerSpec, ...]:
    count = fields.integer("num_hidden_layers")
    windowed = fields.get("sliding_window") and fields.flag("use_sliding_window")
    window = fields.integer("sliding_window") if windowed else 0
    kinds = fields.get("layer_types")
    if kinds is None:
        first = fields.integer("max_window_layers", 0, least=0)
        period = fields.integer("sliding_window_pattern", count + 1)
        slides = [window and i >= first and (i + 1) % period for i in range(count)]
        kinds = ["sliding_attention" if slide else "full_attention" for slide in slides]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise ModelError(f"config.json's layer_types must name each of the {count} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise ModelError(f"config.json has layer_types {kind!r}, which Lockstep lacks")
    blocks = family.mixer, family.feed_forward
    return tuple(
        LayerSpec(read_rope(fields, kind), window if kind == "sliding_attention" else 0, *blocks)
        for kind in kinds
    )


def read_config(config: Mapping[str, Any]) -> tuple[ModelSpec, int]:
    """The spec and the longest context, or a `ModelError` for what Lockstep would get wrong."""
    family, fields = _family_and_fields(config)
    hidden, layers = fields.even("hidden_size"), _layers(family, fields)
    of_blocks = KINDS[family.mixer].read(fields) | KINDS[family.feed_forward].read(fields)
    spec = ModelSpec(
        vocab_size=fields.integer("vocab_size"),
        hidden_size=hidden,
        layers=layers,
        norm_eps=fields.number("rms_norm_eps"),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        norm_offset=1.0 if family.gemma else 0.0,
        embedding_scale=math.sqrt(hidden) if family.gemma else 1.0,
        logit_cap=fields.number("final_logit_softcapping", 0.0),
        **of_blocks | dict(family.features),
    )
    if family is FAMILIES["gemma3_text"] and spec.score_cap:
        raise ModelError("config.json sets attn_logit_softcapping, which Gemma 3 does not define")

    length = fields.integer("max_position_embeddings")
    for rope in {layer.rope for layer in spec.layers}:
        # As in vLLM: these configs give the length from before the scaling, but for Gemma 3's.
        if rope.kind == "yarn":
            length = max(length, int(rope.original_length * rope.factor))
        elif rope.kind == "linear" and not family.gemma:
            length = int(length * rope.factor)
    return spec, length
