"""Packs every layer's cells into pages of one size, so that one pool serves all kinds of cache.

Layers that keep the same thing make a kind. All ranks cut a kind into the same number of pages,
since one scheduler hands them out, and each rank's pages are as large as its own cells need.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from lockstep.kernels.interface import Backend
from lockstep.scheduler.cache.kinds import Kind
from lockstep.workers.model.blocks import KINDS
from lockstep.workers.model.cache.cells import Cells, KeysAndValues
from lockstep.workers.model.spec import LayerSpec, ModelSpec

_MOST_PAGES = 8  # of the longest-lived kind, for a block
_TOLERATED = 1.15  # memory held over memory used. Finer pages waste less, and cost a table each.

_Member: TypeAlias = tuple[int, Cells]  # a layer, and what it keeps


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _members(spec: ModelSpec, rank: int, ranks: int, max_length: int) -> list[list[_Member]]:
    """Of each kind: the recurrent one, those with windows, and then those without."""

    @cache
    def kept(layer: LayerSpec) -> tuple[tuple[float, ...], Cells] | None:
        own = spec.of_layer(layer)
        cells = KINDS[layer.mixer](own, rank, ranks).cells(layer)
        if not isinstance(cells, KeysAndValues):
            return ((0,), cells) if cells else None
        window = cells.window if cells.window < max_length else 0
        return (window or float("inf"), own.head_dim, own.kv_heads), replace(cells, window=window)

    kinds = defaultdict[tuple[float, ...], list[_Member]](list)
    for at, layer in enumerate(spec.layers):
        if found := kept(layer):
            kinds[found[0]].append((at, found[1]))
    return [kinds[key] for key in sorted(kinds)]


def _count(members: list[_Member]) -> int:
    return sum(cells.count for _, cells in members)


def kinds_of_cache(spec: ModelSpec, ranks: int, max_length: int) -> tuple[Kind, ...]:
    """The last kind, which grows the most with a request's length, sets the size of a page."""
    each = list(zip(*(_members(spec, r, ranks, max_length) for r in range(ranks)), strict=True))
    sizes = [(max(map(_count, kind)), max(own[0][1].nbytes() for own in kind)) for kind in each]
    used, choices = sum(count * size for count, size in sizes), []
    for pages in range(1, _MOST_PAGES + 1):
        page = max(_ceil(sizes[-1][0], pages) * sizes[-1][1], *(size for _, size in sizes))
        counts = [_ceil(count, page // size) for count, size in sizes]
        choices.append((max(sum(counts) * page / used, _TOLERATED), pages, counts))
    firsts = [kind[0][0][1] for kind in each]
    return tuple(
        Kind(pages, cells.window and max(cells.window, 2), cells.recurrent)
        for pages, cells in zip(min(choices)[2], firsts, strict=True)
    )


class CachePlan:
    """Where one rank keeps the cells of its stage's layers."""

    def __init__(
        self,
        spec: ModelSpec,
        rank: int,
        ranks: int,
        layers: range,
        max_length: int,
        kinds: tuple[Kind, ...] | None = None,
    ) -> None:
        self.kinds = kinds or kinds_of_cache(spec, ranks, max_length)
        self._places: dict[int, tuple[Cells, int, int]] = {}  # its first cell, and a page's cells
        self.layout_of: dict[int, int] = {}
        """For each layer with a cache, which of a `Placement`'s layouts is its own."""
        layout = 0
        for kind, members in zip(self.kinds, _members(spec, rank, ranks, max_length), strict=True):
            members = [member for member in members if member[0] in layers]
            per_page, first = _ceil(_count(members), kind.pages), 0
            for layer, cells in members:
                self._places[layer] = cells, first, per_page
                self.layout_of[layer] = layout + (0 if kind.recurrent else first // per_page)
                first += cells.count
            layout += 1 if kind.recurrent else kind.pages

    def _page(self, size_of: Callable[[Cells], int]) -> int:
        return max((size_of(cells) * each for cells, _, each in self._places.values()), default=0)

    def page_bytes(self, arithmetic: int) -> int:
        return self._page(lambda cells: cells.nbytes(arithmetic))

    def allocate(self, backend: Backend, pages: int, layers: Iterable[int | None]) -> list[Any]:
        """A new pool, as the caches of these layers."""
        if not self._places:
            return [None for _ in layers]
        pool = backend.pool(pages, self._page(lambda cells: cells.words(backend)))
        caches: dict[int | None, Any] = {
            layer: cells.in_pool(backend, pool, first, each)
            for layer, (cells, first, each) in self._places.items()
        }
        return [caches.get(layer) for layer in layers]
