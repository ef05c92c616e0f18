"""Dot products at the edge of arithmetic 2's bound, through the kernels that serve.

A group's sum climbs to nearly 2^24 units, and a later group takes its large terms away again. What
is left is small, so an adder that drops one bit changes even a result that is rounded to bf16.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.checks.findings import Finding, digest_of, same_bits
from lockstep.kernels.checks.inputs import blank_stream, made_up, one_sequence
from lockstep.kernels.grid import BLOCK, GROUP, SEGMENT
from lockstep.kernels.interface import AttentionShape, Backend

Values = NDArray[Any]

ANSWERS = {
    "matmul": "19f33b8dba281f7bd057cadab33cc06c",
    "gated matmul": "e108300466015f7bfe934428d0a05fc9",
    "exact matmul": "f85fe853caaa12bddfce4b0eb0c1b441",
    "attention's scores": "faadaa7c9690d9f69fe4c6b2fa33ed7c",
    "attention's sums": "c418316d8da3447e04af5b6cb1d65433",
}
"""Digests of what the reference backend gives."""

HEAD_DIM = 128
KINDS = 9

_ROWS, _OUTPUTS = 7, 32  # A larger step repeats these rows, out of step with every tile.
_SLICES = [GROUP * groups for groups in (0, 4, 11, 2 * KINDS)]
_WRITTEN = 2 * BLOCK
_CONTEXTS = _WRITTEN, SEGMENT + _WRITTEN  # A GPU shares out the longer among its programs.


def _signs(name: str, *shape: int) -> Values:
    return np.where(made_up(name, *shape) < 0, np.float32(-1), np.float32(1))


def worst_groups(name: str, count: int, size: int) -> Values:
    """`[count, kinds, size]` integers that lie on their grids, with 1 or -1 between large ones."""
    groups = _signs(name, count, KINDS, size)
    groups[:, 0] = 1  # so that what an adder drops cannot cancel
    for kind, at in enumerate((0, 0, min(15, size - 1), size // 2, -1)):
        groups[:, kind, at] = 4080
    groups[:, 5, :2] = groups[:, 6, -2:] = 2880
    # These climb steadily, and meet their one small term at the very end or in the middle.
    steady = np.float32(4096 / size**0.5 - 1e-3).view(np.uint32) & np.uint32(0xFFFF0000)
    groups[:, 7, :-1] = groups[:, 8, np.arange(size) != size // 2] = steady.view(np.float32) // 1
    return groups


def undone(groups: Values) -> Values:
    """What takes each group's large terms away again."""
    return np.where(np.abs(groups) > np.abs(groups).min(-1, keepdims=True), -groups, np.float32(0))


def operands() -> tuple[Values, Values]:
    """Rows and weights. Each group has a unit of its own, between 2^-37 and 2^26."""

    def with_units(name: str, count: int, side: int) -> Values:
        far = side * 7 * (np.arange(KINDS)[:, None] - KINDS // 2)
        near = np.floor(made_up(f"{name}' units", count, KINDS, 1) * 8).astype(int) - 5
        units = np.ldexp(_signs(f"{name}' signs", count, KINDS, 1), far + near)
        scaled: Values = worst_groups(name, count, GROUP) * units
        return scaled

    x, w = with_units("rows", _ROWS, 1), with_units("weights", _OUTPUTS, -1)
    # The first outputs have one kind each, and show its sum. The others show how sums are added.
    w[: 2 * KINDS] *= np.tile(np.eye(KINDS, dtype=np.float32), (2, 1))[..., None]
    return np.hstack([x, x]).reshape(_ROWS, -1), np.hstack([w, undone(w)]).reshape(_OUTPUTS, -1)


def _matmuls(backend: Backend) -> dict[str, Callable[[int], Values]]:
    """What each gives for a step of so many rows.

    A GPU has one binary that shares out spans or slices, and one that does not. The short operands
    have one span and one slice, so they reach the second.
    """
    x, w = map(bf16.narrow, operands())
    in_short = np.isin(np.arange(x.shape[1]) // GROUP % KINDS, (0, 4, 7, 8))
    short_x, short_w = (values.compress(in_short, 1) for values in (x, w))
    gated = [(x, backend.gated_matrix(w, np.roll(w, KINDS, 0)))]
    plain = [(x, backend.matrix([w])), (short_x, backend.matrix([short_w]))]
    sliced = [(x, backend.projection(w, _SLICES))]
    sliced += [(short_x, backend.projection(short_w, [0, short_w.shape[1]]))]

    def step(kernel: Callable[..., Any], pairs: list[tuple[Values, Any]], rows: int) -> Values:
        taken = np.arange(rows) % _ROWS
        return np.hstack([backend.download(kernel(backend.upload(x[taken]), w)) for x, w in pairs])

    def exact(x: Any, matrix: Any) -> Any:
        return backend.exact_matmul(x, matrix, blank_stream(backend, len(x)))

    return {
        "matmul": partial(step, backend.matmul, plain),
        "gated matmul": partial(step, partial(backend.gated_matmul, activation="silu"), gated),
        "exact matmul": partial(step, exact, sliced),
    }


def _heads(size: int) -> Values:
    """Two heads of queries, of keys and of values: one for each of attention's dots."""
    at, heads = np.arange(_WRITTEN), np.zeros((_WRITTEN, 3, 2, size), np.float32)
    kinds, doublings = at % KINDS, at[:, None] % 3 - 1
    # Scores are about 2^21, and those of one kind's keys differ only by their small terms.
    heads[:, 0, 0] = np.ldexp(worst_groups("queries", _WRITTEN, size)[at, kinds], doublings - 1)
    heads[:, 1, 0] = np.ldexp(worst_groups("keys", _WRITTEN, size)[at, kinds], -doublings - 2)
    heads[:, 2, 0] = made_up("values", _WRITTEN, size)
    # Scores are zero. Seven large values fill a block's range, and the next block's undo them.
    small = np.rint(made_up("small", _WRITTEN, size) * 7)
    small[:, 0] = 256
    large = 510 * _signs("large", size) * np.where(at < BLOCK, 1, -1)[:, None]
    heads[:, 2, 1] = np.where(at[:, None] % BLOCK < 7, large, small * 2.0**-12)
    return heads.reshape(_WRITTEN, -1)


def attention_cases(
    backend: Backend, size: int, sinks: Values | None = None
) -> Callable[[int], Values]:
    """What the last so many positions of each context give: `[rows, contexts, 2, size]`."""
    up, blocks = backend.upload, _WRITTEN // backend.block_size
    gains = up(np.ones((4, size // 2), np.float32))
    own_sinks = None if sinks is None else up(sinks)
    shape = AttentionShape(up(np.arange(2, dtype=np.int32)), size, 1.0, 0.0, 0, gains, own_sinks)
    table = np.arange(max(_CONTEXTS) // backend.block_size, dtype=np.int32) % blocks
    cache, unturned = backend.cache(blocks, 2, size), np.zeros((_WRITTEN, size), np.float32)
    unturned[:, : size // 2] = 1
    layout, stream = one_sequence(backend, range(_WRITTEN), table), blank_stream(backend, _WRITTEN)
    queries = backend.rotate_and_cache(
        up(_heads(size)), up(unturned), cache, layout, stream, shape, None, None, 0.0
    )
    held = backend.download(queries)

    def attend(rows: int, end: int) -> Values:
        layout = one_sequence(backend, range(end - rows, end), table[: end // backend.block_size])
        out = backend.attention(up(held[-rows:]), cache, layout, shape)
        return backend.download(out).reshape(rows, 2, size)

    return lambda rows: np.stack([attend(rows, end) for end in _CONTEXTS], 1)


def _results(
    backend: Backend, steps: Sequence[int]
) -> Iterator[tuple[str, Values, dict[int, tuple[Values, Values]]]]:
    """Each kernel's pinned step, and every other step beside the same rows of that one."""
    for name, run in _matmuls(backend).items():
        first = run(_ROWS)
        yield name, first, {rows: (run(rows), first[np.arange(rows) % _ROWS]) for rows in steps}
    attend = attention_cases(backend, HEAD_DIM)
    first, others = attend(BLOCK), {rows: attend(rows) for rows in steps if rows < BLOCK}
    for head, name in enumerate(("attention's scores", "attention's sums")):
        pairs = {rows: (got[:, :, head], first[-rows:, :, head]) for rows, got in others.items()}
        yield name, first[:, :, head], pairs


def known_bits(
    name: str, known: str, first: Values, pairs: dict[int, tuple[Values, Values]]
) -> Finding:
    """`first` must have the `known` digest. Each pair is another step beside those rows of it."""
    if digest_of(first) != known:
        return Finding(name, False, f"a step of {len(first)} rows lacks the known bits")
    wrong = [rows for rows, pair in pairs.items() if not same_bits(name, pair).passed]
    rows = ", ".join(map(str, wrong or sorted({*pairs, len(first)})))
    return Finding(name, not wrong, f"{'other' if wrong else 'the known'} bits at {rows} rows")


def check_worst_cases(backend: Backend, steps: Sequence[int]) -> list[Finding]:
    """`steps` has a number of rows for each of the backend's tiles."""
    return [
        known_bits(f"worst cases: {name}", ANSWERS[name], first, pairs)
        for name, first, pairs in _results(backend, steps)
    ]
