"""Whether the tensor cores are exact on the grids, and whether that test could have failed."""

from collections.abc import Iterator

import numpy as np

from lockstep.cluster.doctor.full.case import Context, Result
from lockstep.kernels import bf16
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.checks.worst_cases import check_worst_cases
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.simulated.tensor_core import adder_of
from lockstep.kernels.grid import GROUP
from lockstep.kernels.reference import numbers
from lockstep.workers.startup.gpu_start import check_head


def exact(context: Context) -> Iterator[Result]:
    """A rank that fails this falls back to float32. Here it counts as a failure."""
    backend = GpuBackend(Gpu(0))
    yield from check_worst_cases(backend, context.size((*backend.tile_rows, 2048), ()))
    for size in context.size((64, 80, 96, 256), (256,)):
        for found in check_head(backend, size):
            yield Finding(f"{found.name}, heads of {size}", found.passed, found.detail)


def control(context: Context) -> Iterator[Result]:
    """With rows that were not put on their grids, the same kernel must be inexact."""
    backend, rng = GpuBackend(Gpu(0)), np.random.default_rng(0)
    w = numbers.grids(rng.normal(size=(128, GROUP)), [0, GROUP])
    matrix, adder = backend.matrix([w]), adder_of(backend.gpu.architecture)
    for rows in backend.tile_rows:
        x = bf16.rounded(rng.normal(size=(rows, GROUP)) * np.exp(2 * rng.normal(size=GROUP)))
        got = backend.download(backend.matmul(backend.upload(bf16.narrow(x)), matrix))
        inexact = int((got != (x.astype(np.float64) @ w.T).astype(np.float32)).sum())
        yield Finding(f"{rows} rows", inexact > 0, f"{inexact} of {got.size} are inexact")
        modelled = int((got == adder.dot(x, w.T, np.zeros_like(got))).sum())
        yield f"{rows} rows: the model of the tensor cores gives {modelled} of {got.size}"
