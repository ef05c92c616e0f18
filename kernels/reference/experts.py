"""Routing, and what one expert makes of its rows."""

from typing import Any

import numpy as np

from lockstep.kernels.experts import Clamp, Router, Routes
from lockstep.kernels.reference.numbers import F, exp, sigmoid, tree


def _best(scores: Any, count: int) -> Any:
    """Best first, and of equal ones the lower id."""
    return np.argsort(-scores, 1, kind="stable")[:, :count]


def _marked(ids: Any, width: int) -> Any:
    return (ids[:, :, None] == np.arange(width)).any(1)


def _in_best_groups(merits: Any, router: Router) -> Any:
    """A group counts as the sum of its two best experts."""
    grouped = np.sort(merits.reshape(len(merits), router.groups, -1))
    kept = _marked(_best(grouped[..., -1] + grouped[..., -2], router.kept_groups), router.groups)
    return np.where(kept.repeat(router.experts // router.groups, 1), merits, F(-np.inf))


def route(logits: Any, router: Router, correction: Any, factors: Any = None) -> Routes:
    """For finite logits."""
    merits = own = logits[:, : router.experts]
    if router.scoring == "softmax":
        scores = exp(own - own.max(1, keepdims=True))
    else:
        scores = sigmoid(own)
        merits = scores if correction is None else scores + correction
        merits = merits if router.groups == 1 else _in_best_groups(merits, router)
    ids = _best(merits, router.chosen)
    weights = np.take_along_axis(scores, ids, 1)
    if router.renormalised:
        weights /= tree(np.where(_marked(ids, router.experts), scores, F(0))) + F(1e-20)
    elif router.scoring == "softmax":
        weights /= tree(scores)
    weights *= F(router.scale)
    if factors is not None:
        weights *= factors[ids]
    if router.shared != "none":
        gate = sigmoid(logits[:, -1:]) if router.shared == "gated" else np.ones_like(own[:, :1])
        ids = np.hstack([ids, np.full((len(ids), 1), router.experts)])
        weights = np.hstack([weights, gate])
    return Routes(ids.astype(np.int32), weights)


def clamped(gate: Any, up: Any, clamp: Clamp) -> Any:
    """NaN stays NaN."""
    limit = F(clamp.limit)
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return gate / (F(1) + exp(-(gate * F(clamp.alpha)))) * (up + F(1))
