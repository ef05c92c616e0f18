"""The KV cache's blocks: who holds them, and which hold a prefix worth keeping."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from lockstep.scheduler.seeds import token_bytes


def root_hash(cache_salt: str) -> bytes:
    return hashlib.sha256(b"salt:" + cache_salt.encode()).digest()


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by everything that its keys and values depend on."""
    return hashlib.sha256(b"block:" + parent + token_bytes(tokens)).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # blocks from here on have never been used, and take no memory
        self._spare: list[int] = []
        self._holders: dict[int, int] = {}
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def take(self) -> int:
        if self._spare:
            block = self._spare.pop()
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix."""
        blocks = []
        for name in hashes:
            if (block := self._by_hash.get(name)) is None:
                break
            blocks.append(block)
        return blocks

    def cost_of_sharing(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, name: bytes) -> None:
        """Offer a held block, now full and computed, to later requests."""
        if name not in self._by_hash:
            self._by_hash[name] = block
            self._hashes[block] = name

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a block is of no use once the one before it has been evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._hashes:
                    self._idle[block] = None
                else:
                    self._spare.append(block)

    def forget_prefixes(self) -> None:
        self._spare.extend(self._idle)
        self._idle.clear()
        self._by_hash.clear()
        self._hashes.clear()
