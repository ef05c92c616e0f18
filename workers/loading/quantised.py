"""Finds a checkpoint's quantised modules among its tensors.

The config says how a module is quantised. Makers' lists of what they left alone are often
incomplete, so a module that is stored as plain weights is taken as such.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from lockstep.kernels.interface import Linear
from lockstep.kernels.quantised import Quantised, dequantised
from lockstep.workers.loading.files import FLOATS, Entry
from lockstep.workers.loading.layouts import Layouts
from lockstep.workers.loading.packed import as_ordered, packed_matrix
from lockstep.workers.model.blocks.block import Part
from lockstep.workers.model.quantisation import check_stacks, stack_of
from lockstep.workers.model.spec import ModelSpec, scheme_key

_OF_ACTIVATIONS = re.compile(
    r"[._]((input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_ub)?|[kv]_bias)$"
)
_MARKS = ("qweight", "weight_packed", "weight_blocks", "weight_scale", "weight_scale_inv")

Modules = dict[str, dict[str, Entry]]


def sort_out(
    entries: Iterable[Entry], layouts: Layouts, wanted: Mapping[str, Part]
) -> tuple[list[Entry], Modules]:
    """The plain tensors, and those of each quantised module by their last names.

    Activations and the cache keep their precision, so their scales are dropped.
    """
    kept = [(*layouts.split(e.name), e) for e in entries if not _OF_ACTIVATIONS.search(e.name)]
    modules: Modules = {
        module: {}
        for module, last, entry in kept
        if last in _MARKS or (last == "weight" and entry.kind not in FLOATS)
    }
    plain = []
    for module, last, entry in kept:
        if module in modules and last not in ("bias", "weight_bias"):
            if modules[module].setdefault(last, entry) is not entry:
                raise entry.repeated()
        # AutoGPTQ gave every module a bias, of zeros if the model has none.
        elif not (last == "bias" and module in modules and f"{module}.bias" not in wanted):
            plain.append(entry)
        elif entry.values.any():
            raise entry.uncalled_for()
    return plain, modules


def quantised_views(
    modules: Modules, spec: ModelSpec, layouts: Layouts, wanted: Mapping[str, Part]
) -> Iterator[tuple[Entry, dict[str, Linear]]]:
    """For each module, one of its tensors, and what blocks read of it."""
    for module, entries in modules.items():
        first, fused = next(iter(entries.values())), layouts.fused_rows(module)
        shared = layouts.of_all_layers.get(name := f"{module}.weight")
        name = next(iter(fused[0] if fused else shared.parts if shared else [name]))
        if (part := wanted.get(name)) is None:
            raise first.uncalled_for()
        if (scheme := spec.scheme_of(name)) is None:
            raise first.error("belongs to a quantised module, which config.json leaves unquantised")
        if not fused:
            matrix = packed_matrix(entries, scheme, shared.shape if shared else part.shape)
            views = (
                {own: matrix[at] for own, at in shared.parts.items()} if shared else {name: matrix}
            )
            # A router is small, and may be stacked with a gate that is not quantised.
            yield first, {own: m if part.borders else dequantised(m) for own, m in views.items()}
            continue
        if layouts.transposes_experts and scheme.layout != "gpt_oss":
            raise first.error("is quantised, and Lockstep reads gpt-oss's experts only in MXFP4")
        shape = len(fused[0]) * part.shape[0], part.shape[1]
        for number, rows in enumerate(fused):
            matrix = packed_matrix(entries, scheme, shape, (number, len(fused)))
            yield first, {own: matrix[taken] for own, taken in rows.items()}


def settled(spec: ModelSpec, tensors: dict[str, Linear], wanted: Mapping[str, Part]) -> ModelSpec:
    """The spec, with the formats that are stored in place of those that the config forecast."""
    modules = {name: name.removesuffix(".weight") for name in wanted if wanted[name].borders}
    quantised = {name: t for name in modules if isinstance(t := tensors.get(name), Quantised)}
    # An expert that calibration never reached keeps its inputs in their usual order.
    ordered = {stack_of(name) for name, matrix in quantised.items() if matrix.format.ordered}
    for name, matrix in quantised.items():
        if not matrix.format.ordered and ordered and stack_of(name) in ordered:
            tensors[name] = quantised[name] = as_ordered(matrix)
    formats = {name: matrix.format for name, matrix in quantised.items()}
    check_stacks({module: formats.get(name) for name, module in modules.items()})
    schemes = {
        scheme_key(name): replace(scheme, format=form)
        for name, form in formats.items()
        if (scheme := spec.scheme_of(name))
    }
    return replace(spec, schemes=schemes)
