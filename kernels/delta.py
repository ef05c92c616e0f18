"""What the kernel of Gated DeltaNet is given. docs/arithmetic.md defines it."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

LARGEST_SIZE = 256
"""Of a key, or of a value."""

MOST_TAPS = 8


class DeltaHead(Struct, frozen=True):
    """One key head, with the value heads that read it. It is part of the fingerprint."""

    key_size: int
    value_size: int
    values: int  # heads
    taps: int  # positions that the convolution sees, its own included

    @property
    def channels(self) -> int:
        """Those that are convolved: the query, the key and the values."""
        return 2 * self.key_size + self.values * self.value_size

    @property
    def inputs(self) -> int:
        """The channels, and then the values' output gates."""
        return self.channels + self.values * self.value_size

    @property
    def state_words(self) -> int:
        """A matrix for each value head, then the convolution's window, to a whole cache line."""
        words = self.values * self.key_size * self.value_size + (self.taps - 1) * self.channels
        return -(-words // 16) * 16


@dataclass(frozen=True, slots=True)
class DeltaWeights:
    """One layer's on one rank. The arrays are float32, on the device."""

    head: DeltaHead
    filters: Any  # [key heads, taps, channels], the oldest tap first
    rates: Any  # [value heads]: exp(A_log)
    biases: Any  # [value heads]
    norm: Any  # [value_size]
    eps: float


@dataclass(frozen=True, slots=True)
class States:
    """Where a layer's states lie. A request's state is a list of pages that all such layers share.

    Key head `h` has the cell `first + h`, and each page holds `per_page` cells.
    """

    pool: Any  # float32 [pages, words]
    first: int
    per_page: int
