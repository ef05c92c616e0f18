"""Whether a backend's kernels give a row the same bits however the work is cut up."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.checks.accuracy import bf16_values, blank_stream
from lockstep.kernels.checks.findings import Finding, digest_of, same_bits
from lockstep.kernels.checks.known_answer import made_up
from lockstep.kernels.interface import AttentionShape, Backend, Layout

Values = NDArray[Any]

_ROWS, _OUTPUTS = 520, 96
_BATCHES = (1, 17, 129, _ROWS)  # one for each of a GPU's tiles
_BORDERS = (0, 128, 192, 384)
_LENGTH, _ASKED = 530, 24  # The last positions cross a segment's border on every backend.
_HEAD_MAP = (0, 0, 0, 1, 1, 1)


def _columns(backend: Backend, rows: int, own: slice = slice(None)) -> list[Values]:
    """The column-parallel matmuls of the last `rows`, for some of the outputs."""
    x = backend.upload(bf16_values("x", _ROWS, _BORDERS[-1])[-rows:])
    gate, up = made_up("weights", 2, _OUTPUTS, _BORDERS[-1])[:, own]
    return [
        backend.download(backend.matmul(x, backend.matrix([gate]))),
        backend.download(backend.gated_matmul(x, backend.gated_matrix(gate, up), "silu")),
    ]


def _sums(backend: Backend, rows: int, borders: tuple[int, ...] = _BORDERS) -> Values:
    own = slice(borders[0], borders[-1])
    x = backend.upload(bf16_values("x", _ROWS, _BORDERS[-1])[-rows:, own])
    matrix = backend.matrix([made_up("down", _OUTPUTS, _BORDERS[-1])[:, own]])
    cuts = backend.upload(np.array(borders, np.int32) - borders[0])
    return backend.download(backend.exact_matmul(x, matrix, cuts, blank_stream(backend, rows)))


class _Context:
    """A sequence in the cache, whose last positions can be asked in any way."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._size, up = size, backend.upload
        self._table = np.arange(-(-_LENGTH // backend.block_size), dtype=np.int32)
        self._cache = backend.cache(len(self._table), 2, size)
        # Large enough for a few keys to stand out.
        qkv, angles = made_up("qkv", _LENGTH, 10 * size) * 8, made_up("angles", _LENGTH, size)
        layout, stream = self._layout(backend, [range(_LENGTH)]), blank_stream(backend, _LENGTH)
        shape = self._shape(backend, slice(None))
        queries = backend.rotate_and_cache(
            up(qkv), up(angles), self._cache, layout, stream, shape, None, None, 1e-5
        )
        self._queries = backend.download(queries).reshape(_LENGTH, -1, size)

    def _shape(self, backend: Backend, heads: slice) -> AttentionShape:
        head_map = backend.upload(np.array(_HEAD_MAP[heads], np.int32))
        return AttentionShape(head_map, self._size, self._size**-0.5, 0.0, 400)

    def _layout(self, backend: Backend, spans: list[range]) -> Layout:
        positions = backend.upload(np.concatenate(spans).astype(np.int32))
        starts = backend.upload(np.cumsum([0, *map(len, spans)], dtype=np.int32))
        tables = backend.upload(np.tile(self._table, (len(spans), 1)))
        return Layout(starts, positions, positions, tables)

    def ask(self, backend: Backend, *spans: range, heads: slice = slice(None)) -> Values:
        queries = self._queries[np.concatenate(spans), heads]
        out = backend.attention(
            backend.upload(queries.reshape(len(queries), -1)),
            self._cache,
            self._layout(backend, list(spans)),
            self._shape(backend, heads),
        )
        return backend.download(out).reshape(queries.shape)


def kernel_result(backend: Backend, head_dim: int) -> str:
    """A digest of the matmuls and attention on fixed inputs. A device class has only one."""
    attended = _Context(backend, head_dim).ask(backend, range(_LENGTH - _ASKED, _LENGTH))
    return digest_of(*_columns(backend, _ASKED), _sums(backend, _ASKED), attended)


def check_invariance(backend: Backend, plain: Backend, head_dim: int = 64) -> list[Finding]:
    """`plain` gives the bits to match: `backend` itself, or its device with one tile for all."""
    columns, sums = _columns(plain, _ROWS), _sums(plain, _ROWS)
    batches = [(_sums(backend, rows), sums[-rows:]) for rows in _BATCHES]
    for rows in _BATCHES:
        batches += zip(_columns(backend, rows), [whole[-rows:] for whole in columns], strict=True)

    shards = [(_sums(backend, 3, _BORDERS[:2]) + _sums(backend, 3, _BORDERS[1:]), sums[-3:])]
    own = slice(16, 48)
    shards += zip(_columns(backend, 3, own), [whole[-3:, own] for whole in columns], strict=True)

    context, first = _Context(backend, head_dim), _LENGTH - _ASKED
    whole, last = context.ask(plain, range(first, _LENGTH)), range(_LENGTH - 1, _LENGTH)
    chunks = [range(*ends) for ends in pairwise((first, first + 5, _LENGTH))]
    heads = slice(2, 5)
    shards.append((context.ask(backend, last, heads=heads), whole[-1:, heads]))
    batches.append((context.ask(backend, range(3), last, range(70, 71))[3:4], whole[-1:]))
    return [
        same_bits("kernels: batch", *batches),
        same_bits("kernels: slices by TP", *shards),
        same_bits(
            "kernels: chunk", (np.concatenate([context.ask(backend, c) for c in chunks]), whole)
        ),
        same_bits("kernels: prefill against decode", (context.ask(backend, last), whole[-1:])),
    ]
