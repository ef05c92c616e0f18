"""Reads each `quant_method`'s config, and refuses by its field what Lockstep would get wrong."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lockstep.kernels.quantised import Format
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.quantisation import rules
from lockstep.workers.model.quantisation.compressed_tensors import read_compressed_tensors
from lockstep.workers.model.quantisation.rules import Names, Rule, one_of
from lockstep.workers.model.spec import ModelError, Scheme

_BY_ROW = Format("fp8", 0, "float32")
_NVFP4 = Scheme(Format("fp4", 16, "e4m3"), "modelopt_fp4")
_MODELOPT = {
    "FP8": Scheme(_BY_ROW, block_rows=0),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(_BY_ROW),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def _all_but(left: Sequence[str], scheme: Scheme, head: bool) -> Rule:
    is_left = rules.listed(left)

    def rule(names: Names) -> Scheme | None:
        plain = rules.is_embedding(names) or (rules.is_head(names) and not head) or is_left(names)
        return None if plain else scheme

    return rule


def _fp8(fields: Fields, dtype: str) -> Rule:
    one_of(fields, "fmt", ["e4m3"], "e4m3")
    rules.refuse_if_set(fields, "store_dtype")
    scheme = Scheme(_BY_ROW, block_rows=None)
    if fields.get("weight_block_size") is not None:
        rows, block = rules.block_size(fields, "weight_block_size")
        scheme = Scheme(Format("fp8", block, "float32"), block_rows=rows)
    left = fields.texts("ignored_layers") + fields.texts("modules_to_not_convert")
    return _all_but(left, scheme, head=bool(left))  # With no list, the makers leave the head.


def _awq(fields: Fields, dtype: str) -> Rule:
    rules.refuse_if_set(fields, "dynamic", "rotation", "adapter")
    for name in ("version", "format", "checkpoint_format"):
        one_of(fields, name, ["gemm"], "gemm")
    if fields.get("backend") == "llm-awq":
        raise ModelError(f"{fields.title('backend')} is 'llm-awq'; Lockstep reads AutoAWQ's gemm")
    one_of(fields, "w_bit" if fields.get("w_bit") else "bits", [4], 4)
    block = rules.group_size(fields, "q_group_size" if fields.get("q_group_size") else "group_size")
    scheme = Scheme(Format("int4", block, "float16", zeros=True), "awq")
    return _all_but(fields.texts("modules_to_not_convert"), scheme, fields.flag("lm_head"))


def _gptq_scheme(fields: Fields) -> Scheme:
    rules.refuse_if_set(fields, "is_marlin_format", "rotation", "adapter")
    one_of(fields, "pack_dtype", ["int32"], "int32")
    name = "checkpoint_format" if fields.get("checkpoint_format") else "format"
    layout = one_of(fields, name, ("gptq", "gptq_v2"), "gptq")
    values: Any = f"int{one_of(fields, 'bits', (4, 8))}"
    block, zeros = rules.group_size(fields, "group_size", 128), not fields.flag("sym", True)
    ordered = bool(block) and fields.flag("desc_act") and not fields.flag("static_groups")
    return Scheme(Format(values, block, "float16", zeros, ordered), layout)


def _gptq(fields: Fields, dtype: str) -> Rule:
    usual, head, exceptions = _gptq_scheme(fields), fields.flag("lm_head"), []
    for entry in fields.table("dynamic"):
        text = entry[2:] if entry.startswith(("+:", "-:")) else entry
        own = None
        if not entry.startswith("-:"):
            own = _gptq_scheme(fields.inner("dynamic").inner(entry, inherited=fields))
        exceptions.append((rules.pattern(text, fields.title("dynamic")), own))
    only = fields.texts("modules_in_block_to_quantize")
    is_chosen = rules.listed(only)

    def rule(names: Names) -> Scheme | None:
        wanted = head if rules.is_head(names) else not only or is_chosen(names)
        if rules.is_embedding(names) or not wanted:
            return None
        return next((own for text, own in exceptions if any(map(text.match, names))), usual)

    return rule


def _mxfp4(fields: Fields, dtype: str) -> Rule:
    scheme = Scheme(Format("fp4", 32, "e8m0"), "gpt_oss")
    rule = _all_but(fields.texts("modules_to_not_convert"), scheme, head=False)
    return lambda names: rule(names) if ".experts." in names[0] else None


def _modelopt(fields: Fields, dtype: str) -> Rule:
    fields = fields.inner("quantization") if fields.get("quantization") else fields
    if (scheme := _MODELOPT[one_of(fields, "quant_algo", list(_MODELOPT))]) is _NVFP4:
        one_of(fields, "group_size", [16], 16)
    return _all_but(fields.texts("exclude_modules") + fields.texts("ignore"), scheme, head=True)


_READERS: dict[str, Callable[[Fields, str], Rule]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": read_compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}


def _fields(config: Mapping[str, Any]) -> Fields | None:
    outer = Fields(config)
    if config.get("quantization"):
        raise ModelError("config.json sets quantization, as MLX does; Lockstep does not read that")
    multimodal = config.get("model_type") == "gemma3"
    for holder in (outer, outer.inner("text_config")) if multimodal else (outer,):
        for name in ("quantization_config", "compression_config"):
            if holder.get(name):
                return holder.inner(name)
    return None


def _method(fields: Fields) -> str:
    of_modelopt = fields.get("quant_algo") or fields.get("quantization")
    if of_modelopt and str(fields.get("quant_method") or "modelopt").startswith("modelopt"):
        return "modelopt"
    return str(one_of(fields, "quant_method", list(_READERS)))


def method_of(config: Mapping[str, Any]) -> str | None:
    """`None` if the checkpoint is not quantised."""
    return _method(fields) if (fields := _fields(config)) else None


def rule_of(config: Mapping[str, Any]) -> Rule | None:
    if (fields := _fields(config)) is None:
        return None
    # It is only a forecast of the scales' type: the checkpoint's own is used.
    wide = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    return _READERS[_method(fields)](fields, "float32" if wide else "bfloat16")
