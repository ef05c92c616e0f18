"""Dot products that lie on a grid come out exact in every tile."""

from collections.abc import Iterator

from lockstep.cluster.doctor.full.case import Context, Result
from lockstep.kernels.checks.grids import check_grids, off_the_grid
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu


def exact(size: int, context: Context) -> Iterator[Result]:
    return check_grids(GpuBackend(Gpu(0)), size, context.size(1024, 128))


def control(context: Context) -> Iterator[Result]:
    return off_the_grid(GpuBackend(Gpu(0)))
