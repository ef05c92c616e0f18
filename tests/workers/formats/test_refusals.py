"""What Lockstep cannot read, it refuses by the name of a field or of a tensor."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from lockstep import LLM, ModelError
from lockstep.workers.loading import identity
from lockstep.workers.model.families import read_config
from tests import models
from tests.workers.experts.test_layouts import added, edited, first_is, without
from tests.workers.formats.checkpoints import notes_of, opened, save

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4}
FP8 = {"quant_method": "fp8"}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2}


def compressed(stored="pack-quantized", targets=("Linear",), **weights):
    group = {"targets": list(targets), "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"g": group}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; Lockstep reads fp8, "),
        ({"quant_method": "gguf"}, "quant_method is 'gguf'"),
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("awq", "quantization_config must be an object"),
        (AWQ | {"version": "gemv"}, "quantization_config.version is 'gemv'"),
        (AWQ | {"version": "marlin"}, "version is 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits is 8; Lockstep reads 4$"),
        (
            AWQ | {"modules_to_not_convert": "gate"},
            "modules_to_not_convert must be a list of names",
        ),
        (AWQ | {"modules_to_not_convert": ["k_proj"]}, "q_proj is int4 .*k_proj is not quantised"),
        (GPTQ | {"bits": 2}, "bits is 2; Lockstep reads 4, 8"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"group_size": 24}, "group_size gives a scale to 24 inputs"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is set"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is set"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 3}}}, r"dynamic.\+:.\*down.bits is 3"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "dynamic has '\\(', which is no regular expression"),
        (GPTQ | {"dynamic": {".*up_": {"bits": 8}}}, "gate_proj is int4 .*up_proj is int8"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size must be two sizes"),
        (FP8 | {"weight_block_size": [128, 8]}, "weight_block_size gives a scale to 8 inputs"),
        ({"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo is 'W4A8_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32; Lockstep reads 16"),
        (compressed("marlin-24"), "format is 'marlin-24'"),
        (compressed("dense"), "format is 'dense'"),
        (compressed(num_bits=3), "config_groups.g.weights.num_bits is 3"),
        (compressed(type="float"), "weights are fp4, which pack-quantized does not hold"),
        (compressed(strategy="token"), "strategy is 'token'"),
        (compressed("nvfp4-pack-quantized", type="float"), "group_size is 128; Lockstep reads 16"),
        (compressed("float-quantized", type="float", num_bits=8, symmetric=False), "symmetric is"),
        (compressed(targets=["Embedding"], actorder="group"), "embed_tokens is in act-order"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config is"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.f"),
    ],
)
def test_by_the_config(config, cause):
    with pytest.raises(ModelError, match=cause):
        read_config(LLAMA | {"quantization_config": config})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization": {"bits": 4}}, "sets quantization, as MLX does"),
        (
            {"intermediate_size": 1000},
            r"0.mlp.down_proj is quantised, .* 1000\]; .* multiples of 16",
        ),
        ({"head_dim": 24, "num_attention_heads": 4}, r"o_proj is quantised, .* \[0, 24, 48, "),
        (
            {"model_type": "mixtral", "quantization_config": FP8 | {"ignored_layers": ["3.w2"]}},
            "experts.0.down_proj is fp8 .*experts.3.down_proj is not quantised",
        ),
    ],
)
def test_by_the_models_shape(config, cause):
    with pytest.raises(ModelError, match=cause):
        read_config(LLAMA | {"quantization_config": FP8} | config)


UP, QUERY = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"
FUSED = "model.layers.0.mlp.experts.down_proj"


def all_bytes(name, byte):
    return edited(name, lambda t: torch.full_like(t.view(torch.uint8), byte).view(t.dtype))


def as_plain(module, *shape):
    def change(tensors):
        kept = {name: t for name, t in tensors.items() if not name.startswith(module)}
        return kept | {f"{module}.weight": torch.ones(shape)}

    return change


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (
            "gptq",
            edited(f"{UP}.qweight", lambda t: t[:-1]),
            r"qweight has shape \[7, 192\], .*\[8,",
        ),
        (
            "gptq",
            edited(f"{QUERY}.scales", lambda t: t.T),
            r"scales has shape \[64, 2\], .*\[2, 64",
        ),
        ("gptq", edited(f"{QUERY}.scales", lambda t: t.int()), "scales is I32, and config.json"),
        ("gptq", first_is(f"{QUERY}.scales", torch.inf), f"{QUERY}.scales has a value that is not"),
        ("gptq", without(f"{QUERY}.qzeros"), f"^{QUERY}.qzeros is missing from"),
        ("gptq", without(f"{QUERY}.qweight"), f"{QUERY}.(g_idx|qzeros|scales|bias)"),
        ("gptq", first_is(f"{QUERY}.qzeros", 0), "qzeros has a zero off the middle .* symmetric"),
        ("gptq", first_is(f"{QUERY}.bias", 1), f"{QUERY}.bias, which config.json does not call"),
        ("gptq", as_plain(QUERY, 64, 64), "q_proj is not quantised, and .*k_proj is int4"),
        ("gptq-v2", first_is(f"{UP}.g_idx", 2), f"{UP}.g_idx names a group outside 0 to 1"),
        ("gptq-v2", first_is(f"{UP}.g_idx", -1), f"{UP}.g_idx names a group outside"),
        ("gptq-v2", edited(f"{UP}.g_idx", lambda t: t[1:]), r"g_idx has shape \[63\]"),
        ("gptq-v2", edited(f"{UP}.g_idx", lambda t: t.float()), "g_idx is F32"),
        ("gptq-v2", without(f"{UP}.g_idx"), f"^{UP}.g_idx is missing"),
        ("awq", edited(f"{QUERY}.qzeros", lambda t: t[:1]), r"qzeros has shape \[1, 8\]"),
        ("fp8-tensor", without(f"{UP}.weight_scale"), f"^{UP}.weight_scale is missing"),
        ("fp8-tensor", added(f"{UP}.weight_scale", 64), r"\[64\], .* \[1, 1\] or \[192, 1\]"),
        ("fp8-tensor", added(f"{UP}.weight", 192, 64), "weight is F32, .* calls for F8_E4M3"),
        ("fp8-tensor", edited(f"{UP}.weight", lambda t: t.to(torch.float8_e5m2)), "is F8_E5M2"),
        ("fp8-block", first_is(f"{QUERY}.weight_scale_inv", torch.nan), "_inv has a value that is"),
        ("compressed-8", first_is("lm_head.weight", 8), "lm_head.weight has a value that does not"),
        ("compressed-8", without(f"{QUERY}.weight_zero_point"), "weight_zero_point is missing"),
        ("compressed-words", first_is(f"{UP}.weight_shape", 5), r"weight_shape is \[5, 64\]"),
        ("compressed-fp4", first_is(f"{QUERY}.weight_global_scale", 0), "global_scale is 0.0, and"),
        (
            "modelopt-nvfp4",
            all_bytes(f"{QUERY}.weight_scale", 127),
            "scale has a value that is not",
        ),
        ("modelopt-nvfp4", added(f"{QUERY}.pre_quant_scale", 32), "pre_quant_scale, which config"),
        ("mxfp4", all_bytes(f"{FUSED}_scales", 255), f"{FUSED}_scales has a value that is not"),
        ("mxfp4", without(f"{FUSED}_scales"), f"^{FUSED}_scales is missing"),
        ("mxfp4", edited(f"{FUSED}_blocks", lambda t: t[:2]), r"_blocks has .* \[3, 32, 9, 16\]"),
    ],
)
def test_by_a_tensor(format_model, tmp_path, name, change, cause):
    folder = shutil.copytree(format_model(name), tmp_path / "model")
    save(change(load_file(folder / "model.safetensors")), folder)
    with pytest.raises(ModelError, match=cause):
        identity.weights_digest(opened(folder), 2)


def test_a_truncated_file(format_model, tmp_path):
    path = shutil.copytree(format_model("mxfp4"), tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"is truncated: \S+_proj_scales ends at byte"):
        opened(path.parent)


def test_tensors_that_the_config_does_not_describe(format_model, tmp_path):
    folder = shutil.copytree(format_model("awq"), tmp_path / "model")
    config = notes_of("awq")["config"] | {"modules_to_not_convert": ["o_proj"]}
    models.edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(
        ModelError, match=r"o_proj\.\w+ belongs to a quantised module, which config"
    ):
        opened(folder)
    models.edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(ModelError, match=r"qweight is I32; .* quantization_config calls for"):
        opened(folder)


def test_a_value_that_a_rank_finds_stops_the_start(format_model, tmp_path):
    folder = shutil.copytree(format_model("gptq"), tmp_path / "model")
    save(first_is(f"{UP}.scales", torch.nan)(load_file(folder / "model.safetensors")), folder)
    with pytest.raises(ModelError, match=f"{UP}.scales has a value that is not finite"):
        LLM(folder, device="cpu")
