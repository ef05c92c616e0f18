"""The binaries of the models that mix kinds of layer, against the reference at their shapes."""

from collections.abc import Iterator
from typing import Any

from lockstep.cluster.doctor.full.case import Context, Result
from lockstep.cluster.doctor.full.steps.binaries import one_layer
from lockstep.cluster.doctor.full.steps.models import shape
from lockstep.kernels.checks.audit import Audited
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.workers.model.families import read_config
from lockstep.workers.startup.gpu_start import check_head
from lockstep.workers.startup.probe import Probe
from lockstep.workers.step.gpu_runner import GpuRunner

_VOCABULARY = 8192  # The dense models' cases have real ones.
_QWEN = {"model_type": "qwen3_5_text", "linear_num_key_heads": 16}
_GEMMA = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "sliding_window": 1024}
_LARGE_GEMMA = _GEMMA | {"attention_k_eq_v": True}

SHARDS: dict[str, tuple[dict[str, Any], int]] = {
    "Qwen3.5-0.8B": (
        shape(_VOCABULARY, 1024, 3584, 4, 8, 2, 256) | _QWEN | {"linear_num_value_heads": 16},
        1,
    ),
    "a TP 2 shard of Qwen3.5-27B": (
        shape(_VOCABULARY, 5120, 17408, 4, 24, 4, 256) | _QWEN | {"linear_num_value_heads": 48},
        2,
    ),
    "a TP 2 shard of Gemma-4-26B-A4B": (
        shape(_VOCABULARY, 2816, 2112, 6, 16, 8, 256)
        | _LARGE_GEMMA
        | {"num_global_key_value_heads": 2, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        2,
    ),
    "Gemma-4-E2B": (
        shape(_VOCABULARY, 1536, 6144, 12, 8, 1, 256)
        | _GEMMA
        | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": _VOCABULARY}
        | {"sliding_window": 512, "num_kv_shared_layers": 6, "use_double_wide_mlp": True},
        1,
    ),
}

_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def shrunk(config: dict[str, Any]) -> dict[str, Any]:
    """With the same kinds of layer."""
    sizes = {"hidden_size_per_layer_input": 16, "num_global_key_value_heads": 1, "top_k_experts": 2}
    sizes |= {"num_experts": 4}
    small = config | _SMALL | {name: size for name, size in sizes.items() if config.get(name)}
    if not config["model_type"].startswith("qwen"):
        small = {name: size for name, size in small.items() if not name.startswith("linear")}
    return small


def serve(name: str, context: Context) -> Iterator[Result]:
    """One sequence whole, in company, in chunks and as decode, and then through graphs."""
    config, ranks = SHARDS[name]
    spec, _ = read_config(context.size(config, shrunk(config)))
    audited = Audited(backend := GpuBackend(Gpu(0)), brief=True)
    decoder = one_layer(audited, spec, ranks)
    probe = Probe(decoder, context.size(1700, 6))  # Past a window and three segments.
    decoder.backend = backend
    runner = GpuRunner(decoder, backend, context.size([1, 32], []), 2048)
    runner.allocate(probe.pages)
    decoder.backend = audited
    wanted = probe.trace(runner.eager, (-2, -1))
    decoder.backend = backend
    yield from audited.findings()
    if context.mode != "rehearsal":
        yield from probe.compare(wanted, runner.eager, runner.forward)
        for size in spec.head_dims:
            yield from check_head(backend, size)
