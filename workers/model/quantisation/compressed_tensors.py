"""Reads the config of compressed-tensors, which llm-compressor writes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lockstep.kernels.quantised import Format
from lockstep.workers.model.config_fields import Fields
from lockstep.workers.model.quantisation import rules
from lockstep.workers.model.quantisation.rules import Names, Rule, one_of
from lockstep.workers.model.spec import ModelError, Scheme

_T = TypeVar("_T")

_VALUES = {
    "float-quantized": ("fp8",),
    "int-quantized": ("int8", "int4"),
    "naive-quantized": ("fp8", "int8", "int4"),
    "pack-quantized": ("int8", "int4"),
    "nvfp4-pack-quantized": ("fp4",),
    "mxfp4-pack-quantized": ("fp4",),
}
_FP4 = {
    "nvfp4-pack-quantized": Format("fp4", 16, "e4m3"),
    "mxfp4-pack-quantized": Format("fp4", 32, "e8m0"),
}


def _sharing(weights: Fields) -> tuple[int, int]:
    """The outputs and the inputs that share a scale, with 0 for all."""
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    known = "tensor", "channel", "group", "tensor_group", "block"
    strategy = one_of(weights, "strategy", known, implied)
    if strategy == "block":
        return rules.block_size(weights, "block_structure")
    if strategy.endswith("group"):
        return 1, rules.group_size(weights, "group_size")
    return int(strategy == "channel"), 0


def _scheme(outer: Fields, group: Fields, dtype: Any) -> Scheme | None:
    if group.get("weights") is None:
        return None
    stored = one_of(group if group.get("format") else outer, "format", list(_VALUES))
    weights = group.inner("weights")
    integers = one_of(weights, "type", ("int", "float"), "int") == "int"
    values: Any = f"{'int' if integers else 'fp'}{one_of(weights, 'num_bits', (4, 8), 8)}"
    if values not in _VALUES[stored]:
        raise ModelError(f"{group.title('weights')} are {values}, which {stored} does not hold")
    rules.refuse_if_set(weights, "dynamic")
    zeros = not one_of(weights, "symmetric", (True, False) if integers else (True,), True)
    rows, block = _sharing(weights)
    if form := _FP4.get(stored):
        one_of(weights, "group_size", [form.block])
        return Scheme(form, "compressed_fp4")
    if not integers:
        return Scheme(Format(values, block, "float32"), "plain", rows)
    ordered = bool(block) and weights.get("actorder") in (True, "group", "dynamic")
    form = Format(values, block, dtype, zeros, ordered)
    return Scheme(form, "compressed_words" if stored == "pack-quantized" else "plain", rows)


def _chooser(targets: Mapping[str, _T], field: str) -> Callable[[Names], _T | None]:
    """For each module, a name goes before a regular expression, and that before a class."""
    patterns = [
        (rules.pattern(target.removeprefix("re:"), field), targets[target])
        for target in sorted(targets)
        if target.startswith("re:")
    ]

    def choose(names: Names) -> _T | None:
        found = [targets[name] for name in names if name in targets]
        found += [value for own, value in patterns if any(map(own.match, names))]
        by_class = targets.get("Embedding" if rules.is_embedding(names) else "Linear")
        return found[0] if found else by_class

    return choose


def read_compressed_tensors(fields: Fields, dtype: str) -> Rule:
    rules.refuse_if_set(fields, "transform_config", "moe_sparsity_config")
    one_of(fields.inner("sparsity_config"), "format", ["dense"], "dense")
    targets: dict[str, Scheme | None] = {}
    for name in fields.table("config_groups"):
        group = fields.inner("config_groups").inner(name)
        targets |= dict.fromkeys(group.texts("targets"), _scheme(fields, group, dtype))
    ignored = _chooser(dict.fromkeys(fields.texts("ignore"), True), fields.title("ignore"))
    chosen = _chooser(targets, fields.title("config_groups"))
    return lambda names: None if ignored(names) else chosen(names)
