"""Opens the weights that a rank is to have: the model's own, or those of an update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from lockstep.kernels.interface import Linear
from lockstep.scheduler.messages import Staged
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.identity import weights_digest
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.staging import open_here
from lockstep.workers.model.spec import ModelError, ModelSpec


@dataclass(frozen=True)
class Version:
    spec: ModelSpec
    tensors: Mapping[str, Linear]
    rounded_types: list[str]
    digest: Callable[[], str]  # to be called after loading


Fetch: TypeAlias = Callable[[Staged], Version]
"""Opens an update that is on another host."""


def open_version(
    source: ModelSource,
    spec: ModelSpec,
    arithmetic: int,
    staged: Staged | None,
    fetch: Fetch | None,
) -> Version:
    if staged is None:
        checkpoint = Checkpoint(source.weight_files(), spec)
    elif here := open_here(staged, spec):
        checkpoint = here
    elif fetch:
        return fetch(staged)
    else:
        raise ModelError(f"the update's weights are no longer at {staged.path}")
    if not source.ignores_tied_head:
        checkpoint.untie_if_head_differs()
    digest = (lambda: staged.digest) if staged else partial(weights_digest, checkpoint, arithmetic)
    return Version(checkpoint.spec, checkpoint.tensors, checkpoint.rounded_types, digest)
