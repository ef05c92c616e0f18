"""The steps of the full check, the most telling first. A new feature adds its cases here."""

from functools import partial

from lockstep.cluster.doctor.full.case import Case
from lockstep.cluster.doctor.full.steps import (
    binaries,
    fallback,
    families,
    grids,
    main_job,
    sanitizer,
    shards,
    speed,
    stages,
)

STEPS: dict[str, list[Case]] = {
    "job": [Case("the main job", main_job.run)],
    "binaries": [
        *(Case(name, partial(binaries.serve, name)) for name in binaries.SHARDS),
        Case("the sampler", binaries.sample),
    ],
    "families": [Case(name, partial(families.run, name)) for name in families.CONFIGS],
    "shards": [
        *(Case(f"TP {n} on one GPU", partial(shards.on_one_gpu, n)) for n in (2, 3, 8)),
        Case("NCCL's collectives", shards.collectives),
        Case("TP across GPUs", shards.across_gpus),
        Case("two stages", stages.run),
    ],
    "grids": [Case("worst cases", grids.exact), Case("off the grid", grids.control)],
    "fallback": [Case("the float32 fallback", fallback.run)],
    "speed": [Case("kernels' speed", speed.kernels), Case("steps' speed", speed.steps)],
    "sanitize": [Case("compute-sanitizer", sanitizer.run)],
}
