"""Each row's experts and their weights, from its logits."""

from dataclasses import dataclass

import torch
import triton.language as tl

from lockstep.kernels.experts import Router, Routes
from lockstep.kernels.gpu.functions import (
    INFINITY,
    ceil_div,
    exp,
    inline,
    is_finite,
    kernel,
    launch,
    own_rows,
    power_of_two,
    sigmoid,
    tree,
)
from lockstep.kernels.gpu.sampler.rows import LAST, logit_of, standing_of

_ELEMENTS = 1024  # that a program takes


@dataclass(slots=True)
class GpuRoutes(Routes):
    router: Router  # It tells how many rows an expert can expect, and so which tile suits.


@inline
def _places(standing: tl.tensor, count: tl.tensor) -> tl.tensor:
    """From 0 for each row's `count` best standings, and -1 for the rest."""
    place = tl.full(standing.shape, -1, tl.int32)
    for nth in range(count):
        best = standing == tl.max(standing, 1, keep_dims=True)
        place, standing = tl.where(best, nth, place), tl.where(best, LAST, standing)
    return place


@inline
def _in_best_groups(
    merits: tl.tensor, expert: tl.tensor, size: tl.tensor, groups: tl.tensor, kept: tl.tensor
) -> tl.tensor:
    standing, of_group = standing_of(merits, expert), tl.full(merits.shape, LAST, tl.int64)
    for group in range(groups):
        members = expert // size == group
        first = tl.max(tl.where(members, standing, LAST), 1, keep_dims=True)
        second = tl.max(tl.where(members & (standing < first), standing, LAST), 1, keep_dims=True)
        both = logit_of((first >> 32).to(tl.int32)) + logit_of((second >> 32).to(tl.int32))
        of_group = tl.where(members, standing_of(both, expert // size), of_group)
    return tl.where(_places(of_group, kept) >= 0, merits, -INFINITY)


@kernel("slots flags rows chosen choices groups kept_groups renormalised")
def _route(
    logits: tl.tensor,
    correction: tl.tensor,
    factors: tl.tensor,
    slots: tl.tensor,
    flags: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    experts: tl.tensor,
    chosen: tl.tensor,
    choices: tl.tensor,
    groups: tl.tensor,
    kept_groups: tl.tensor,
    renormalised: tl.tensor,
    scale: tl.tensor,
    SOFTMAX: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, expert = own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    real, routed = tl.load(slots + row, row < rows, -1) >= 0, expert < experts
    z = tl.load(logits + row * width + expert, real & routed, 0.0)
    gate = tl.load(logits + row * width + experts, real & (width > experts), 0.0)
    bad = tl.max(tl.where(is_finite(z) & is_finite(gate), 0, 1), 1, keep_dims=True) > 0
    tl.store(flags + row, 1, bad)

    merits = tl.where(routed, tl.where(bad, 0.0, z), -INFINITY)
    if SOFTMAX:
        scores = exp(merits - tl.max(merits, 1, keep_dims=True))
    else:
        scores = sigmoid(merits)
        merits = scores
        if correction is not None:
            merits += tl.load(correction + expert, routed, 0.0)
        if groups > 1:
            merits = _in_best_groups(merits, expert, experts // groups, groups, kept_groups)
    place = _places(tl.where(routed, standing_of(merits, expert), LAST), chosen)
    if renormalised != 0:
        scores = tl.div_rn(scores, tree(tl.where(place >= 0, scores, 0.0)) + 1e-20)
    elif SOFTMAX:
        scores = tl.div_rn(scores, tree(scores))

    taken = (row < rows) & (place >= 0)
    tl.store(ids + row * choices + place, tl.where(real, expert, -1), taken)
    scores *= scale
    if factors is not None:
        scores *= tl.load(factors + expert, routed, 0.0)
    tl.store(weights + row * choices + place, scores, taken)
    shared = (row < rows) & (choices > chosen)
    share = tl.where(width > experts, sigmoid(tl.where(bad, 0.0, gate)), 1.0)
    tl.store(ids + row * choices + chosen, tl.where(real, experts, -1), shared)
    tl.store(weights + row * choices + chosen, share, shared)


def route(
    logits: torch.Tensor,
    router: Router,
    correction: torch.Tensor | None,
    flags: torch.Tensor,
    slots: torch.Tensor,
    factors: torch.Tensor | None,
) -> GpuRoutes:
    """A row of padding chooses no expert, and its logits are not read."""
    rows, padded = len(logits), max(power_of_two(router.experts), 8)
    ids, weights = flags.new_empty((rows, router.choices)), logits.new_empty((rows, router.choices))
    together = max(1, _ELEMENTS // padded)
    launch(
        _route,
        (ceil_div(rows, together),),
        *(logits, correction, factors, slots, flags, ids, weights, rows, logits.shape[1]),
        *(router.experts, router.chosen, router.choices, router.groups, router.kept_groups),
        *(int(router.renormalised), float(router.scale)),
        SOFTMAX=router.scoring == "softmax",
        PADDED=padded,
        ROWS=together,
    )
    return GpuRoutes(ids, weights, router)
