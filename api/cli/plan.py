"""`lockstep plan`"""

import argparse
from collections import Counter
from copy import copy
from itertools import zip_longest
from typing import Any

from lockstep.api.cli.common import (
    Commands,
    add_command,
    add_model_argument,
    engine_args,
    print_table,
)
from lockstep.cluster.arithmetic import choose_arithmetic
from lockstep.cluster.devices import local_device
from lockstep.cluster.kinds import asks_for_gpus, hardware, kinds_of
from lockstep.cluster.model import Model, find_model, in_units
from lockstep.cluster.settings import Settings


def register(commands: Commands) -> None:
    summary = (
        "Show what the fullest rank holds at each tensor-parallel size, from the config alone."
    )
    add_model_argument(add_command(commands, "plan", run, summary, "MODEL [options]"))


def _print_formats(model: Model, gpus: bool) -> None:
    if values := sorted({scheme.format.values for scheme in (model.spec.schemes or {}).values()}):
        when = "at load" if model.spec.quantization else "in the checkpoint"
        print(f"Quantised {when}: {', '.join(values)}")
    if not gpus:
        print("Unquantised weights are counted as bf16, though CPUs hold most of them in 12 bits")


def _print_cache(model: Model) -> None:
    def kept(layer: Any) -> str:
        if layer.mixer == "delta":
            return "a recurrent state"
        if layer.mixer == "shared_attention":
            return "nothing of their own"
        slides = 0 < layer.window < model.max_length
        return f"the last {layer.window} tokens" if slides else "every token"

    if list(counts := Counter(map(kept, model.spec.layers))) != ["every token"]:
        print("Layers that keep " + "; ".join(f"{what}: {n}" for what, n in counts.items()))


def _print_sizes(settings: Settings, model: Model, arithmetic: int) -> None:
    shardings = {"weights": False}
    if mixture := model.spec.mixture:
        shardings["with -ep"] = True
        print(
            f"{mixture.router.experts} experts, of which a token takes {mixture.router.chosen}. "
            "A rank holds slices of each, or whole ones with -ep"
        )
    columns = []
    for whole_experts in shardings.values():
        (kind := copy(settings)).enable_expert_parallel = whole_experts
        columns.append(model.footprints(arithmetic, kind))
    rows: list[tuple[object, ...]] = [
        ("TP", "heads", "KV heads", *shardings, "KV/token", "wire/token", "full context")
    ]
    for sizes in zip_longest(*columns):
        size = sizes[0] or sizes[-1]
        weights = [in_units(own.weight_bytes) if own else "-" for own in sizes]
        per_token = map(in_units, (size.kv_bytes_per_token, size.wire_bytes_per_token))
        whole = in_units(size.cache_bytes(model.max_length))
        rows.append((size.ranks, size.heads, size.kv_heads, *weights, *per_token, whole))
    print_table(rows)


def _print_kinds(settings: Settings, model: Model, arithmetic: int, gpus: bool) -> None:
    rows: list[tuple[object, ...]] = [
        ("entry", "replicas", "device", "TP", "PP", "CPUs", "weights", "KV cache")
    ]
    for at, kind in enumerate(kinds_of(settings)):
        kind.device = "cuda" if gpus and kind.device == "auto" else kind.device
        size = model.footprints(arithmetic, kind)[kind.tensor_parallel_size - 1]
        cache, shape = "from free memory", (size.ranks, kind.pipeline_parallel_size)
        if asked := kind.kv_cache_memory_bytes:
            most = size.positions_in(asked, kind.max_num_batched_tokens)
            unbounded = all(own.window for own in size.kinds) and most >= model.max_length
            cache = f"{in_units(asked)}, at most {model.max_length if unbounded else most} tokens"
        cpus = f"{kind.cpus_per_rank:g}" if kind.cpus_per_rank else "shared"
        weights = in_units(size.weight_bytes)
        rows.append((at, kind.data_parallel_size, hardware(kind), *shape, cpus, weights, cache))
    print()
    print_table(rows)


def _finds_gpus() -> bool:
    return local_device(Settings()) == "cuda"


def run(args: argparse.Namespace) -> int:
    settings = engine_args(args)
    if not settings.replicas:  # The table has every size, so one that cannot run is no fault.
        settings.tensor_parallel_size = 1
    model = find_model(settings)
    # A plan may be for GPUs that this host does not have.
    open_choice = any(kind.device == "auto" for kind in kinds_of(settings))
    gpus = asks_for_gpus(settings) or (open_choice and not settings.arithmetic and _finds_gpus())
    arithmetic = choose_arithmetic(settings, model, gpus)
    print(
        f"{settings.model}: {len(model.spec.layers)} layers, {model.max_length} tokens of context, "
        f"arithmetic {arithmetic}"
    )
    shown = Settings() if settings.replicas else settings  # Entries get a table of their own.
    shown.device = "cuda" if gpus else shown.device
    if len(stages := model.stages(shown)) > 1:
        print(f"{len(stages)} stages, with {', '.join(str(len(own)) for own in stages)} layers")
    _print_cache(model)
    _print_sizes(shown, model, arithmetic)
    if settings.replicas:
        _print_kinds(settings, model, arithmetic, gpus)
    _print_formats(model, gpus)
    return 0
