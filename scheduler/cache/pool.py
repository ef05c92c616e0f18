"""The cache's pages, which are all of one size: who holds them, and which are worth keeping."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from lockstep.scheduler.seeds import token_bytes


def root_hash(cache_salt: str) -> bytes:
    return hashlib.sha256(b"salt:" + cache_salt.encode()).digest()


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by everything that its keys and values depend on."""
    return hashlib.sha256(b"block:" + parent + token_bytes(tokens)).digest()


class Pool:
    """The pages that have one name are shared, released and evicted together."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # pages from here on have never been used, and take no memory
        self._spare: list[int] = []
        self._holders: dict[int, int] = {}
        self._by_name: dict[bytes, Sequence[int]] = {}
        self._names: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def take(self, count: int) -> list[int]:
        pages = []
        for _ in range(count):
            if not self._spare and self._untouched < self.size:
                self._spare.append(self._untouched)
                self._untouched += 1
            elif not self._spare:
                self.forget(self._names[next(iter(self._idle))])
            pages.append(page := self._spare.pop())
            self._holders[page] = 1
        return pages

    def find(self, name: bytes) -> Sequence[int]:
        """No pages, if none have that name."""
        return self._by_name.get(name, ())

    def cost_of_sharing(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, pages: Sequence[int], name: bytes) -> None:
        """Offer held pages, which nothing will write to again, to later requests."""
        if name not in self._by_name:
            self._by_name[name] = pages
            self._names |= dict.fromkeys(pages, name)

    def release(self, pages: Sequence[int]) -> None:
        # Last first: a block is of no use once the one before it has been evicted.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._names:
                    self._idle[page] = None
                else:
                    self._spare.append(page)

    def forget(self, name: bytes) -> None:
        for page in self._by_name.pop(name, ()):
            del self._names[page]
            if page in self._idle:
                del self._idle[page]
                self._spare.append(page)

    def forget_prefixes(self) -> None:
        self._spare.extend(self._idle)
        self._idle.clear()
        self._by_name.clear()
        self._names.clear()
