"""What a rank asks of its processor before it serves."""

from collections.abc import Sequence

from lockstep.kernels.checks.extras import Extra
from lockstep.kernels.checks.findings import failures
from lockstep.kernels.checks.start import check_kernels
from lockstep.kernels.cpu.backend import CpuBackend, instruction_sets
from lockstep.workers.model.spec import UnfitError


def checked(backend: CpuBackend, extras: Sequence[Extra] = ()) -> CpuBackend:
    if not (failed := failures(check_kernels(backend, extras=extras))):
        return backend
    names = instruction_sets(backend.arithmetic)
    remedy = "Take this host out of service, or build Lockstep again"
    if slower := names[names.index(backend.isa) + 1 :]:
        remedy = f"Set LOCKSTEP_ISA to {' or '.join(slower)}, for the same answers more slowly"
    raise UnfitError(
        f"the {backend.isa} kernels failed their known-answer test, so this build or processor "
        f"would give other bits ({failed}). {remedy}, and send us what `lockstep doctor` prints"
    )
