"""Each kernel at the sizes of a real layer, with the least that it must move and compute."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.checks.inputs import bf16_values, blank_stream, made_up
from lockstep.kernels.interface import TAIL, Array, AttentionShape, Backend, Layout
from lockstep.kernels.sampling import EDIT, ROW, SampleBatch


@dataclass(frozen=True)
class Sizes:
    """Llama-3.1-8B's, unless said otherwise."""

    rows: int = 2048  # of a prefill
    requests: int = 32  # of a decode step's attention
    context: int = 2048
    hidden: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 128256


@dataclass(frozen=True)
class Case:
    kernel: str
    shape: str
    run: Callable[[], object]
    bytes: int
    operations: int = 0
    waits: bool = False  # for the device, so that it cannot be captured in a graph


@dataclass(frozen=True)
class Ceiling:
    bytes_per_second: float
    operations_per_second: float

    def share(self, moved: int, operations: int, seconds: float) -> tuple[float, str]:
        """How near some work comes to the limit that binds it, and which that is."""
        memory = moved / self.bytes_per_second, "memory"
        least, limit = max(memory, (operations / self.operations_per_second, "arithmetic"))
        return least / seconds, limit

    def __str__(self) -> str:
        rates = self.bytes_per_second / 1e9, self.operations_per_second / 1e9
        return "{:.0f} GB/s and {:.0f} GFLOP/s".format(*rates)


def wall_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The best of a few calls, after one to warm up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def filler(*shape: int) -> NDArray[np.uint16]:
    """bf16 values. Zeros would flatter a GPU, which clocks higher on them."""
    return np.resize(bf16_values("filler", 65521), shape)


def _floats(*shape: int) -> NDArray[Any]:
    return np.resize(made_up("filler", 65521), shape)


def _matmuls(backend: Backend, sizes: Sizes) -> Iterator[Case]:
    """Each matrix is larger than a GPU's L2."""
    hidden, inner, up = sizes.hidden, sizes.inner, backend.upload
    weights = filler(inner, hidden)
    wide, gated = backend.matrix([weights]), backend.gated_matrix(weights, weights)
    borders = np.unique(np.arange(17) * (inner // 64) // 16) * 64
    down = backend.projection(weights.reshape(hidden, inner), borders.tolist())
    for rows in (1, sizes.rows):
        x, y = up(filler(rows, hidden)), up(filler(rows, inner))
        stream = blank_stream(backend, rows)
        for name, count, run in (
            ("matmul", 1, partial(backend.matmul, x, wide)),
            ("gated matmul", 2, partial(backend.gated_matmul, x, gated, "silu")),
            ("exact matmul", 1, partial(backend.exact_matmul, y, down, stream)),
        ):
            size = count * weights.size
            yield Case(name, f"batch {rows}", run, 2 * size, 2 * size * rows)


def paged_layout(backend: Backend, requests: int, count: int, context: int) -> Layout:
    """The last `count` positions of each request's `context`, in blocks of its own."""
    block = backend.block_size
    tables = np.arange(requests * -(-context // block), dtype=np.int32).reshape(requests, -1)
    positions = np.arange(context - count, context, dtype=np.int32)
    slots = (tables[:, :1] * block + positions).ravel()
    starts = np.arange(requests + 1, dtype=np.int32) * count
    return Layout(*map(backend.upload, (starts, np.tile(positions, requests), slots, tables)))


def fill_cache(
    backend: Backend, cache: Array, kv_heads: int, shape: AttentionShape, requests: int, length: int
) -> Callable[[], object]:
    """Give every request of a `paged_layout` the same context. Returns what writes the first."""
    up, blocks = backend.upload, -(-length // backend.block_size)
    qkv = _floats(length, (len(shape.head_map) + 2 * kv_heads) * shape.head_dim)
    inputs = up(qkv), up(_floats(length, shape.head_dim)), cache
    layout, stream = paged_layout(backend, 1, length, length), blank_stream(backend, length)
    write = partial(backend.rotate_and_cache, *inputs, layout, stream, shape, None, None, 1e-5)
    write()
    for request in range(1, requests):
        cache[request * blocks : (request + 1) * blocks] = cache[:blocks]
    return write


def _attention(backend: Backend, sizes: Sizes) -> Iterator[Case]:
    heads, kv_heads, size, context = sizes.heads, sizes.kv_heads, sizes.head_dim, sizes.context
    up, blocks = backend.upload, -(-context // backend.block_size)
    head_map = up(np.arange(heads, dtype=np.int32) // (heads // kv_heads))
    gains = up(np.ones((heads + kv_heads, size // 2), np.float32))
    own_gains = gains if backend.arithmetic == 2 else None
    shape = AttentionShape(head_map, size, size**-0.5, 0.0, 0, own_gains)
    cache = backend.cache(sizes.requests * blocks, kv_heads, size)
    write = fill_cache(backend, cache, kv_heads, shape, sizes.requests, context)
    width = (heads + 2 * kv_heads) * size
    yield Case("rotary and cache", f"batch {context}", write, 6 * context * width)
    for requests, count in ((sizes.requests, 1), (1, min(sizes.rows, context))):
        queries = up(filler(requests * count, heads * size))
        layout = paged_layout(backend, requests, count, context)
        pairs = requests * count * (2 * context - count + 1) // 2
        yield Case(
            "attention",
            f"{requests} x {count} of {context}",
            partial(backend.attention, queries, cache, layout, shape),
            4 * requests * context * kv_heads * size,
            4 * pairs * heads * size,
        )


def nucleus_batch(rows: int, width: int) -> SampleBatch:
    settings = np.zeros(rows, ROW)
    for field in ("target", "alternatives", "mask"):
        settings[field] = -1
    settings["vocabulary"], settings["temperature"], settings["top_p"] = width, 0.8, 7 << 61
    masks = np.zeros((0, -(-width // 32)), np.uint32)
    return SampleBatch(settings, np.zeros(0, EDIT), np.zeros(0, np.int32), masks)


def _rows(backend: Backend, sizes: Sizes) -> Iterator[Case]:
    up, rows, hidden = backend.upload, sizes.rows, sizes.hidden
    embed = partial(
        backend.embed,
        backend.matrix([filler(rows, hidden)]),
        up(np.arange(rows, dtype=np.int32)),
        1.0,
    )
    yield Case("embedding", f"batch {rows}", embed, 6 * rows * hidden)
    sums, weight = up(np.zeros((rows, hidden + TAIL), np.int64)), up(_floats(hidden))
    add = partial(backend.add_norm, embed(), weight, 1e-5, sums)
    yield Case("residual and norm", f"batch {rows}", add, 18 * rows * hidden)

    rows, width = sizes.requests, sizes.vocabulary
    logits, batch = up(_floats(rows, width) * 20), nucleus_batch(rows, width)
    for name, run in (
        ("sampler, top_p", partial(backend.sample, logits, batch)),
        ("digest", partial(backend.digests, logits)),
    ):
        yield Case(name, f"batch {rows}", run, 4 * rows * width, waits=True)


def cases(backend: Backend, sizes: Sizes) -> Iterator[Case]:
    for group in (_matmuls, _attention, _rows):
        yield from group(backend, sizes)
