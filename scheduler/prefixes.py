"""What requests with the same first tokens share besides cached blocks: scores, and the work."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from lockstep.scheduler.messages import Score
from lockstep.scheduler.request_state import RequestState

_MOST_ENTRIES = 1 << 18  # scores and alternatives, of about 100 bytes each

_Key: TypeAlias = tuple[object, ...]


def _key(state: RequestState, index: int, size: int) -> _Key:
    """Names what a request needs of a block. Its last position scores the next block's token."""
    [name], request = state.block_hashes(index, index + 1, size), state.request
    if not state.scores_prompt:
        return (name,)
    asked = request.sampling.prompt_logprobs, request.sampling.logprobs_mode
    return name, request.prompt[(index + 1) * size], *asked


def _entries(scores: Sequence[Score]) -> int:
    return len(scores) * (1 + len(scores[0].alternatives))


class PromptScores:
    """The scores of whole blocks of recent prompts, so that a prefix hit can skip those too."""

    def __init__(self, block_size: int) -> None:
        self._size, self._held = block_size, 0
        self._scores: OrderedDict[_Key, list[Score]] = OrderedDict()

    def clear(self) -> None:
        self._scores.clear()
        self._held = 0

    def reach(self, state: RequestState, blocks: int) -> int:
        """How many of its first `blocks` have no score that would have to be computed."""
        wanted = range(state.next_scored // self._size, blocks)
        return next((i for i in wanted if _key(state, i, self._size) not in self._scores), blocks)

    def give(self, state: RequestState, blocks: int) -> None:
        """Hands a request the scores of its first `blocks`, which must be within its `reach`."""
        for index in range(state.next_scored // self._size, blocks):
            self._scores.move_to_end(key := _key(state, index, self._size))
            state.skip(self._scores[key][state.next_scored % self._size :])

    def take(self, state: RequestState, scores: Sequence[Score], end: int) -> None:
        """Notes a prompt's latest scores, which are of the positions up to `end`."""
        size, recent = self._size, state.recent_scores
        recent += scores
        first = end - len(recent)
        for index in range(-(-first // size), end // size):
            if (key := _key(state, index, size)) not in self._scores:
                self._scores[key] = block = recent[index * size - first :][:size]
                self._held += _entries(block)
        del recent[: max(0, end // size * size - first)]
        while self._held > _MOST_ENTRIES:
            self._held -= _entries(self._scores.popitem(last=False)[1])


class Coming:
    """The blocks of prompts that running requests have yet to compute.

    A request that wants one of them waits for it. That holds only within a group, so that no
    client waits on another's pace.
    """

    def __init__(self, block_size: int) -> None:
        self._size = block_size
        self._by_key: dict[_Key, RequestState] = {}
        self._keys: dict[int, list[_Key]] = {}

    def _own(self, state: RequestState, indices: Iterable[int]) -> list[_Key]:
        return [(state.request.group, *_key(state, index, self._size)) for index in indices]

    def _blocks(self, state: RequestState) -> int:
        return (len(state.request.prompt) - 1) // self._size

    def add(self, state: RequestState) -> None:
        keys = self._own(state, range(state.computed // self._size, self._blocks(state)))
        self._keys[state.request.id] = keys
        self._by_key |= dict.fromkeys(keys, state)

    def remove(self, state: RequestState) -> None:
        for key in self._keys.pop(state.request.id, ()):
            if self._by_key.get(key) is state:
                del self._by_key[key]

    def has(self, state: RequestState, index: int) -> bool:
        """Whether the block that a request would compute first is on its way."""
        if index >= self._blocks(state) or state.request.claim is not None:
            return False
        other = self._by_key.get(self._own(state, [index])[0])
        return other is not None and other.computed < (index + 1) * self._size
