"""Checks of the kernels that only some models use, and only their ranks run."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.checks import hybrids
from lockstep.kernels.checks.findings import Finding, digest_of
from lockstep.kernels.checks.inputs import blank_stream, made_up, made_up_codes, one_sequence
from lockstep.kernels.checks.worst_cases import (
    KINDS,
    attention_cases,
    known_bits,
    undone,
    worst_groups,
)
from lockstep.kernels.experts import Clamp, ExpertWeights, Router, Routes
from lockstep.kernels.grid import BLOCK, GROUP, SPAN
from lockstep.kernels.interface import Backend, Stream, WideNorms
from lockstep.kernels.quantised import Format
from lockstep.kernels.reference.backend import ReferenceBackend

_Feature: TypeAlias = Literal[
    "experts", "sinks", "wide norms", "delta rule", "gates", "joinings", "double heads"
]
Extra: TypeAlias = _Feature | Format
EXTRAS: tuple[Extra, ...] = get_args(_Feature)
"""All but the formats."""

FORMATS = (
    Format("int4", 128, "float16", zeros=True),  # AWQ and GPTQ
    Format("int4", 32, "bfloat16"),
    Format("fp8", 128, "float32"),
    Format("fp4", 32, "e8m0"),  # MXFP4
    Format("fp4", 16, "e4m3"),  # NVFP4
    Format("int8", 0, "bfloat16"),
    Format("int4", 128, "float16", zeros=True, ordered=True),
)
"""One of each kind, for checking a host without a model."""

ANSWERS = {
    "routing": "5996a2ff4797e4354fe908c25c33f0cd",
    "experts": "6a267306058b2524ee9215037e759033",
    "worst cases: experts": "01538cfb4b17f16aa2d89375a98b6b21",
    "attention's sinks": "c052c031aef73c57be45513a8fb3cc2c",
    "norms across heads": "fa7477039dcbabe5401a7a785ee8f294",
    "delta rule": "041ff45992c446ed78ac2b0891edb7bc",
    "gates": "194b25a97bb6ff882e759de58bce098c",
    "joinings": "1538ddd2b0e8bd51e1c2b82062559cbb",
    "double heads": "5518825f1fc436ef366620f025524148",
}
"""Digests of what the reference backend gives."""

Values = NDArray[Any]
Run: TypeAlias = Callable[[Values], Values]
"""What a step gives that has these of the `_ROWS` rows."""

_ROWS = 7  # A larger step repeats them, out of step with every tile.
_ROUTERS = (
    Router(128, 8),
    Router(60, 4, renormalised=False, shared="gated"),
    Router(24, 5, "sigmoid", scale=2.5, groups=4, kept_groups=2, shared="plain"),
)


def _coarse(name: str, *shape: int) -> Values:
    """Sixty-fourths. They lie on their grids, and some are equal."""
    values: Values = np.rint(made_up(name, *shape) * 64) / 64 + np.float32(0)
    return values


def _route(backend: Backend, logits: Values, router: Router) -> tuple[Routes, Stream]:
    rows, correction = len(logits), None
    if router.scoring == "sigmoid":
        correction = backend.upload(_coarse("correction", router.experts))
    layout = one_sequence(backend, range(rows), np.zeros(rows, np.int32))
    stream = blank_stream(backend, rows)
    return backend.route(backend.upload(logits), router, correction, stream, layout), stream


def _routing(backend: Backend) -> Run:
    def words(router: Router, taken: Values) -> Values:
        logits = _coarse("logits", _ROWS, router.logits) * 11
        logits[2, -1] = np.nan
        routes, stream = _route(backend, logits[taken], router)
        ids, weights, flags = map(backend.download, (routes.experts, routes.weights, stream.flags))
        return np.hstack([ids, weights.view(np.int32), flags[:, None] != 0])

    return lambda taken: np.hstack([words(router, taken) for router in _ROUTERS])


def _sums(backend: Backend, x: Values, router: Router, *weights: ExpertWeights) -> Run:
    held, logits = list(map(backend.experts, weights)), made_up("logits", _ROWS, router.logits)

    def run(taken: Values) -> Values:
        routes, stream = _route(backend, logits[taken], router)
        rows = backend.upload(bf16.narrow(x[taken]))
        return backend.download(backend.expert_sums(rows, held, routes, stream)).copy()

    return run


def _ragged_experts(backend: Backend) -> Run:
    """Groups that end early, biases, the clamp, an expert that is not held and a shared one."""
    hidden, columns = 80, GROUP + 16
    gate, up, down = made_up("experts", 3, 2, columns, hidden)
    biases = made_up("gate's bias", 2, 2 * columns), made_up("down's bias", 2, hidden)
    both = [*gate], [*up], [*down.swapaxes(1, 2)]
    square = gate[:, :hidden], up[:, :hidden], down.swapaxes(1, 2)[..., :hidden]
    routed = ExpertWeights(1, [0, GROUP, columns], *both, Clamp(0.75, 1.702), *biases)
    shared = ExpertWeights(3, [0, hidden], [square[0][0]], [square[1][0]], [square[2][0]])
    x = _coarse("rows", _ROWS, hidden)
    return _sums(backend, x, Router(3, 2, shared="gated"), routed, shared)


def _worst_experts(backend: Backend) -> Run:
    """Both matmuls at the edge of the bound. Two experts get every row, so that every tile is met.

    An expert's first group of inner columns shows its gated matmul's sums: fractions, a worst group
    and that one's undoing. Its second is itself a worst group, whatever the row.
    """
    kinds, hidden = np.array([0, 7]), 3 * GROUP

    def worst(name: str, count: int) -> Values:
        return worst_groups(name, count, GROUP)[:, kinds].swapaxes(0, 1)

    groups = worst("rows", _ROWS)[np.arange(_ROWS) % 2, np.arange(_ROWS)]
    x = np.hstack([_coarse("rows", _ROWS, GROUP), groups, groups])
    x[:, 0] = 1
    gate, up = np.zeros((2, 2, 2 * GROUP, hidden), np.float32)
    for name, weights in (("gate", gate), ("up", up)):
        groups = worst(name, GROUP)
        weights[:, :GROUP] = np.dstack([_coarse(name, 2, GROUP, GROUP), groups, undone(groups)])
    gate[:, GROUP:, 0], up[:, GROUP:, 0] = 32, worst("inner", 1)[:, 0] / 32  # silu(32) is 32.
    down = np.dstack([made_up("down", 2, hidden, GROUP) / 2**12, worst("down", hidden) / 2**16])
    return _sums(
        backend, x, Router(2, 2), ExpertWeights(0, [0, 2 * GROUP], [*gate], [*up], [*down])
    )


def _wide_norms(backend: Backend) -> Run:
    up, qkv = backend.upload, made_up("qkv", _ROWS, 144 + 48 + 24)
    weights = up(made_up("queries", 144) + 1), up(made_up("keys", 48) + 1)
    norms = WideNorms(*weights, range(72, 120), range(24, 48))
    return lambda rows: backend.download(
        backend.norm_across_heads(up(qkv[rows]), norms, 1e-5)
    ).copy()


def _sinks(backend: Backend, steps: Sequence[int]) -> Finding:
    name, sinks = "attention's sinks", np.array([[-3, 0.9], [7, 0.6]], np.float32)
    attend = attention_cases(backend, 64, sinks)
    first = attend(BLOCK)
    pairs = {rows: (attend(rows), first[-rows:]) for rows in steps if rows < BLOCK}
    return known_bits(name, ANSWERS[name], first, pairs)


def _coded_matrices(backend: Backend, form: Format) -> Run:
    """The embedding and all three matmuls, on rows of worst groups, over more than one span."""
    inputs, up = SPAN + GROUP, backend.upload
    x = worst_groups("rows", _ROWS, GROUP)[:, np.arange(inputs // GROUP) % KINDS] / 2**9
    gate, other = (made_up_codes(name, form, 16, inputs) for name in ("gate", "up"))
    plain, gated = backend.matrix([gate, other]), backend.gated_matrix(gate, other)
    sliced = backend.projection(gate, [0, 2 * GROUP, inputs])

    def run(taken: Values) -> Values:
        def words(values: Any) -> Values:
            return backend.download(values).copy().view(np.uint16)

        rows = up(bf16.narrow(x.reshape(_ROWS, inputs)[taken]))
        stream = backend.embed(plain, up(5 * taken.astype(np.int32)), 1.0)
        results = [words(stream.residual), words(backend.matmul(rows, plain))]
        results.append(words(backend.gated_matmul(rows, gated, "silu")))
        return np.hstack([*results, words(backend.exact_matmul(rows, sliced, stream))])

    return run


def _coded_experts(backend: Backend, form: Format) -> Run:
    gate, up, down = (
        [made_up_codes(f"{name} {nth}", form, GROUP, GROUP) for nth in range(2)]
        for name in ("gate", "up", "down")
    )
    weights = ExpertWeights(0, [0, GROUP], gate, up, down)
    return _sums(backend, _coarse("rows", _ROWS, GROUP), Router(2, 2), weights)


def _coded(
    backend: Backend, form: Format, steps: Sequence[int], experts: bool
) -> Iterator[Finding]:
    """Formats are too many to pin, so the reference computes their answers here."""
    cases = {"matrices": _coded_matrices} | ({"experts": _coded_experts} if experts else {})
    for what, case in cases.items():
        known = digest_of(case(ReferenceBackend(), form)(np.arange(_ROWS)))
        yield _repeated(f"{what} in {name_of(form)}", case(backend, form), steps, known)


def name_of(form: Format) -> str:
    more = ", zeros" * form.zeros + ", act-order" * form.ordered
    return f"{form.values} by {form.block or 'rows'} ({form.scales}{more})"


def _repeated(name: str, run: Run, steps: Sequence[int], known: str | None = None) -> Finding:
    first, taken = run(np.arange(_ROWS)), {rows: np.arange(rows) % _ROWS for rows in steps}
    pairs = {rows: (run(own), first[own]) for rows, own in taken.items()}
    return known_bits(name, known or ANSWERS[name], first, pairs)


def check_extras(
    backend: Backend, steps: Sequence[int], extras: Sequence[Extra]
) -> Iterator[Finding]:
    """`steps` has a number of rows for each of the backend's tiles."""
    if "experts" in extras:
        yield _repeated("routing", _routing(backend), ())
        yield _repeated("experts", _ragged_experts(backend), steps)
        yield _repeated("worst cases: experts", _worst_experts(backend), steps)
    if "sinks" in extras:
        yield _sinks(backend, steps)
    if "wide norms" in extras:
        yield _repeated("norms across heads", _wide_norms(backend), ())
    for name, case in hybrids.CASES.items():
        if name in extras:
            yield known_bits(name, ANSWERS[name], case(backend), {})
    for form in extras:
        if isinstance(form, Format):
            yield from _coded(backend, form, steps, "experts" in extras)
