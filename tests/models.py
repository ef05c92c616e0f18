"""Small random checkpoints, written by transformers, in which every feature matters."""

import json

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
VOCABULARY = 261  # <pad>, <s>, </s>, 256 bytes, <|user|>, <|assistant|>
BOS, EOS = 1, 2

SHAPE = {
    "vocab_size": 272,
    "hidden_size": 48,
    "intermediate_size": 300,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
_LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 500.0}
_GEMMA = {"query_pre_attn_scalar": 9, "sliding_window": 20}

FAMILIES = {
    "llama": ("llama", {}),
    "llama-biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 6,
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
        },
    ),
    "llama3": (
        "llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "llama3", **_LLAMA_3, **_ORIGINAL},
        },
    ),
    "llama-yarn": (
        "llama",
        {"rope_parameters": {"rope_type": "yarn", "factor": 16.0, **_ORIGINAL}},
    ),
    "mistral": ("mistral", {"sliding_window": 20, "vocab_size": VOCABULARY}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "gemma": ("gemma", {"num_key_value_heads": 1, "head_dim": 256}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
}
"""Those that have both arithmetics."""

GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.3,
    "tie_word_embeddings": True,
}
_QWEN_MOE = {"moe_intermediate_size": 280, "use_sliding_window": True, "sliding_window": 20}

EXPERT_FAMILIES = {
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 20}),
    "qwen2_moe": (
        "qwen2_moe",
        _QWEN_MOE
        | {"num_experts": 7, "num_experts_per_tok": 3, "shared_expert_intermediate_size": 170}
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "max_window_layers": 2},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _QWEN_MOE
        | {"num_experts": 10, "num_experts_per_tok": 4, "norm_topk_prob": True}
        | {"decoder_sparse_step": 2},
    ),
    "olmoe": (
        "olmoe",
        {"num_experts": 7, "num_experts_per_tok": 3, "hidden_size": 72, "head_dim": 12},
    ),
    "glm4_moe": (
        "glm4_moe",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"moe_intermediate_size": 280, "n_shared_experts": 2, "routed_scaling_factor": 2.5}
        | {"attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.625}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 16.0, **_ORIGINAL}},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 20}
        | {"swiglu_limit": 1.5}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "truncate": False, **_ORIGINAL}},
    ),
}
LATER_FAMILIES = {"granite": ("granite", GRANITE | {"mlp_bias": True})} | EXPERT_FAMILIES
"""Those that have only arithmetic 2."""

_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 16,
}
_DELTA_MOE = _DELTA | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 280}
_DELTA_MOE |= {"shared_expert_intermediate_size": 170}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_MROPE |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
_GEMMA_4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 20,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "use_bidirectional_attention": "vision",
}
_KEYS_AS_VALUES = _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

HYBRID_FAMILIES = {
    "qwen3_5": ("qwen3_5", _DELTA | {"rope_parameters": _MROPE, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", _DELTA_MOE | {"rope_parameters": _MROPE}),
    "qwen3_next": ("qwen3_next", _DELTA_MOE | {"mlp_only_layers": [1], "attention_bias": True}),
    "gemma4": ("gemma4", _KEYS_AS_VALUES | {"global_head_dim": 512}),
    "gemma4_moe": (
        "gemma4",
        _KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
        | {"moe_intermediate_size": 280},
    ),
    "gemma4_small": (
        "gemma4",
        _GEMMA_4
        | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2]}
        | {"hidden_size_per_layer_input": 48, "vocab_size_per_layer_input": 272},
    ),
    "gemma4_unified": ("gemma4_unified", _KEYS_AS_VALUES),
}
"""Those that mix kinds of layer. All but Qwen3-Next are saved as multimodal models."""

_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_VISION = {
    "qwen3_5": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "patch_size": 2},
    "gemma4": _TOWER | {"num_hidden_layers": 1, "position_embedding_size": 4, "patch_size": 2},
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
}


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE, add_bos=True):
    """One token for each byte, so any text works and most characters span tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<s>", "</s>", "<|user|>", "<|assistant|>"])
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        unk_token="<pad>",
        chat_template=chat_template,
    ).save_pretrained(folder)


def randomise(model, gemma=False, sharp=False):
    """bf16 values that do not depend on torch's generator, so hashes of answers can be pinned.

    With `gemma`, norms scale by 1 + w. A `sharp` model does not scale its attention's scores.
    """
    import hashlib

    import numpy as np
    import torch

    buffers = [(n, b) for n, b in model.named_buffers() if "correction" in n or "scalar" in n]
    for name, parameter in [*model.named_parameters(), *buffers]:
        raw = hashlib.shake_128(name.encode()).digest(parameter.numel())
        values = torch.tensor(np.frombuffer(raw, np.int8).reshape(parameter.shape) / 128.0)
        if "correction" in name:  # As GLM's real ones, they are too close together for bf16.
            parameter.data = (values / 4 + 100).float()
            continue
        if name.endswith("A_log"):  # Some heads remember for hundreds of tokens.
            parameter.data = (values * 3.01 - 2).float()
            continue
        if name.endswith(("scale", "scalar", "linear_attn.norm.weight")):
            values = values / 4 + (4 if "router.scale" in name else 1)
        elif sharp and name.endswith(("q_norm.weight", "k_norm.weight")):
            values = values / 8 + 0.5
        elif name.endswith("sinks"):
            values = values * 2 + 3
        elif "norm" in name:
            values = values / 2 + (0 if gemma else 1)
        elif name.endswith("bias"):
            values = values / 2
        else:
            values = values * (0.5 if "embed" in name or "lm_head" in name else 0.25)
        parameter.data = values.to(torch.bfloat16)
    return model


def write_model(folder, family="llama", save=None, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    kind, fields = (FAMILIES | LATER_FAMILIES | HYBRID_FAMILIES)[family]
    fields, auto = json.loads(json.dumps(SHAPE | fields | changes)), AutoModelForCausalLM
    text, gemma4 = fields, kind.startswith("gemma4")
    if vision := _VISION.get(kind.removesuffix("_moe")):
        tied = text.get("tie_word_embeddings", gemma4)
        fields = {"text_config": dict(text), "vision_config": vision, "tie_word_embeddings": tied}
        auto = AutoModelForImageTextToText
    model = auto.from_config(AutoConfig.for_model(kind, **fields))
    offset = kind.startswith(("gemma", "qwen3_5", "qwen3_next")) and not gemma4
    randomise(model, offset, gemma4).save_pretrained(folder, **(save or {}))
    if vision:  # As its makers write it, and not as transformers does.
        edit_json(folder / "config.json", text_config=text | {"model_type": f"{kind}_text"})
    write_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_wide_model(folder, layers, kind="mistral", **sizes):
    """The family's real width. Each tensor is a stretch of one random pool, so it is quick."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 32002, "max_position_embeddings": 8192} | sizes
    config = AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    pool = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) / 50).bfloat16()
    tensors = {
        name: pool.roll(at * 1009).repeat(t.numel() // len(pool) + 1)[: t.numel()].view(t.shape)
        for at, (name, t) in enumerate(shapes.items())
    }
    config.save_pretrained(folder)
    save_file(
        {n: t + 1 if "norm" in n else t for n, t in tensors.items()}, folder / "model.safetensors"
    )
    write_tokenizer(folder)
    return folder
