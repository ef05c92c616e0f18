"""Gated DeltaNet, token by token."""

from itertools import pairwise
from typing import Any

import numpy as np

from lockstep.kernels.delta import DeltaWeights, States
from lockstep.kernels.interface import Layout
from lockstep.kernels.reference.numbers import F, activate, exp, fma, norm, sigmoid, tree


def softplus(x: Any) -> Any:
    """`log(1 + y)` is twice the atanh of `y / (2 + y)`, which is at most a third."""
    y = exp(-np.abs(x))
    s, series = y / (F(2) + y), F(1) / F(13)
    for odd in (11, 9, 7, 5, 3, 1):
        series = fma(series, s * s, F(1) / F(odd))
    return np.where(x > 0, x, F(0)) + (s + s) * series


def _unit_length(x: Any) -> Any:
    return x * (F(1) / np.sqrt(tree(x * x) + F(1e-6)))


def _step(state: Any, window: Any, gates: Any, weights: DeltaWeights) -> tuple[Any, Any]:
    """The state is `[key heads, values, value_size, key_size]`, and the window has every tap."""
    head, heads = weights.head, len(window)
    mixed = window[:, 0] * weights.filters[:, 0]
    for tap in range(1, head.taps):
        mixed = fma(window[:, tap], weights.filters[:, tap], mixed)
    query, key, value = np.split(activate(mixed, "silu"), [head.key_size, 2 * head.key_size], 1)
    query = (_unit_length(query) * (F(1) / np.sqrt(F(head.key_size))))[:, None, None]
    key, value = _unit_length(key)[:, None, None], value.reshape(*state.shape[:3], 1)
    b, a = np.split(gates.reshape(heads, -1, 1, 1), 2, 1)
    decay = exp(-weights.rates.reshape(a.shape) * softplus(a + weights.biases.reshape(a.shape)))
    state = fma(key, (value - tree(state * key) * decay) * sigmoid(b), state * decay)
    return state, tree(state * query)[..., 0]


def delta_rule(
    mixed: Any, gates: Any, weights: DeltaWeights, states: States, layout: Layout
) -> Any:
    head, heads = weights.head, len(weights.filters)
    channels, output_gates = np.split(mixed.reshape(len(mixed), heads, -1), [head.channels], 2)
    shape = heads, head.values, head.value_size, head.key_size
    pages, places = np.divmod(states.first + np.arange(heads), states.per_page)
    size, remembered = np.prod(shape[1:]), (head.taps - 1) * head.channels
    words = places[:, None] * head.state_words + np.arange(size + remembered)
    results = np.zeros((len(mixed), *shape[:3]), F)
    for begin, end in pairwise(layout.starts):
        cells = np.zeros(words.shape, F)
        if end > begin and layout.tables[begin, 0] >= 0:
            cells = states.pool[layout.tables[begin, pages, None], words]
        state, window = cells[:, :size].reshape(shape), cells[:, size:]
        for row in range(begin, end):
            taps = np.hstack([window, channels[row]])
            state, results[row] = _step(
                state, taps.reshape(heads, head.taps, -1), gates[row], weights
            )
            window = taps[:, head.channels :]
            if layout.slots[row, 0] >= 0:
                cells = np.hstack([state.reshape(heads, -1), window])
                states.pool[layout.slots[row, pages, None], words] = cells
    gated = activate(output_gates.reshape(results.shape), "silu")
    return (norm(results, weights.norm, weights.eps) * gated).reshape(len(mixed), -1)
