"""Writes `samples/` with the makers' own code, and records what that code reads back.

    pip install --no-deps --target MAKERS compressed-tensors==0.17.0 loguru autoawq==0.2.9 \\
        auto-gptq==0.7.1 gptqmodel==7.7.0 nvidia-modelopt==0.49.0
    pip install --target MAKERS omegaconf pulp
    PYTHONPATH=MAKERS python -m tests.workers.formats.make_samples [NAME...]

Later versions of compressed-tensors no longer write act-order.
"""

import ast
import hashlib
import importlib
import importlib.util
import json
import re
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.workers.formats.checkpoints import PUBLISHED, SAMPLES, digest_of, write_plain

LINEAR = re.compile(r"(_proj|\.w\d)\.weight$")
E4M3 = torch.float8_e4m3fn


def root_of(package):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0])


def alone(name):
    """A module without its packages' `__init__`, which import much that packing does not need."""
    top, *inner, _ = name.split(".")
    for depth in range(len(inner) + 1):
        if (package := ".".join([top, *inner[:depth]])) not in sys.modules:
            folder = Path(sys.modules[top].__path__[0]) if depth else root_of(top)
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(folder.joinpath(*inner[:depth]))]
    return importlib.import_module(name)


def definition(path, name, **names):
    """One function or class of a file that cannot be imported without a GPU's libraries."""
    [node] = [n for n in ast.parse(path.read_text()).body if getattr(n, "name", "") == name]
    names |= {"torch": torch, "nn": torch.nn, "log": MagicMock()}
    exec(compile(ast.Module([node], []), path, "exec"), names)
    return names[name]


def noise(name, *shape):
    raw = hashlib.shake_128(name.encode()).digest(int(np.prod(shape)))
    return torch.tensor(np.frombuffer(raw, np.uint8).reshape(shape) / 256, dtype=torch.float32)


def uneven(name, weight):
    """So that neighbouring scales and zeros differ."""
    rows, inputs = weight.shape
    sizes = (0.4 + noise(name, rows, inputs // 16)).repeat_interleave(16, 1)
    return (weight.float() + (noise(name + "+", rows, 1) - 0.5) / 8) * sizes


def shuffled_groups(name, inputs, size):
    return (noise(name + "order", inputs).argsort(stable=True) // size).int()


def as_linear(weight):
    module = torch.nn.Linear(*weight.shape[::-1], bias=False)
    module.weight.data = weight
    return module


def each_linear(plain, pack, also=()):
    """`pack(module, weight)` gives tensors by their last names, and the weight read back."""
    tensors, weights = {}, {}
    for name in [*filter(LINEAR.search, plain), *also]:
        module = name.removesuffix(".weight")
        source = plain.get(name, plain["model.embed_tokens.weight"])
        if packed := pack(module, uneven(name, source)):
            tensors |= {f"{module}.{last}": tensor for last, tensor in packed[0].items()}
            weights[name] = packed[1]
    return tensors, weights


def cast_to_fp8(weight, scale, **others):
    codes = (weight / scale).to(E4M3)
    return {"weight": codes, "weight_scale": scale} | others, codes.float() * scale


def fp8_tensor(plain, folder):
    def pack(module, weight):
        if not module.endswith("o_proj"):
            return cast_to_fp8(weight, weight.abs().max() / 448, input_scale=torch.tensor(0.1))

    config = {"quant_method": "fp8", "activation_scheme": "static"}
    config["ignored_layers"] = ["lm_head", "model.layers.0.self_attn.o_proj"]
    tensors, weights = each_linear(plain, pack)
    return config, tensors | {"model.layers.0.self_attn.k_scale": torch.tensor(2.0)}, weights


def fbgemm(plain, folder):
    def pack(module, weight):
        if ".mlp." in module:
            return cast_to_fp8(weight, weight.abs().amax(1, keepdim=True) / 448)

    left = ["lm_head", *(f"model.layers.0.self_attn.{letter}_proj" for letter in "qkvo")]
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    return config | {"modules_to_not_convert": left}, *each_linear(plain, pack)


def fp8_block(plain, folder):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(16, 32))
    quantiser = SimpleNamespace(quantization_config=config)

    def pack(module, weight):
        codes, scales = Fp8Quantize(quantiser).convert({"m.weight": weight}).values()
        back = Fp8Dequantize(quantiser)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, back

    return json.loads(config.to_json_string(use_diff=False)), *each_linear(plain, pack)


def compressed(plain, folder, groups, ignore):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from transformers import AutoModelForCausalLM

    schemes = {
        f"group_{nth}": ct.QuantizationScheme(targets=[target], weights=weights, format=stored)
        for nth, (target, stored, weights) in enumerate(groups)
    }
    config = ct.QuantizationConfig(config_groups=schemes, ignore=ignore, format="mixed-precision")
    model = AutoModelForCausalLM.from_pretrained(folder)
    ct.apply_quantization_config(model, config)  # It decides which group a module is in.

    def pack(module, weight):
        if not (scheme := getattr(model.get_submodule(module), "quantization_scheme", None)):
            return None
        args, weight, (rows, inputs) = scheme.weights, weight.bfloat16(), weight.shape
        state, seen = {"weight": weight}, weight
        if args.actorder == "group":
            state["weight_g_idx"] = shuffled_groups(module, inputs, args.group_size)
            seen = weight[:, state["weight_g_idx"].argsort()]
        high, wide = args.block_structure or (1, args.group_size or inputs)
        high = rows if args.strategy == "tensor" else high
        blocks = torch.nn.functional.pad(seen, (0, 0, 0, -rows % high))
        blocks = blocks.view(-1, high, inputs // wide, wide)
        ends = blocks.amin((1, 3)), blocks.amax((1, 3))
        ends = [end.flatten() for end in ends] if args.strategy == "tensor" else ends
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(*ends, args, state.get("weight_global_scale"))
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        state = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        if args.strategy == "block":  # `decompress` would guess the blocks' size from the scales.
            return state, ct.dequantize(state["weight"], scale.float(), args=args)
        widened = {} if "fp4" in scheme.format else {"weight_scale": scale.float()}
        return state, compressor.decompress(state | widened, scheme)["weight"]

    packed = each_linear(plain, pack, ["lm_head.weight", "model.embed_tokens.weight"])
    return config.model_dump(mode="json") | {"quantization_status": "compressed"}, *packed


def compressed_8(plain, folder):
    blocks = {"type": "float", "strategy": "block", "block_structure": [40, 32]}
    groups = [
        ("Linear", "float-quantized", blocks),
        ("re:.*[qkv]_proj", "int-quantized", {"strategy": "channel", "symmetric": False}),
        ("re:.*o_proj", "naive-quantized", {"strategy": "tensor"}),
        ("re:.*down_proj", "float-quantized", {"type": "float", "strategy": "channel"}),
        ("lm_head", "naive-quantized", {"num_bits": 4, "group_size": 32}),
    ]
    return compressed(plain, folder, groups, [])


def compressed_words(plain, folder):
    four = {"num_bits": 4, "group_size": 32}
    groups = [
        ("Linear", "pack-quantized", four | {"symmetric": False}),
        (r"re:.*\.[qkvo]_proj", "pack-quantized", four | {"actorder": "group"}),
        ("model.layers.0.self_attn.o_proj", "pack-quantized", {"strategy": "channel"}),
        ("re:.*down_proj", "pack-quantized", {"group_size": 48, "symmetric": False}),
        ("Embedding", "pack-quantized", four | {"actorder": "weight"}),
    ]
    return compressed(plain, folder, groups, ["re:.*head"])


def compressed_fp4(plain, folder):
    from compressed_tensors.quantization.quant_scheme import MXFP4A16, NVFP4A16

    groups = [
        ("Linear", "nvfp4-pack-quantized", NVFP4A16["weights"]),
        ("re:.*(gate|up|o)_proj", "mxfp4-pack-quantized", MXFP4A16["weights"]),
    ]
    return compressed(plain, folder, groups, ["lm_head"])


def scales_and_zeros(weight, order, bits, symmetric):
    """`[outputs, groups]`, with a step to spare so that no code leaves its range."""
    groups = weight[:, order.argsort(stable=True)].unflatten(1, (int(order.max()) + 1, -1))
    low, high = groups.amin(2).clamp(max=-0.05), groups.amax(2).clamp(min=0.05)
    if symmetric:
        low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
    scales = ((high - low) / (2**bits - 3)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).ceil()
    return scales, zeros


def awq(plain, folder):
    unpacked = alone("awq.utils.packing_utils").dequantize_gemm
    path = Path(sys.modules["awq"].__path__[0], "modules/linear/gemm.py")
    gemm = definition(path, "WQLinear_GEMM", get_best_device=lambda: "cpu")

    def pack(module, weight):
        found = scales_and_zeros(weight, torch.arange(weight.shape[1]) // 16, 4, False)
        own = gemm.from_linear(as_linear(weight), 4, 16, False, *(t.T.contiguous() for t in found))
        return own.state_dict(), unpacked(own.qweight, own.qzeros, own.scales.float(), 4, 16).T

    config = {"quant_method": "awq", "bits": 4, "group_size": 16, "zero_point": True}
    return config | {"version": "GEMM", "modules_to_not_convert": ["gate"]}, *each_linear(
        plain, pack
    )


def packed_by_gptq(module, weight, bits, group_size, sym, desc_act=False):
    layer = alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    own, inputs = layer(bits, group_size, *weight.shape[::-1], bias=True), weight.shape[1]
    order = shuffled_groups(module, inputs, group_size) if desc_act else own.g_idx
    own.pack(as_linear(weight), *scales_and_zeros(weight, order, bits, sym), order)
    back = own(torch.eye(inputs)).T
    own.scales = own.scales.half()
    return own, back


def gptq(plain, folder):
    usual = {"bits": 4, "group_size": 32, "sym": True, "desc_act": False}
    dynamic = {
        r"-:.*\.o_proj": {},
        r"+:.*\.down_proj": {"bits": 8, "sym": False},
        r".*\.(gate|up)_proj": {"group_size": -1, "sym": False},
    }

    def pack(module, weight):
        found = [key for key in dynamic if re.match(key.split(":")[-1], module)]
        if not any(key.startswith("-") for key in found):
            own, back = packed_by_gptq(
                module, weight, **usual | (dynamic[found[0]] if found else {})
            )
            return own.state_dict(), back  # with the bias of zeros that AutoGPTQ gave every module

    config = {"quant_method": "gptq", "lm_head": True, "dynamic": dynamic} | usual
    return config, *each_linear(plain, pack, ["lm_head.weight"])


def gptq_v2(plain, folder):
    path = root_of("gptqmodel") / "utils/model.py"
    to_v2 = definition(path, "convert_gptq_v1_to_v2_format_module", BaseQuantLinear=torch.nn.Module)
    usual = {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}

    def pack(module, weight):
        own, back = packed_by_gptq(module, weight, **usual)
        own.qzero_format = lambda format: None
        to_v2(own, 4, torch.int32)
        return {last: t for last, t in own.state_dict().items() if last != "bias"}, back

    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"} | usual
    return config, *each_linear(plain, pack)


def gptq_act_order(plain, folder):
    usual = {"bits": 8, "group_size": 16, "sym": True}

    def pack(module, weight):
        own, back = packed_by_gptq(module, weight, **usual, desc_act=".experts.1." not in module)
        return own.state_dict(), back

    return {"quant_method": "gptq", "desc_act": True} | usual, *each_linear(plain, pack)


def modelopt_tensor(kind):
    module = importlib.import_module(f"modelopt.torch.quantization.qtensor.{kind.lower()}_tensor")
    return getattr(module, f"{kind}QTensor")


def mxfp4(plain, folder):
    """ModelOpt packs the blocks, and transformers reads them back as it reads OpenAI's."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, weights = {}, {}
    for name in (name for name in plain if name.endswith("_proj")):
        experts, inputs, rows = plain[name].shape
        weight = uneven(name, plain[name].mT.flatten(0, 1))
        packed, scales = modelopt_tensor("MXFP4").quantize(weight, 32)
        blocks = packed._quantized_data.view(experts, rows, inputs // 32, 16)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales.view(blocks.shape[:-1])}
        weights[name] = convert_moe_packed_tensors(blocks, tensors[f"{name}_scales"])
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return {"quant_method": "mxfp4", "modules_to_not_convert": left}, tensors, weights


def modelopt_config(algorithm, **more):
    quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"} | more
    return {"producer": {"name": "modelopt", "version": "0.49.0"}, "quantization": quantization}


def modelopt_nvfp4(plain, folder):
    def pack(module, weight):
        own, scales, factor = modelopt_tensor("NVFP4").quantize(weight, 16)
        back = own.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
        tensors = {"weight": own._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
        return tensors | {"input_scale": torch.tensor(0.1)}, back

    config = modelopt_config("NVFP4", group_size=16, exclude_modules=["lm_head"])
    return config, *each_linear(plain, pack, ["model.layers.0.mlp.gate.weight"])


def modelopt_fp8(plain, folder):
    def pack(module, weight):
        if ".mlp." not in module:
            own, scale = modelopt_tensor("FP8").quantize(weight)
            return {"weight": own._quantized_data, "weight_scale": scale}, own.dequantize(
                scale=scale
            )

    config = modelopt_config("FP8", exclude_modules=["model.layers.0.mlp*"])
    return config, *each_linear(plain, pack, ["lm_head.weight"])


if __name__ == "__main__":
    for name in sys.argv[1:] or PUBLISHED:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            folder = write_plain(Path(scratch), PUBLISHED[name])
            make = globals()[name.replace("-", "_")]
            config, tensors, weights = make(load_file(folder / "model.safetensors"), folder)
            notes = {"config": config, "replaces": [*weights], "digest": digest_of(name, weights)}
            tensors = {own: tensor.contiguous() for own, tensor in tensors.items()}
            save_file(tensors, SAMPLES / f"{name}.safetensors", {"notes": json.dumps(notes)})
