"""Each family's answers against the CPU's, at the size of head that its real models have."""

from collections.abc import Iterator
from typing import Any

from lockstep.cluster.doctor.cpu import cpu_worker
from lockstep.cluster.doctor.full.case import Context, Result
from lockstep.cluster.doctor.full.rehearsal import later_start
from lockstep.cluster.doctor.full.steps import hybrids
from lockstep.cluster.doctor.full.steps.answers import (
    KV_CACHE_BYTES,
    Answers,
    same_hash,
    same_identity,
)
from lockstep.cluster.doctor.full.steps.models import (
    Scored,
    against_transformers,
    shape,
    write_model,
)
from lockstep.kernels.checks.findings import Finding
from lockstep.workers.collectives import Alone
from lockstep.workers.model.quantisation import with_setting
from lockstep.workers.pipeline import Links
from lockstep.workers.worker import Seat, Worker, WorkerSetup

_SCALED = {"factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
_LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}
_WINDOW = {"sliding_window": 200}
_GEMMA = {"head_dim": 256, "num_attention_heads": 4}
_GRANITE = {
    "head_dim": 64,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,
    "logits_scaling": 6.0,
}


def _experts(field: str, count: int, chosen: int) -> dict[str, int]:
    return {field: count, "num_experts_per_tok": chosen}


_DELTA = _GEMMA | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA_MOE = _DELTA | _experts("num_experts", 32, 4)
_DELTA_MOE |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_GEMMA_4: dict[str, Any] = {
    "model_type": "gemma4_text",
    **_GEMMA | _WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
}

CONFIGS: dict[str, dict[str, Any]] = {
    "Llama 3.2": {
        "model_type": "llama",
        "head_dim": 64,
        "tie_word_embeddings": True,
        "rope_parameters": _LLAMA_3,
    },
    "Llama with biases, yarn and odd sizes": {
        "model_type": "llama",
        "hidden_size": 200,
        "intermediate_size": 1100,
        "head_dim": 80,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "attention_bias": True,
        "mlp_bias": True,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "yarn", **_SCALED, "factor": 16.0},
    },
    "Mistral": {"model_type": "mistral", **_WINDOW},
    "Qwen 2": {"model_type": "qwen2", "num_attention_heads": 7, "num_key_value_heads": 1},
    "Qwen 3": {"model_type": "qwen3"},
    "Gemma": {"model_type": "gemma", **_GEMMA, "num_key_value_heads": 1},
    "Gemma 2": {
        "model_type": "gemma2",
        **_GEMMA | _WINDOW,
        "query_pre_attn_scalar": 144,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 5.0,
    },
    "Gemma 3": {
        "model_type": "gemma3_text",
        **_GEMMA | _WINDOW,
        "query_pre_attn_scalar": 64,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "Granite": {"model_type": "granite", **_GRANITE},
    "Granite-MoE": {
        "model_type": "granitemoe",
        **_GRANITE | _experts("num_local_experts", 32, 8),
        "intermediate_size": 256,
    },
    "Mixtral": {"model_type": "mixtral", **_experts("num_local_experts", 8, 2)},
    "Qwen2-MoE": {
        "model_type": "qwen2_moe",
        **_experts("num_experts", 60, 4),
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 512,
    },
    "Qwen3-MoE": {
        "model_type": "qwen3_moe",
        **_experts("num_experts", 128, 8),
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
    "OLMoE": {
        "model_type": "olmoe",
        **_experts("num_experts", 64, 8),
        "intermediate_size": 128,
        "num_attention_heads": 4,
    },
    "GLM-4.5": {
        "model_type": "glm4_moe",
        **_experts("n_routed_experts", 40, 4),
        "moe_intermediate_size": 256,
        "n_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        **_WINDOW | _experts("num_local_experts", 32, 4),
        "head_dim": 64,
        "hidden_size": 320,
        "intermediate_size": 320,
        "swiglu_limit": 1.5,
    },
    "Qwen 3.5": {"model_type": "qwen3_5_text", **_DELTA},
    "Qwen3.5-MoE": {"model_type": "qwen3_5_moe_text", **_DELTA_MOE},
    "Qwen3-Next": {"model_type": "qwen3_next", **_DELTA_MOE},
    "Gemma 4": _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "Gemma 4 Unified": _GEMMA_4 | {"model_type": "gemma4_unified_text"},
    "Gemma 4 with experts": _GEMMA_4
    | {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 4}
    | {"moe_intermediate_size": 192},
    "Gemma 4 with per-layer embeddings": _GEMMA_4
    | {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
}

QUANTISED = {"int4": "Granite-MoE", "int8": "Llama 3.2", "fp8": "Qwen 3"}
"""A family for each value of the setting `quantization`."""


def config_of(name: str, context: Context) -> dict[str, Any]:
    config = shape(4000, 512, 1408, 2, 8, 2, 128) | CONFIGS[name]
    if context.mode == "rehearsal":
        small = shape(100, 32, 64, 2, 2, 1, 16)
        del small["max_position_embeddings"], small["num_hidden_layers"]
        shrunk = {"sliding_window": 10, "query_pre_attn_scalar": 9, "num_experts_per_tok": 2}
        shrunk |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
        shrunk |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16)
        config |= small | {field: value for field, value in shrunk.items() if field in config}
        if config["model_type"].startswith(("gemma4", "qwen3_5", "qwen3_next")):
            config = hybrids.shrunk(config)
    if config.get("hidden_size_per_layer_input"):
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    return config


def setup_of(name: str, context: Context, quantization: str | None = None) -> WorkerSetup:
    source, spec = write_model(context, config := config_of(name, context))
    spec = with_setting(spec, config, quantization)
    return WorkerSetup(
        *(source, spec, 640, KV_CACHE_BYTES),
        device="cuda",
        token_budget=512,
        graph_rows=1,
        arithmetic=2,
    )


def answers(
    context: Context, worker: Worker, setup: WorkerSetup, links: Links | None = None
) -> Answers:
    lengths, tokens = context.size(([600, 70, 3], 12), ([24], 2))
    return Answers(worker, setup, lengths, links, max_tokens=tokens, logprobs=2, prompt_logprobs=0)


def run(
    name: str, context: Context, tensor_cores: bool = True, quantization: str | None = None
) -> Iterator[Result]:
    setup = setup_of(name, context, quantization)
    with later_start(context):
        worker: Any = Worker(setup, Alone(), Seat(gpu=0))
    if tensor_cores:
        kept = worker.decoder.backend.tensor_cores
        yield Finding("start", kept, "with tensor cores" if kept else "it fell back to float32")
    worker.decoder.backend.tensor_cores &= tensor_cores
    gpu = answers(context, worker, setup)
    if context.mode != "dry":
        cpu = answers(context, cpu_worker(setup), setup)
        yield same_hash(gpu.numbers(), cpu.numbers())
        yield same_identity(gpu, cpu)
    if setup.spec.needs_arithmetic_2 and not quantization:
        texts = [
            Scored(prompt + [s.token for s in answer], [s.logprob for s in scored + answer])
            for prompt, scored, answer in zip(
                gpu.prompts, gpu.prompt_scores, gpu.scores, strict=True
            )
        ]
        yield against_transformers(context, setup.source.name, texts, bool(setup.spec.mixture))
