"""What sets each family apart, as data.

Defaults are written here rather than taken from transformers, so that upgrading it cannot change a
model's bits. The tests compare the two.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

NEUTRAL: Mapping[str, Any] = {
    "use_qk_norm": False,
    "attention_multiplier": None,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": None,
    "mlp_only_layers": None,
    "decoder_sparse_step": 1,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": None,
    "shared_expert_intermediate_size": None,
    "swiglu_limit": None,
    "swiglu_alpha": None,
}
"""Fields that a family reads only if it has a default for them, and what they are otherwise.

A mixture of experts whose config says something else is a variant, and is refused.
"""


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
    implied: Mapping[str, Any] = field(default_factory=dict)  # where it differs from `NEUTRAL`
    windows_first: bool = False  # windows end at max_window_layers, rather than start there
    layers_differ: bool = False  # in the ways of Gemma 4's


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


def _experts(count: int, chosen: int) -> Any:
    return {"num_experts": count, "num_experts_per_tok": chosen}


_ONE_WIDTH = {"moe_intermediate_size": "intermediate_size"}
_QWEN_MOE = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_GRANITE = _sizes(32000, 4096, 11008, 32, 32, 2048) | dict.fromkeys(
    ["attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"], 1.0
)
_GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}

_HYBRID = {
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_HYBRID_MOE = _HYBRID | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_HYBRID_FIXED = (
    _PLAIN_SCORES | _NO_MLP_BIAS | {"sliding_window": None, "fused_linear_inputs": False}
)
_HYBRID_FEATURES = {"qk_norm": True, "gated_attention": True, "norm_offset": 1.0}

_GEMMA_4 = _sizes(262144, 2304, 9216, 30, 8, 131072) | _GEMMA
_GEMMA_4 |= {
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 512,
    "global_head_dim": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}


def _gemma_4(name: str, architecture: str, defaults: Any, fixed: Any) -> Family:
    scores = {"query_pre_attn_scalar": 1, "attn_logit_softcapping": None}
    pattern = {"sliding_window_pattern": 6, "rope_local_base_freq": None}
    features = dict.fromkeys(["qk_norm", "post_norms", "value_norm", "layer_scalars"], True)
    return Family(
        name,
        architecture,
        _GEMMA_4 | defaults,
        _NO_MLP_BIAS | _NO_SWITCH | scores | pattern | fixed,
        features | {"norm_offset": 0.0, "balanced": False},
        {"hidden_act": "hidden_activation", "num_experts_per_tok": "top_k_experts"},
        gemma=True,
        layers_differ=True,
    )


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
    "granite": Family("Granite", "GraniteForCausalLM", _GRANITE, _PLAIN_SCORES | _NO_WINDOW),
    "granitemoe": Family(
        "Granite-MoE",
        "GraniteMoeForCausalLM",
        _GRANITE | _experts(8, 2),
        _PLAIN_SCORES | _NO_WINDOW | _NO_MLP_BIAS,
        renamed=_ONE_WIDTH,
        feed_forward="experts",
    ),
    "mixtral": Family(
        "Mixtral",
        "MixtralForCausalLM",
        _sizes(32000, 4096, 14336, 32, 32, 131072)
        | _experts(8, 2)
        | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        _PLAIN_SCORES | _NO_BIAS | _NO_SWITCH | {"layer_types": None},
        renamed=_ONE_WIDTH,
        feed_forward="experts",
    ),
    "qwen2_moe": Family(
        "Qwen2-MoE",
        "Qwen2MoeForCausalLM",
        _sizes(151936, 2048, 5632, 24, 16, 32768)
        | _experts(60, 4)
        | _QWEN_MOE
        | {"num_key_value_heads": 16, "qkv_bias": True, "max_window_layers": 28}
        | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
        _PLAIN_SCORES | _NO_MLP_BIAS | {"sliding_window_pattern": 2},
        {"output_bias": False},
        {"attention_bias": "qkv_bias"},
        feed_forward="experts",
        windows_first=True,
    ),
    "qwen3_moe": Family(
        "Qwen3-MoE",
        "Qwen3MoeForCausalLM",
        _sizes(151936, 2048, 6144, 24, 32, 32768)
        | _experts(128, 8)
        | _QWEN_MOE
        | {"num_key_value_heads": 4, "moe_intermediate_size": 768},
        _PLAIN_SCORES | _NO_MLP_BIAS | {"max_window_layers": 0, "layer_types": None},
        feed_forward="experts",
        implied={"use_qk_norm": True},
    ),
    "olmoe": Family(
        "OLMoE",
        "OlmoeForCausalLM",
        _sizes(50304, 2048, 2048, 16, 16, 4096)
        | _experts(64, 8)
        | {"rms_norm_eps": 1e-5, "norm_topk_prob": False},
        _PLAIN_SCORES | _NO_WINDOW | _NO_MLP_BIAS,
        {"wide_qk_norm": True},
        _ONE_WIDTH,
        feed_forward="experts",
    ),
    "glm4_moe": Family(
        "GLM-4.5",
        "Glm4MoeForCausalLM",
        _sizes(151552, 4096, 10944, 46, 96, 131072)
        | _experts(128, 8)
        | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
        | {"use_qk_norm": False, "first_k_dense_replace": 1, "moe_intermediate_size": 1408}
        | {"n_shared_experts": 1, "n_group": 1, "topk_group": 1}
        | {"norm_topk_prob": True, "routed_scaling_factor": 1.0},
        _PLAIN_SCORES | _NO_WINDOW | _NO_MLP_BIAS,
        {"output_bias": False},
        feed_forward="experts",
        implied={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "GptOssForCausalLM",
        _sizes(201088, 2880, 2880, 36, 64, 131072)
        | _experts(128, 4)
        | {"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True, "rms_norm_eps": 1e-5}
        | {"rope_theta": 1.5e5, "rope_parameters": _GPT_OSS_YARN | {"truncate": False}}
        | {"sliding_window": 128, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        _PLAIN_SCORES
        | _NO_SWITCH
        | {"sliding_window_pattern": 2, "mlp_bias": True, "hidden_act": "silu"},
        {"sinks": True},
        _ONE_WIDTH,
        feed_forward="experts",
    ),
    "qwen3_next": Family(
        "Qwen3-Next",
        "Qwen3NextForCausalLM",
        _sizes(151936, 2048, 5632, 48, 16, 32768)
        | _HYBRID_MOE
        | _experts(512, 10)
        | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None},
        _HYBRID_FIXED | {"fused_linear_inputs": True},
        _HYBRID_FEATURES,
        feed_forward="experts",
    ),
    "qwen3_5_text": Family(
        "Qwen 3.5",
        "Qwen3_5ForCausalLM",
        _sizes(248320, 4096, 12288, 32, 16, 32768) | _HYBRID | {"num_key_value_heads": 4},
        _HYBRID_FIXED,
        _HYBRID_FEATURES,
    ),
    "qwen3_5_moe_text": Family(
        "Qwen3.5-MoE",
        "Qwen3_5MoeForCausalLM",
        _sizes(248320, 2048, 0, 40, 16, 32768) | _HYBRID_MOE | _experts(256, 8),
        _HYBRID_FIXED,
        _HYBRID_FEATURES,
        feed_forward="experts",
    ),
    "gemma4_text": _gemma_4(
        "Gemma 4",
        "Gemma4ForCausalLM",
        {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256},
        {},
    ),
    "gemma4_unified_text": _gemma_4(
        "Gemma 4 Unified",
        "Gemma4UnifiedForCausalLM",
        {"max_position_embeddings": 262144, "sliding_window": 1024},
        {"hidden_size_per_layer_input": 0, "enable_moe_block": False},
    ),
}
