"""What a rank asks of its processor before it serves."""

from collections.abc import Sequence

import numpy as np

from lockstep.kernels import bf16
from lockstep.kernels.checks.extras import Extra
from lockstep.kernels.checks.findings import Finding, failures, same_bits
from lockstep.kernels.checks.inputs import made_up
from lockstep.kernels.checks.start import CPU_STEPS, check_kernels
from lockstep.kernels.cpu.backend import CpuBackend, instruction_sets
from lockstep.workers.model.spec import UnfitError


def _both_widths(backend: CpuBackend) -> Finding:
    """The known answers cover only the width that their weights happen to take."""
    outliers = np.where(made_up("outliers", 80, 256) > 0.49, made_up("sizes", 80, 256) * 60, 0)
    weights = np.ldexp(made_up("weights", 80, 256), outliers.astype(np.int32))
    x, results = bf16.narrow(np.rint(made_up("x", max(CPU_STEPS), 256) * 64) + 0), []
    for share in (0, np.inf):
        own = CpuBackend(1, backend.isa, 1, backend.arithmetic, backend.multiplier_rows, share)
        matrix = own.matrix([weights])
        results.append([own.matmul(x[:rows], matrix) for rows in CPU_STEPS])
    return same_bits("12-bit weights against bf16", *zip(*results, strict=True))


def checked(backend: CpuBackend, extras: Sequence[Extra] = ()) -> CpuBackend:
    widths = [_both_widths(backend)] if backend.compact_share else []
    if not (failed := failures([*check_kernels(backend, extras=extras), *widths])):
        return backend
    names = instruction_sets(backend.arithmetic)
    remedy = "Take this host out of service, or build Lockstep again"
    if slower := names[names.index(backend.isa) + 1 :]:
        remedy = f"Set LOCKSTEP_ISA to {' or '.join(slower)}, for the same answers more slowly"
    raise UnfitError(
        f"the {backend.isa} kernels failed their known-answer test, so this build or processor "
        f"would give other bits ({failed}). {remedy}, and send us what `lockstep doctor` prints"
    )
