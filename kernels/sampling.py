"""The sampler's arguments and results, as host arrays that every backend takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROW = np.dtype(
    [
        ("seed", np.uint64),
        ("prompt_key", np.uint64),
        ("top_p", np.uint64),  # in units of 2^-64; 0 keeps every token
        ("min_weight", np.int64),  # min_p, in units of 2^-40
        ("temperature", np.float32),  # 0 is greedy
        ("repetition", np.float32),
        ("frequency", np.float32),
        ("presence", np.float32),
        ("index", np.int32),  # how many tokens were generated before this one
        ("top_k", np.int32),  # 0 keeps every token
        ("target", np.int32),  # the token to score, or -1 to draw one
        ("alternatives", np.int32),  # how many of the best to report; -1 skips the rank too
        ("vocabulary", np.int32),  # ids from here on are padding
        ("mask", np.int32),  # a row of `masks`, or -1
        ("edits_begin", np.int32),
        ("edits_end", np.int32),
        ("bans_begin", np.int32),
        ("bans_end", np.int32),
        ("processed", np.int32),  # nonzero scores a drawn token among the logits as they were cut
        ("as_logits", np.int32),  # nonzero reports logits in place of logprobs
    ]
)

EDIT = np.dtype(
    [
        ("token", np.int32),  # at most once in a row's edits
        ("bias", np.float32),
        ("seen", np.int32),  # nonzero if the repetition penalty applies
        ("count", np.int32),  # occurrences in the output
    ]
)

NOT_FINITE = -1
"""In place of a token: the row's logits are not all finite."""

NOTHING_TO_DRAW = -2
"""In place of a token: every token is masked, or the best one's logit overflowed."""


@dataclass(slots=True)
class SampleBatch:
    rows: NDArray[np.void]  # ROW
    edits: NDArray[np.void]  # EDIT
    bans: NDArray[np.int32]
    masks: NDArray[np.uint32]  # [masks, ceil(width / 32)]: a set bit allows its token

    @property
    def most_alternatives(self) -> int:
        return int(self.rows["alternatives"].max(initial=0))


@dataclass(slots=True)
class Samples:
    """What a row did not ask for, or failed to get, is zero."""

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    top_tokens: NDArray[np.int32]  # [rows, most alternatives], best first
    top_logprobs: NDArray[np.float32]
    on_device: Any = None  # a GPU's own `tokens`, for a step that starts before these arrive

    @staticmethod
    def of_words(words: NDArray[np.int32], on_device: Any = None) -> "Samples":
        """Views of rows that hold each field in turn. `on_device` is a GPU's copy of them."""
        floats, end = words.view(np.float32), 3 + (words.shape[1] - 3) // 2
        tokens = None if on_device is None else on_device[:, 0]
        return Samples(
            words[:, 0], floats[:, 1], words[:, 2], words[:, 3:end], floats[:, end:], tokens
        )
