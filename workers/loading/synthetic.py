"""Made-up models, for checking and timing a device without a download."""

import json
import math
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lockstep.kernels import bf16
from lockstep.kernels.checks.inputs import made_up
from lockstep.kernels.experts import Clamp, Router
from lockstep.kernels.interface import Stored
from lockstep.kernels.rotary import Rope
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import LayerSpec, Mixture, ModelSpec

_ROPE = Rope(5e5)
_SHIFT = 17  # values between the starts of two rows

LLAMA_8B = ModelSpec(128256, 4096, 14336, 32, 8, 128, (LayerSpec(_ROPE),) * 32, 1e-5, 128**-0.5)

LLAMA_70B = ModelSpec(128256, 8192, 28672, 64, 8, 128, (LayerSpec(_ROPE),) * 80, 1e-5, 128**-0.5)

_SPARSE = LayerSpec(_ROPE, feed_forward="experts")
_SPARSE_PAIR = LayerSpec(_ROPE, 128, feed_forward="experts"), _SPARSE

QWEN3_30B = ModelSpec(
    *(151936, 2048, 0, 32, 4, 128, (_SPARSE,) * 48, 1e-6, 128**-0.5),
    qk_norm=True,
    mixture=Mixture(Router(128, 8), 768),
)

MIXTRAL_8X7B = ModelSpec(
    *(32000, 4096, 0, 32, 8, 128, (_SPARSE,) * 32, 1e-5, 128**-0.5),
    mixture=Mixture(Router(8, 2), 14336),
)

GPT_OSS_120B = ModelSpec(
    *(201088, 2880, 0, 64, 8, 64, _SPARSE_PAIR * 18, 1e-5, 0.125),
    qkv_bias=True,
    output_bias=True,
    mlp_bias=True,
    sinks=True,
    mixture=Mixture(Router(128, 4), 2880, clamp=Clamp(7.0, 1.702)),
)

SMALL = ModelSpec(
    *(1000, 256, 1024, 16, 4, 64, (LayerSpec(_ROPE, window=200), LayerSpec(_ROPE)), 1e-5, 0.125),
    qkv_bias=True,
    qk_norm=True,
    post_norms=True,
    score_cap=30.0,
    logit_cap=30.0,
)
"""It has most of the families' features, and divides among up to 16 ranks."""


def _deviation(spec: ModelSpec, name: str, inputs: int) -> float:
    """Activations stay near 1. A few keys stand out in attention, and a few tokens in logits."""
    if name.startswith(("model.embed_tokens", "lm_head")):
        return min(4 / math.sqrt(inputs), 1 / spec.embedding_scale)
    return (1.6 if "q_proj" in name or "k_proj" in name else 1) / math.sqrt(inputs)


def _tensor(spec: ModelSpec, name: str, shape: tuple[int, ...]) -> Stored:
    if len(shape) != 2:
        centre = 1 - spec.norm_offset if "norm" in name else 0
        centre = 1 if name.endswith(("scale", "scalar", "linear_attn.norm.weight")) else centre
        sharp = spec.value_norm and name.endswith(("q_norm.weight", "k_norm.weight"))
        scale = np.float32(spec.head_dim**-0.25 if sharp else 1)  # Gemma 4 has no other scale.
        return bf16.narrow((made_up(name, *shape) + np.float32(centre)) * scale)
    rows, inputs = shape
    scale = np.float32(math.sqrt(12) * _deviation(spec, name, inputs))
    values = bf16.narrow(made_up(name, rows * _SHIFT + inputs) * scale)
    return sliding_window_view(values, inputs)[::_SHIFT][:rows]


class MadeUpWeights:
    """They follow from the tensors' names. Rows overlap, so a large model takes little memory."""

    def __init__(self, spec: ModelSpec) -> None:
        parts = Shard(spec).parts()
        self.tensors = {name: _tensor(spec, name, part.shape) for name, part in parts.items()}

    def write(self, folder: Path) -> ModelSource:
        ends = np.cumsum([tensor.nbytes for tensor in self.tensors.values()]).tolist()
        entries = {
            name: {"dtype": "BF16", "shape": t.shape, "data_offsets": [end - t.nbytes, end]}
            for (name, t), end in zip(self.tensors.items(), ends, strict=True)
        }
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.writelines(tensor.tobytes() for tensor in self.tensors.values())
        return ModelSource(str(folder), is_folder=True)
