"""A request's biases, allowed tokens, stop ids and bad words, as a rank uses them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from lockstep.kernels.sampling import EDIT
from lockstep.scheduler.messages import Sampling


class SequenceLists:
    """It never changes, so a request's samples share one."""

    def __init__(self, sampling: Sampling, width: int) -> None:
        self.mask: NDArray[np.uint32] | None = None
        if sampling.allowed_token_ids is not None:
            allowed = np.zeros(-(-width // 32) * 32, np.bool_)
            allowed[list(sampling.allowed_token_ids)] = True
            self.mask = np.packbits(allowed, bitorder="little").view(np.uint32)

        biases = dict(sampling.logit_bias)
        self.edit_of = {token: at for at, token in enumerate(biases)}
        self.edits = np.zeros(len(biases), EDIT)
        self.edits["token"], self.edits["bias"] = list(biases), list(biases.values())
        self.stop_token_ids = np.array(sampling.stop_token_ids, np.int32).tobytes()

        # What comes before each bad word's last token, backwards and sorted: a trie to bisect.
        endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in sampling.bad_words:
            endings[word[-2::-1]].append(word[-1])
        self._starts = sorted(endings)
        self._endings = [np.array(endings[start], np.int32).tobytes() for start in self._starts]

    def bad_endings(self, tokens: list[int], generated: int) -> list[bytes]:
        """The tokens, as int32s, that would complete a bad word within the answer."""
        starts, found = self._starts, []
        low, high, depth = 0, len(starts), 0
        while low < high:  # All of these match the last `depth` tokens.
            if len(starts[low]) == depth:
                found.append(self._endings[low])
                low += 1
            if depth == generated:
                break
            token, key = tokens[-1 - depth], itemgetter(depth)
            low = bisect_left(starts, token, low, high, key=key)
            high = bisect_right(starts, token, low, high, key=key)
            depth += 1
        return found
