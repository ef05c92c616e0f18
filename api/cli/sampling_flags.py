"""Sampling parameters as flags."""

import argparse
from typing import Any

_FLAGS: dict[str, dict[str, Any]] = {
    **{name: {"type": int} for name in ("n", "max_tokens", "min_tokens", "top_k")},
    **{name: {"type": int} for name in ("logprobs", "prompt_logprobs")},
    **{name: {"type": float} for name in ("temperature", "top_p", "min_p")},
    **{f"{name}_penalty": {"type": float} for name in ("repetition", "frequency", "presence")},
    "stop": {"action": "append", "help": "May be given more than once."},
}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "What is not given is the generation config's.")
    for name, options in _FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), metavar="X", **options)
    group.add_argument("--ignore-eos", action="store_true", default=None)


def sampling_fields(args: argparse.Namespace) -> dict[str, Any]:
    """The fields that were given."""
    return {k: v for k in (*_FLAGS, "ignore_eos") if (v := getattr(args, k)) is not None}
