"""Each kernel of any backend against its formula in float64, on made-up inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels import bf16
from lockstep.kernels.checks import known_answer
from lockstep.kernels.checks.findings import Finding, near, same_bits
from lockstep.kernels.checks.known_answer import made_up
from lockstep.kernels.interface import Array, AttentionShape, Backend, Layout, Stream

Values = NDArray[Any]

_FLOAT32, _BF16 = 2e-5, 8e-3
_ROWS, _HIDDEN, _OUTPUTS, _EPS = 5, 192, 80, 1e-5


def bf16_values(name: str, *shape: int) -> NDArray[np.uint16]:
    return bf16.narrow(made_up(name, *shape))


def blank_stream(backend: Backend, rows: int) -> Stream:
    """For the kernels that need only somewhere to put flags."""
    table = backend.matrix([np.zeros((1, 16), np.float32)])
    return backend.embed(table, backend.upload(np.zeros(rows, np.int32)), 1.0)


def _wide(values: Values) -> Values:
    return bf16.rounded(values).astype(np.float64)


def _read(backend: Backend, values: Array) -> Values:
    held = backend.download(values)
    return (bf16.widen(held) if held.dtype == np.uint16 else held).astype(np.float64)


def _norm(x: Values, weight: Values) -> Values:
    result: Values = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + _EPS) * weight
    return result


def _matmuls(backend: Backend) -> list[Finding]:
    x, bias = bf16_values("x", _ROWS, _HIDDEN), made_up("bias", 2 * _OUTPUTS)
    weights, own = made_up("weights", 2 * _OUTPUTS, _HIDDEN), backend.upload(x)
    wanted = _wide(x) @ _wide(weights).T + bias
    matrix = backend.matrix([weights], bias)
    plain, capped = (_read(backend, backend.matmul(own, matrix, cap)) for cap in (0.0, 2.0))

    gate, up = np.split(wanted, 2, axis=1)
    gated = backend.gated_matrix(weights[:_OUTPUTS], weights[_OUTPUTS:], bias)
    gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    return [
        near("matmul", _FLOAT32, (plain, wanted), (capped, 2 * np.tanh(wanted / 2))),
        near(
            "gated matmul",
            _BF16,
            (
                _read(backend, backend.gated_matmul(own, gated, "silu")),
                gate / (1 + np.exp(-gate)) * up,
            ),
            (_read(backend, backend.gated_matmul(own, gated, "gelu_tanh")), gelu * up),
        ),
    ]


def _residual(backend: Backend) -> list[Finding]:
    up, table = backend.upload, made_up("table", 9, _HIDDEN)
    ids = np.array([3, -1, 8, 9, 0], np.int32)
    stream = backend.embed(backend.matrix([table]), up(ids), 1.5)
    embedded = bf16.rounded(table)[ids % 9] * np.float32(1.5)
    embedded[[1, 3]] = 0
    findings = [same_bits("embedding", (backend.download(stream.residual), embedded))]

    x, weights = bf16_values("x", _ROWS, _HIDDEN), made_up("square", _HIDDEN, _HIDDEN)
    wanted = _wide(x) @ _wide(weights).T
    x[2, 70] = 0x7F80  # Infinity: the row is flagged, and its second slice counts as zero.
    wanted[2] = _wide(x[2, :64]) @ _wide(weights[:, :64]).T
    borders = up(np.array([0, 64, _HIDDEN], np.int32))
    sums = backend.exact_matmul(up(x), backend.matrix([weights]), borders, stream)
    got = _read(backend, sums)[:, :_HIDDEN] / 2**24
    findings.append(near("exact matmul", _FLOAT32, (got, wanted)))

    bias, post, weight = made_up("vectors", 3, _HIDDEN)
    out = backend.add_norm(stream, up(weight), _EPS, sums, up(bias), up(post))
    residual = embedded + _norm(wanted + bias, post)
    flags = backend.download(stream.flags) != 0
    return [
        *findings,
        near("residual", _FLOAT32, (_read(backend, stream.residual), residual)),
        near("norm", _BF16, (_read(backend, out), _norm(residual, weight))),
        same_bits("overflow flags", (flags, np.arange(_ROWS) == 2)),
    ]


def _attention(backend: Backend, size: int) -> list[Finding]:
    up, length, window, cap, head_map = backend.upload, 530, 300, 4.0, [0, 0, 1]
    qkv, norms = made_up("qkv", length, 7, size), made_up("norms", 2, size) + 1
    turns = made_up("turns", length, 1, size // 2) * 6
    cos, sin = np.cos(turns), np.sin(turns)

    def rotated(x: Values) -> Values:
        a, b = np.split(x, 2, -1)
        return _wide(np.concatenate([a * cos - b * sin, b * cos + a * sin], -1))

    positions, block = np.arange(length, dtype=np.int32), backend.block_size
    table = np.arange(-(-length // block), dtype=np.int32)[::-1].copy()
    slots = table[positions // block] * block + positions % block

    def layout(first: int) -> Layout:
        starts = np.array([0, length - first], np.int32)
        return Layout(up(starts), up(positions[first:]), up(slots[first:]), up(table[None]))

    shape = AttentionShape(up(np.array(head_map, np.int32)), size, 2 / size**0.5, cap, window)
    cache, stream = backend.cache(len(table), 2, size), blank_stream(backend, length)
    inputs = up(qkv.reshape(length, -1)), up(np.concatenate([cos, sin], -1)[:, 0])
    queries = backend.rotate_and_cache(
        *inputs, cache, layout(0), stream, shape, up(norms[0]), up(norms[1]), _EPS
    )
    got = backend.attention(queries[-_ROWS:], cache, layout(length - _ROWS), shape)

    q, k = rotated(_norm(qkv[:, :3], norms[0])), rotated(_norm(qkv[:, 3:5], norms[1]))
    scores = np.einsum("qhd,khd->qhk", q[-_ROWS:], k[:, head_map]) * shape.scale
    behind = positions[-_ROWS:, None, None] - positions
    shares = np.exp(cap * np.tanh(scores / cap)) * ((behind >= 0) & (behind < window))
    shares /= shares.sum(-1, keepdims=True)
    wanted = np.einsum("qhk,khd->qhd", shares, _wide(qkv[:, 5:])[:, head_map])
    return [
        near("rotary", _BF16, (_read(backend, queries), q.reshape(length, -1))),
        near("attention", 2 * _BF16, (_read(backend, got), wanted.reshape(_ROWS, -1))),
    ]


def _logits(backend: Backend) -> list[Finding]:
    answer, known = known_answer.sampler_answer(backend), known_answer.SAMPLER_ANSWER
    rows = np.tile(made_up("row", 4500), (4, 1))
    rows.view(np.uint32)[2, -1] ^= 1
    rows[3, :2] = rows[3, 1::-1].copy()
    digests = backend.digests(backend.upload(rows)).tolist()
    told = digests[0] == digests[1] and len(set(digests)) == 3
    return [
        Finding("sampler", answer == known, f"answer {answer[:8]}, and {known[:8]} is known"),
        Finding("digest", told, f"{'tells' if told else 'misses'} a flipped bit and a swap"),
    ]


def check_accuracy(backend: Backend, head_dim: int = 64) -> list[Finding]:
    with np.errstate(all="ignore"):
        checks = _matmuls(backend), _residual(backend), _attention(backend, head_dim)
    return [finding for findings in (*checks, _logits(backend)) for finding in findings]
