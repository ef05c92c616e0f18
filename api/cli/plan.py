"""`lockstep plan`"""

import argparse

from lockstep.api.cli.common import (
    Commands,
    add_command,
    add_model_argument,
    engine_args,
    print_table,
)
from lockstep.cluster.arithmetic import choose_arithmetic
from lockstep.cluster.devices import local_device
from lockstep.cluster.model import find_model, in_units


def register(commands: Commands) -> None:
    summary = (
        "Show what the fullest rank holds at each tensor-parallel size, from the config alone."
    )
    add_model_argument(add_command(commands, "plan", run, summary, "MODEL [options]"))


def run(args: argparse.Namespace) -> int:
    settings = engine_args(args)
    settings.tensor_parallel_size = settings.data_parallel_size = 1
    model = find_model(settings)
    # A plan may be for GPUs that this host does not have.
    gpus = settings.device == "cuda" or (
        not settings.arithmetic and local_device(settings) == "cuda"
    )
    arithmetic = choose_arithmetic(settings, model, gpus)
    print(
        f"{settings.model}: {len(model.spec.layers)} layers, {model.max_length} tokens of context, "
        f"arithmetic {arithmetic}"
    )
    print_table(
        [("TP", "heads", "KV heads", "weights", "KV/token", "wire/token")]
        + [
            (
                *(size.ranks, size.heads, size.kv_heads),
                *map(
                    in_units,
                    (size.weight_bytes, size.kv_bytes_per_token, size.wire_bytes_per_token),
                ),
            )
            for size in model.footprints(arithmetic)
        ]
    )
    return 0
