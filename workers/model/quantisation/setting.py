"""The setting `quantization`: a format to quantise to at load, or the checkpoint's own method."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from lockstep.kernels.quantise import FORMATS
from lockstep.workers.model.quantisation.methods import method_of
from lockstep.workers.model.quantisation.schemes import is_aligned, matrices
from lockstep.workers.model.sharding import EMBEDDING
from lockstep.workers.model.spec import ModelError, ModelSpec, Scheme, scheme_key

AT_LOAD = tuple(FORMATS)

_ALSO_CALLED = {
    "awq": ("auto_awq", "awq_marlin", "moe_wna16"),
    "gptq": ("auto_gptq", "gptq_marlin", "moe_wna16"),
    "modelopt": ("modelopt_fp4",),
    "mxfp4": ("gpt_oss_mxfp4",),
}
"""By vLLM, after the kernels that it would choose."""


def quantised_at_load(spec: ModelSpec, name: str) -> ModelSpec:
    """The model's shape alone says which matrices are quantised. Routers never are."""
    of_tables = None if name == "fp8" else "int8"
    schemes = {}
    for module, part in matrices(spec):
        own = of_tables if module in (EMBEDDING, "lm_head") else name
        if own and part.borders and is_aligned(part):
            schemes[scheme_key(module)] = Scheme(FORMATS[own])
    return replace(spec, quantization=name, schemes=schemes)


def with_setting(spec: ModelSpec, config: Mapping[str, Any], asked: str | None) -> ModelSpec:
    method = method_of(config)
    if asked is None or asked in (method, *_ALSO_CALLED.get(method or "", ())):
        return spec
    if method:
        raise ModelError(
            f"quantization is {asked!r}, but the checkpoint is already quantised, by {method}; "
            "leave the setting out"
        )
    if asked not in AT_LOAD:
        raise ModelError(
            f"quantization is {asked!r}, but the checkpoint is not quantised. At load, Lockstep "
            f"quantises to {', '.join(AT_LOAD)}"
        )
    return quantised_at_load(spec, asked)
