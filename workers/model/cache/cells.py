"""What a layer keeps of a request on one rank. A **cell** is a piece that no page's border cuts."""

from dataclasses import dataclass
from typing import TypeAlias

from lockstep.kernels.delta import DeltaHead, States
from lockstep.kernels.grid import BLOCK
from lockstep.kernels.interface import Array, Backend


@dataclass(frozen=True)
class KeysAndValues:
    """One cell for each block of positions."""

    heads: int
    head_dim: int
    window: int

    recurrent = False
    count = 1

    def nbytes(self, arithmetic: int = 2) -> int:
        """Keys and values in bf16, and in arithmetic 2 each value's unit in float32."""
        return BLOCK * self.heads * (4 * self.head_dim + 4 * (arithmetic == 2))

    def words(self, backend: Backend) -> int:
        return backend.cache_words(self.heads, self.head_dim)

    def in_pool(self, backend: Backend, pool: Array, first: int, per_page: int) -> Array:
        words = self.words(backend)
        begin = first % per_page * words
        return backend.cache_in(pool[:, begin : begin + words], self.heads, self.head_dim)


@dataclass(frozen=True)
class DeltaStates:
    """One cell for each key head, however long the request is."""

    head: DeltaHead
    count: int

    recurrent = True
    window = 0

    def nbytes(self, arithmetic: int = 2) -> int:
        return 4 * self.head.state_words

    def words(self, backend: Backend) -> int:
        return self.head.state_words

    def in_pool(self, backend: Backend, pool: Array, first: int, per_page: int) -> States:
        return States(pool, first, per_page)


Cells: TypeAlias = KeysAndValues | DeltaStates
