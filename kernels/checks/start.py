"""What every rank asks of its kernels before it loads a model. The answers are pinned digests."""

from collections.abc import Sequence

import numpy as np

from lockstep.kernels.checks import known_answer
from lockstep.kernels.checks.extras import Extra, check_extras
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.checks.inputs import made_up
from lockstep.kernels.checks.worst_cases import check_worst_cases
from lockstep.kernels.interface import Backend

CPU_STEPS = (1, 2, 3, 4, 5, 6, 16, 33, 64)
"""Numbers of rows, each of which takes other instructions on some processor."""


def _known(name: str, answer: str, known: str) -> Finding:
    return Finding(name, answer == known, f"{answer[:16]}, and {known[:16]} is known")


def _digests(backend: Backend) -> Finding:
    """Each backend has a digest of its own, so there is no answer to pin."""
    rows = np.tile(made_up("row", 4500), (4, 1))
    rows.view(np.uint32)[2, -1] ^= 1
    rows[3, :2] = rows[3, 1::-1].copy()
    digests = backend.digests(backend.upload(rows)).tolist()
    told = digests[0] == digests[1] and len(set(digests)) == 3
    return Finding("digest", told, f"{'tells' if told else 'misses'} a flipped bit and a swap")


def check_kernels(
    backend: Backend, steps: Sequence[int] = CPU_STEPS, extras: Sequence[Extra] = ()
) -> list[Finding]:
    """`steps` has a number of rows for each of the backend's tiles. Extras need arithmetic 2."""
    known = known_answer.ANSWERS[backend.arithmetic]
    return [
        *(check_worst_cases(backend, steps) if backend.arithmetic == 2 else ()),
        _known("a layer's trace", known_answer.answer(backend), known),
        _known("sampler", known_answer.sampler_answer(backend), known_answer.SAMPLER_ANSWER),
        _digests(backend),
        *check_extras(backend, steps, extras),
    ]
