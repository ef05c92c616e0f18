"""Writes docs/settings.md from the declarations."""

import textwrap

from lockstep.api.config import vllm_arguments
from lockstep.api.config.server_settings import ServerSettings
from lockstep.cluster.declaration import declared
from lockstep.cluster.kinds import MAY_DIFFER
from lockstep.cluster.settings import Settings

TEMPLATE = """\
# Settings

<!-- Written by `python -m tests.api.settings_page > docs/settings.md`. -->

Each setting is an argument of `LLM` and `EngineArgs`, a flag (`--max-model-len`, or with
underscores) and a key of a deployment's [YAML file](deployment.md). `None` means the default. A
count may end in `k`, `m` or `g` for powers of 1,000, and `K`, `M` or `G` for powers of 1,024. A
switch is turned off by `--no-NAME` or `--NAME=False`.

## Engine

{engine}

### An entry of `replicas`

An [entry](deployment.md#replicas-that-differ) has a `count`, 1 by default, and may set these.
`null` gives a setting its default in place of the inherited value. Every other setting is the same
for all replicas.

{may_differ}

## Server

These are flags of `lockstep serve`, and keys of the same file.

{server}

## vLLM's other arguments

These are accepted with any value and have no effect. In particular, code from a model's
repository is never run, whatever `trust_remote_code` says. `worker_use_ray` is read as
`distributed_executor_backend="ray"`.

{ignored}

These are accepted while they are `None`, off or at the value shown, and refused by name otherwise.

{neutral}

## Environment

| variable | meaning |
|---|---|
| `LOCKSTEP_ISA` | CPU kernels: `avx512_bf16`, `avx512`, `avx2`, `neon` or `portable`. \
By default, the fastest that the processor has. |
| `LOCKSTEP_WEIGHT_BITS` | 16 keeps unquantised weights as bf16 on CPUs. By default 12, which \
changes no bit of an answer. |
| `LOCKSTEP_CACHE` | Where each host keeps its weights' digests. By default, `~/.cache/lockstep`. |
| `RAY_ADDRESS` | The cluster to join. `ray job submit` sets it. |
| `HF_*`, `NCCL_*` | Passed on to every rank, as are the first two, and never logged. |
"""


def table(settings):
    rows = ["| setting | default | meaning |", "|---|---|---|"]
    for s in declared(settings).values():
        name = ", ".join(f"`{name}`" for name in (s.name, *s.short_flags))
        default = "" if s.default in (None, "") else f"`{s.default}`"
        choices = f" One of {', '.join(f'`{c}`' for c in s.choices)}." if s.choices else ""
        rows.append(f"| {name} | {default} | {s.help}{choices} |")
    return "\n".join(rows)


def page():
    neutral = [
        f"`{name}`" + (f" ({' or '.join(map(str, values))})" if values else "")
        for name, values in sorted(vllm_arguments.NEUTRAL.items())
    ]
    return TEMPLATE.format(
        engine=table(Settings),
        may_differ=textwrap.fill(", ".join(f"`{name}`" for name in MAY_DIFFER), 100),
        server=table(ServerSettings),
        ignored=textwrap.fill(
            ", ".join(f"`{n}`" for n in sorted(vllm_arguments.WITHOUT_MEANING)), 100
        ),
        neutral=textwrap.fill(", ".join(neutral), 100),
    )


if __name__ == "__main__":
    print(page(), end="")
