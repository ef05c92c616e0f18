"""Every kernel under compute-sanitizer, which sees a stray access that changes no result."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator

from msgspec.structs import replace

from lockstep.cluster.doctor.full.case import CannotRunError, Context, Result
from lockstep.cluster.doctor.full.steps.binaries import SMALL_STEPS, audit_steps
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.checks.sampler import check_sampler
from lockstep.kernels.experts import Router
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.workers.loading.synthetic import SMALL
from lockstep.workers.model.spec import Mixture

_TOOL = "compute-sanitizer"
# Sizes that fill no tile, so that every mask is needed.
_RAGGED = replace(
    SMALL, vocab_size=203, hidden_size=72, intermediate_size=100, heads=3, kv_heads=1, head_dim=24
)
_ROUTED = replace(
    _RAGGED,
    layers=(replace(SMALL.layers[0], feed_forward="experts"),),
    mixture=Mixture(Router(3, 2, "sigmoid", shared="gated"), 140, 20),
    post_norms=False,
    qk_norm=False,
    wide_qk_norm=True,
    sinks=True,
)
_FINISHED = "the workload has finished"


def _workload() -> Iterator[Result]:
    yield from audit_steps(_RAGGED, 1, [*SMALL_STEPS, [(0, 3)] * 6])
    yield from audit_steps(_ROUTED, 1, SMALL_STEPS)
    yield check_sampler(GpuBackend(Gpu(0)), 4099, 8)


def run(context: Context) -> Iterator[Result]:
    if context.mode != "gpu":
        yield "without a GPU, the workload runs by itself"
        yield from _workload()
        return
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    if not (tool := shutil.which(_TOOL) or shutil.which(_TOOL, path=f"{toolkit}/bin")):
        raise CannotRunError(f"{_TOOL} is not installed")
    ran = subprocess.run(
        [tool, "--tool", "memcheck", "--error-exitcode", "1", sys.executable, "-c", _PROGRAM],
        # With its cache, torch would hand out parts of large blocks, whose borders nobody sees.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    print(ran.stdout, flush=True)
    summary = re.findall(r"ERROR SUMMARY: .*", ran.stdout) or ["it printed no summary"]
    passed = ran.returncode == 0 and _FINISHED in ran.stdout
    yield Finding("memcheck", passed, f"{summary[-1]}; exit code {ran.returncode}")


_PROGRAM = f"from {__name__} import _workload; print(*_workload(), {_FINISHED!r}, sep='\\n')"
