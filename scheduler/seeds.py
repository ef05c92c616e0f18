"""What a request's random draws depend on."""

import hashlib
import struct
from collections.abc import Callable, Sequence

SEED_LIMIT = 1 << 53
"""A seed that Lockstep gives out is below this, so JSON keeps it exactly."""


def token_bytes(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def prompt_key(prompt: Sequence[int]) -> int:
    """Keeps one seed from giving correlated draws to different prompts."""
    return int.from_bytes(hashlib.sha256(token_bytes(prompt)).digest()[:8], "little")


class Seeds:
    """Seeds for requests that have none: the same on every run and in any order of prompts."""

    def __init__(self, engine_seed: int, count_use: Callable[[int], int]) -> None:
        """`count_use` notes a use of a prompt's key, and returns how many came before it."""
        self._engine_seed, self._count_use = engine_seed % (1 << 64), count_use

    def give(self, prompt: Sequence[int], greedy: bool) -> int:
        """A greedy request draws nothing, so it does not move a later request's seed."""
        key = prompt_key(prompt)
        uses = 0 if greedy else self._count_use(key)
        digest = hashlib.sha256(struct.pack("<3Q", self._engine_seed, key, uses)).digest()
        return int.from_bytes(digest[:8], "little") % SEED_LIMIT
