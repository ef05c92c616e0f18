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


def randomise(model, gemma=False):
    """bf16 values that do not depend on torch's generator, so hashes of answers can be pinned."""
    import hashlib

    import numpy as np
    import torch

    corrections = [(name, b) for name, b in model.named_buffers() if "correction" in name]
    for name, parameter in [*model.named_parameters(), *corrections]:
        raw = hashlib.shake_128(name.encode()).digest(parameter.numel())
        values = torch.tensor(np.frombuffer(raw, np.int8).reshape(parameter.shape) / 128.0)
        if "correction" in name:  # As GLM's real ones, they are too close together for bf16.
            parameter.data = (values / 4 + 100).float()
            continue
        if name.endswith("sinks"):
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
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, fields = (FAMILIES | LATER_FAMILIES)[family]
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(SHAPE | fields | changes)))
    model = randomise(AutoModelForCausalLM.from_config(config), kind.startswith("gemma"))
    model.save_pretrained(folder, **(save or {}))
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
