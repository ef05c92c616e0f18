"""Small quantised checkpoints. `samples/` has the tensors that their makers' code packed."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lockstep.kernels.quantised import Quantised, dequantised
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.layouts import Layouts
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.model.families import read_config
from tests import models

SAMPLES = Path(__file__).with_name("samples")

_DENSE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 192, "vocab_size": 288}
_DENSE |= {"num_attention_heads": 4}
_SPARSE = _DENSE | {"hidden_size": 32, "intermediate_size": 288, "num_experts_per_tok": 2}
SHAPES = {
    "llama": _DENSE,
    "llama-biased": _DENSE | {"num_key_value_heads": 2},
    "llama3": _DENSE,
    "mixtral": _SPARSE | {"num_local_experts": 3},
    "gpt_oss": _SPARSE | {"num_local_experts": 3, "layer_types": ["sliding_attention"]},
    "olmoe": _SPARSE
    | {"num_experts": 4, "hidden_size": 64, "intermediate_size": 32, "head_dim": 16},
    "glm4_moe": _SPARSE
    | {"n_routed_experts": 3, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    | {"moe_intermediate_size": 96, "n_shared_experts": 1},
}
NARROW_EXPERTS = ("olmoe", "glm4_moe")
"""Their experts have one slice, so ranks take whole ones."""

PUBLISHED = {
    "fp8-tensor": "llama-biased",
    "fp8-block": "glm4_moe",
    "fbgemm": "llama3",
    "compressed-8": "llama3",
    "compressed-words": "llama",
    "compressed-fp4": "llama",
    "awq": "mixtral",
    "gptq": "llama",
    "gptq-v2": "llama-biased",
    "gptq-act-order": "olmoe",
    "mxfp4": "gpt_oss",
    "modelopt-nvfp4": "olmoe",
    "modelopt-fp8": "llama",
}
AT_LOAD = {"fp8": "llama", "int8": "llama3", "int4": "mixtral"}
"""Values of the setting `quantization`."""

FAMILY_OF = PUBLISHED | AT_LOAD


def write_plain(folder, family):
    return models.write_model(folder, family, **SHAPES[family])


def notes_of(name):
    """Its `config`, the plain tensors that it `replaces`, and its maker's `digest` of those."""
    with safe_open(SAMPLES / f"{name}.safetensors", "pt") as file:
        return json.loads(file.metadata()["notes"])


def save(tensors, folder):
    (folder / "model.safetensors").unlink()
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


def write_checkpoint(folder, name):
    """For a name in `AT_LOAD`, it is a plain one."""
    write_plain(folder, FAMILY_OF[name])
    if name in AT_LOAD:
        return folder
    notes, tensors = notes_of(name), load_file(folder / "model.safetensors")
    kept = {own: tensor for own, tensor in tensors.items() if own not in notes["replaces"]}
    save(kept | load_file(SAMPLES / f"{name}.safetensors"), folder)
    if "producer" in notes["config"]:
        (folder / "hf_quant_config.json").write_text(json.dumps(notes["config"]))
    else:
        models.edit_json(folder / "config.json", quantization_config=notes["config"])
    return folder


def options_of(name):
    """For `ThreadedRanks`."""
    return {
        "arithmetic": 2,
        "quantization": name if name in AT_LOAD else None,
        "expert_parallel": FAMILY_OF[name] in NARROW_EXPERTS,
    }


def opened(folder):
    source = ModelSource.find(str(folder))
    checkpoint = Checkpoint(source.weight_files(), read_config(source.config())[0])
    checkpoint.untie_if_head_differs()
    return checkpoint


def multiplied_out(checkpoint, stored_name):
    """Lockstep's reading of a quantised matrix, as a plain checkpoint would hold it."""

    def one(name):
        matrix = checkpoint.tensors[name]
        return torch.tensor(dequantised(matrix) if isinstance(matrix, Quantised) else matrix)

    module, _ = Layouts(checkpoint.spec, []).split(stored_name)
    experts, _, last = module.rpartition(".")
    if not experts.endswith(".experts"):
        return one(f"{module}.weight")
    names = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    count = checkpoint.spec.mixture.router.experts
    each = [[one(f"{experts}.{n}.{name}.weight") for name in names] for n in range(count)]
    return torch.stack([torch.stack(own, 1).flatten(0, 1).T for own in each])  # as gpt-oss's


def digest_of(name, weights):
    """compressed-tensors gives NVFP4 only as bf16. Every other is compared in float32."""
    running = hashlib.sha256()
    for own in sorted(weights):
        values = weights[own].bfloat16() if name == "compressed-fp4" else weights[own]
        running.update(np.ascontiguousarray(values.float().numpy() + np.float32(0)).data)
    return running.hexdigest()[:16]
