"""The KV cache, and the kernel that turns queries and keys and fills it.

A page is one head of one block: its keys, its values' integers, and those values' float32 units.
"""

import torch
import triton.language as tl

from lockstep.kernels import grid
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.functions import (
    ceil_div,
    inline,
    inverse_rms,
    kernel,
    launch,
    own_rows,
    power_of_two,
    to_bf16,
)
from lockstep.kernels.gpu.grids import TOO_LARGE, multiples, top_exponent, two_to, unit_exponent
from lockstep.kernels.interface import AttentionShape, Layout

BLOCK = tl.constexpr(grid.BLOCK)
LARGEST_HEAD = tl.constexpr(grid.LARGEST_HEAD)
_ELEMENTS = 2048  # that a program takes


def new_pool(gpu: Gpu, pages: int, words: int) -> torch.Tensor:
    """Attention reads whole blocks, unless it `shares_pages`, so every slot must be finite. All
    that is written here is."""
    return torch.zeros((pages, words), dtype=torch.float32, device=gpu.where)


def cache_words(heads: int, head_dim: int) -> int:
    return heads * grid.BLOCK * (head_dim + 1)


def block_stride(cache: torch.Tensor) -> int:
    """In float32."""
    return cache.stride(0) // 2


def parts(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Views of the keys, the integers and the units, each by block, head and offset."""
    both = cache[..., : -2 * grid.BLOCK].view(*cache.shape[:2], 2, grid.BLOCK, -1)
    return both[:, :, 0], both[:, :, 1], cache.view(torch.float32)[..., -grid.BLOCK :]


@inline
def page_of(block: tl.tensor, head: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where a page begins, counted in bf16, and where its units do, counted in float32."""
    floats = block.to(tl.int64) * stride + head * (BLOCK * (SIZE + 1))
    return 2 * floats, floats + BLOCK * SIZE


@kernel("slots flags rows heads kv_heads")
def _rotate_and_cache(
    qkv: tl.tensor,
    angles: tl.tensor,
    gains: tl.tensor,
    slots: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cache: tl.tensor,
    cache_floats: tl.tensor,
    flags: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    VALUE_NORM: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes `ROWS` heads, of whatever kind and row."""
    nth, column = own_rows(ROWS), tl.arange(0, PADDED)[None, :]
    row, head = nth // (heads + 2 * kv_heads), nth % (heads + 2 * kv_heads)
    is_query, is_value = head < heads, head >= heads + kv_heads
    is_key = ~is_query & ~is_value
    pair, opposite = column % (SIZE // 2), (column + SIZE // 2) % SIZE
    inside = (row < rows) & (column < SIZE)
    x = tl.load(qkv + nth * SIZE + column, inside, 0.0)
    own, partner = x, tl.load(qkv + nth * SIZE + opposite, inside, 0.0)
    if query_norm is not None or key_norm is not None or VALUE_NORM:
        scale = inverse_rms(x, SIZE, eps)
    if VALUE_NORM:
        x = tl.where(inside, x * scale, 0.0)
    if query_norm is not None:
        own = tl.where(is_query, own * scale * tl.load(query_norm + column % SIZE), own)
        partner = tl.where(is_query, partner * scale * tl.load(query_norm + opposite), partner)
    if key_norm is not None:
        own = tl.where(is_key, own * scale * tl.load(key_norm + column % SIZE), own)
        partner = tl.where(is_key, partner * scale * tl.load(key_norm + opposite), partner)
    own *= tl.load(angles + row * SIZE + pair, inside, 0.0)
    partner *= tl.load(angles + row * SIZE + SIZE // 2 + pair, inside, 0.0)
    turned = tl.where(column < SIZE // 2, own - partner, own + partner)
    turned *= tl.load(gains + head * (SIZE // 2) + pair, inside & ~is_value, 0.0)
    x = to_bf16(tl.where(inside & ~is_value, turned, x)).to(tl.float32)

    slot = tl.load(slots + row, row < rows, -1)
    top = top_exponent(x)
    too_large = top >= TOO_LARGE
    tl.store(flags + row, 1, too_large & (slot >= 0))
    x, top = tl.where(too_large, 0.0, x), tl.where(too_large, -50, top)
    if PADDED > LARGEST_HEAD:
        halves = tl.reshape(x, (2 * ROWS, LARGEST_HEAD))
        halves = multiples(halves, unit_exponent(halves, top_exponent(halves)))
        x = tl.where(is_value, multiples(x, top - 8), tl.reshape(halves, (ROWS, PADDED)))
    else:
        x = multiples(x, tl.where(is_value, top - 8, unit_exponent(x, top)))
    x = tl.where(is_value, x * two_to(8 - top), x).to(tl.bfloat16)

    tl.store(queries + (row * heads + head) * SIZE + column, x, inside & is_query)
    page, units_at = page_of(
        slot // BLOCK, head - heads - tl.where(is_value, kv_heads, 0), stride, SIZE
    )
    line = tl.where(is_value, BLOCK, 0) + slot % BLOCK
    tl.store(cache + page + line * SIZE + column, x, inside & ~is_query & (slot >= 0))
    tl.store(cache_floats + units_at + slot % BLOCK, two_to(top - 8), is_value & (slot >= 0))


def rotate_and_cache(
    qkv: torch.Tensor,
    angles: torch.Tensor,
    cache: torch.Tensor,
    layout: Layout,
    flags: torch.Tensor,
    shape: AttentionShape,
    norms: tuple[torch.Tensor | None, torch.Tensor | None],
    eps: float,
) -> torch.Tensor:
    rows, heads, kv_heads = len(qkv), len(shape.head_map), cache.shape[1] * (not shape.reads_only)
    queries = cache.new_empty((rows, heads * shape.head_dim))
    padded = power_of_two(shape.head_dim)
    launch(
        _rotate_and_cache,
        (ceil_div(rows * (heads + 2 * kv_heads), _ELEMENTS // padded),),
        *(qkv, angles, shape.gains, layout.slots, *norms, cache, cache.view(torch.float32)),
        *(flags, queries, rows, heads, kv_heads, block_stride(cache), eps),
        VALUE_NORM=shape.value_norm,
        SIZE=shape.head_dim,
        PADDED=padded,
        ROWS=_ELEMENTS // padded,
        num_warps=8,
    )
    return queries
