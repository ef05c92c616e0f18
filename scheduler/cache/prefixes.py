"""What requests with the same first tokens share besides cached blocks: scores, and the work."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import TypeAlias

from lockstep.scheduler.messages import Score
from lockstep.scheduler.request_state import RequestState

_MOST_ENTRIES = 1 << 18  # scores and alternatives, of about 100 bytes each

_Key: TypeAlias = tuple[object, ...]


def _key(state: RequestState, index: int, size: int) -> _Key:
    """Names what a request needs of a block. Its last position scores the next block's token."""
    name, request = state.block_name(size, index), state.request
    if not state.scores_prompt:
        return (name,)
    asked = request.sampling.prompt_logprobs, request.sampling.logprobs_mode
    return name, request.prompt[(index + 1) * size], *asked


def _start_key(state: RequestState, index: int, size: int) -> _Key:
    """Names all blocks that have the same tokens before them, and the same first one."""
    request = state.request
    before = state.block_name(size, index - 1) if index else None
    asked = request.sampling.prompt_logprobs, request.sampling.logprobs_mode
    return before, request.cache_salt, request.prompt[index * size], *asked


def _entries(scores: Sequence[Score]) -> int:
    return len(scores) * (1 + len(scores[0].alternatives))


class PromptScores:
    """The scores of recent prompts, so that a prefix hit can skip those too.

    In the block where two prompts part, the second computes every row, but no logits that they
    have in common.
    """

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
            state.recent_scores.clear()

    def give_rest(self, state: RequestState) -> None:
        """Once it has all the blocks that it will get, hands it what is known of the next."""
        index, within = divmod(first := state.next_scored, self._size)
        if state.scores_prompt and not within:
            known = self._scores.get(_start_key(state, index, self._size), ())
            pairs = zip(known, state.request.prompt[first + 1 : first + self._size], strict=False)
            state.recent_scores = [s for s, _ in takewhile(lambda p: p[0].token == p[1], pairs)]
            state.skip(state.recent_scores)

    def take(self, state: RequestState, scores: Sequence[Score], end: int) -> None:
        """Notes a prompt's latest scores, which are of the positions up to `end`."""
        size, recent = self._size, state.recent_scores
        recent += scores
        first = end - len(recent)
        for index in range(-(-first // size), -(-end // size)):
            block = recent[index * size - first :][:size]
            self._put(_start_key(state, index, size), block)
            if len(block) == size:
                self._put(_key(state, index, size), block)
        del recent[: max(0, end // size * size - first)]

    def _put(self, key: _Key, scores: list[Score]) -> None:
        if old := self._scores.pop(key, None):
            self._held -= _entries(old)
        self._scores[key] = scores
        self._held += _entries(scores)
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

    def awaited(self, state: RequestState, blocks: int) -> tuple[RequestState, int] | None:
        """Who is on the way to the most of its prompt past `blocks`, and how many positions."""
        last = self._blocks(state) if self._by_key and state.request.claim is None else 0
        for index in range(last - 1, blocks - 1, -1):
            if other := self._by_key.get(self._own(state, [index])[0]):
                end = (index + 1) * self._size
                return (other, end) if other.computed < end else None
        return None
