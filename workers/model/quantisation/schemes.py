"""Which matrices of a model are quantised, and whether the kernels can take them together."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from lockstep.kernels.quantised import ALIGNMENT, Format
from lockstep.workers.model.blocks.block import Part
from lockstep.workers.model.quantisation.methods import rule_of
from lockstep.workers.model.quantisation.rules import stored_names
from lockstep.workers.model.sharding import EMBEDDING, Shard
from lockstep.workers.model.spec import ModelError, ModelSpec, Scheme, scheme_key

_STACKED = re.compile(r"\.(([qkv]|gate|up)_proj|in_proj_(qkv|z))$")


def matrices(spec: ModelSpec) -> Iterator[tuple[str, Part]]:
    """With a head even if it is tied, since a stored one may overrule the config."""
    for name, part in Shard(replace(spec, tied_embeddings=False)).parts().items():
        if len(part.shape) == 2:
            yield name.removesuffix(".weight"), part


def is_aligned(part: Part) -> bool:
    return not any(border % ALIGNMENT for border in part.borders)


def stack_of(module: str) -> str:
    """The same for all matrices that one kernel multiplies by."""
    return _STACKED.sub("", scheme_key(module))


def _described(form: Format | None) -> str:
    if form is None:
        return "not quantised"
    words = f"{form.values} with a {form.scales} scale{' and a zero' * form.zeros} for "
    return (
        words + (f"{form.block} inputs" if form.block else "a row") + " in act-order" * form.ordered
    )


def check_stacks(formats: Mapping[str, Format | None]) -> None:
    firsts: dict[str, str] = {}
    for module, form in formats.items():
        if form != formats[first := firsts.setdefault(stack_of(module), module)]:
            raise ModelError(
                f"{first} is {_described(formats[first])}, and {module} is {_described(form)}. "
                "Lockstep needs one format for a layer's queries, keys and values, for a gate "
                "and its up projection, and for a layer's experts"
            )
    if (table := formats.get(EMBEDDING)) and table.ordered:
        raise ModelError(f"{EMBEDDING} is in act-order, which Lockstep cannot look tokens up in")


def with_schemes(spec: ModelSpec, config: Mapping[str, Any]) -> ModelSpec:
    """With what the config says of the checkpoint's quantised matrices."""
    if (rule := rule_of(config)) is None:
        return spec
    schemes: dict[str, Scheme] = {}
    formats: dict[str, Format | None] = {}
    for module, part in matrices(spec):
        if scheme := rule(stored_names(config["model_type"], module)):
            schemes[scheme_key(module)] = scheme
        if scheme and not is_aligned(part):
            raise ModelError(
                f"{module} is quantised, and its inputs are cut at {list(part.borders)}; Lockstep "
                f"needs multiples of {ALIGNMENT}"
            )
        if part.borders:
            formats[module] = scheme.format if scheme else None
    check_stacks(formats)
    return replace(spec, schemes=schemes)
