"""The steps of the full check, the most telling first. A new feature adds its cases here."""

from functools import partial

from lockstep.cluster.doctor.full.case import Case
from lockstep.cluster.doctor.full.steps import (
    binaries,
    experts,
    fallback,
    families,
    formats,
    grids,
    hybrids,
    main_job,
    sanitizer,
    shards,
    speed,
    stages,
)
from lockstep.kernels.checks.extras import FORMATS, name_of

STEPS: dict[str, list[Case]] = {
    "job": [Case("the main job", main_job.run)],
    "binaries": [
        *(Case(name, partial(binaries.serve, name)) for name in binaries.SHARDS),
        *(Case(name, partial(experts.serve, name)) for name in experts.SHARDS),
        *(Case(name, partial(hybrids.serve, name)) for name in hybrids.SHARDS),
        *(Case(name_of(form), partial(formats.serve, form)) for form in FORMATS),
        Case("the sampler", binaries.sample),
    ],
    "families": [
        *(Case(name, partial(families.run, name)) for name in families.CONFIGS),
        *(
            Case(f"{name} in {to}", partial(families.run, name, quantization=to))
            for to, name in families.QUANTISED.items()
        ),
    ],
    "shards": [
        *(Case(f"TP {n} on one GPU", partial(shards.on_one_gpu, n)) for n in (2, 3, 8)),
        Case("slices of experts on one GPU", partial(shards.experts_on_one_gpu, False)),
        Case("whole experts on one GPU", partial(shards.experts_on_one_gpu, True)),
        Case("experts in graphs", shards.experts_in_graphs),
        Case("NCCL's collectives", shards.collectives),
        Case("TP across GPUs", shards.across_gpus),
        Case("two stages", stages.run),
    ],
    "grids": [
        Case("worst cases", grids.exact),
        Case("off the grid", grids.control),
        Case("kernels that only some models use", experts.known_answers),
    ],
    "fallback": [Case("the float32 fallback", fallback.run)],
    "speed": [
        Case("kernels' speed", speed.kernels),
        Case("steps' speed", speed.steps),
        Case("experts' speed", experts.speed),
        Case("formats' speed", formats.speed),
    ],
    "sanitize": [Case("compute-sanitizer", sanitizer.run)],
}
