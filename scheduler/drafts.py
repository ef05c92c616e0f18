"""Guesses a request's next tokens from its own text.

A draft is right exactly when the sampler draws it, so guessing changes no bit. It only lets one
step, which is bound by reading the weights, settle several tokens.
"""

import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct

SPARE_ROWS = 12
"""Past this many rows a step is bound by arithmetic, and a draft costs as much as it can save."""

_LONGEST_PAUSE = 32


class Speculation(Struct, frozen=True, forbid_unknown_fields=True):
    """Named as in vLLM's `speculative_config`."""

    method: Literal["ngram"] = "ngram"
    num_speculative_tokens: Annotated[int, Meta(ge=0)] = 5
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=64)] = 3
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=64)] = 6


class Drafter:
    """Drafts more after a hit, and pauses for longer after each miss."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `str.rfind` does the searching
        self._length = 2
        self._misses = self._pause = 0

    def propose(self, tokens: list[int], most: int, speculation: Speculation) -> list[int]:
        """What followed the last time that the text ended as it does now."""
        if self._pause:
            self._pause -= 1
            return []
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        self._length = min(self._length, speculation.num_speculative_tokens)
        text, longest = self._text, speculation.prompt_lookup_max
        follows = 0
        for size in range(min(speculation.prompt_lookup_min, longest), longest + 1):
            if (at := text.rfind(text[-size:], 0, len(text) - 1)) < 0:
                break
            follows = at + size
        # A match that runs into the end of the text repeats with its period.
        period = len(tokens) - follows
        count = min(most, self._length) if follows else 0
        return [tokens[follows + i % period] for i in range(count)]

    def record(self, drafted: int, right: int) -> None:
        self._length = 2 * self._length + 1 if right == drafted else max(2, right + 1)
        self._length = min(self._length, SPARE_ROWS)
        self._misses = 0 if right else self._misses + 1
        self._pause = (
            min((1 << min(self._misses, 8)) // 2, _LONGEST_PAUSE) if self._misses > 1 else 0
        )
