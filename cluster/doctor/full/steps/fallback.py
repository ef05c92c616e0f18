"""Plain float32 dots, which a GPU takes if its tensor cores fail the check at start."""

from collections.abc import Iterator

from lockstep.cluster.doctor.full.case import Context, Result
from lockstep.cluster.doctor.full.steps import families
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.workers.startup.gpu_start import check_gpu


def run(context: Context) -> Iterator[Result]:
    backend = GpuBackend(Gpu(0))
    backend.tensor_cores = False
    yield from check_gpu(backend)
    yield from families.run("Qwen 3", context, tensor_cores=False)
