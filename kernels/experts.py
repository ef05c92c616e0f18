"""What the kernels of a mixture of experts are given. docs/arithmetic.md defines them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from lockstep.kernels.quantised import Quantised

MOST_EXPERTS = 1024
MOST_CHOSEN = 15
"""Of the routed experts, by one token. With the shared one, its sums stay under 2^55."""


class Router(Struct, frozen=True):
    """How a row's logits become its experts and their weights. It is part of the fingerprint."""

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalised: bool = True  # The chosen experts' weights add up to 1, before `scale`.
    scale: float = 1.0
    # With sigmoid scoring, experts lie in equal groups, of which only the best are chosen from.
    groups: int = 1
    kept_groups: int = 1
    # Every row also takes the shared expert, whose id is `experts`. If it is gated, its weight is
    # the sigmoid of one more logit, and otherwise 1.
    shared: Literal["none", "plain", "gated"] = "none"

    @property
    def logits(self) -> int:
        return self.experts + (self.shared == "gated")

    @property
    def choices(self) -> int:
        return self.chosen + (self.shared != "none")


class Clamp(Struct, frozen=True):
    """gpt-oss's activation, in place of `activation(gate) * up`."""

    limit: float
    alpha: float


@dataclass(slots=True)
class Routes:
    """Each row's choices, best first, and then the shared expert. Both are `[rows, choices]`."""

    experts: Any  # int32, on the device. On a GPU, a row of padding may have -1
    weights: Any  # float32, on the device


@dataclass(frozen=True)
class ExpertWeights:
    """The same slices of some experts whose ids follow one another.

    The weights are views of a checkpoint, with any strides, so a backend copies them one by one.
    All gates and ups have one format, and so have all downs.
    """

    first: int  # id
    borders: Sequence[int]  # of the slices, in a whole expert. All but the last are whole groups
    gate: Sequence[NDArray[Any] | Quantised]  # for each expert, `[columns that are held, hidden]`
    up: Sequence[NDArray[Any] | Quantised]
    down: Sequence[NDArray[Any] | Quantised]  # for each expert, `[hidden, columns that are held]`
    activation: Literal["silu", "gelu_tanh"] | Clamp = "silu"
    # `[experts, 2 * columns that are held]`: the gate's, and then the up projection's
    gate_up_bias: NDArray[np.float32] | None = None
    # `[experts, hidden]`. It belongs to an expert's first slice, so other slices' ranks have none.
    down_bias: NDArray[np.float32] | None = None
