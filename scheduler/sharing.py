"""Lets a request's samples share their prompt and their long lists, in messages and in memory."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from lockstep.scheduler.messages import Admission, Request, Sampling

_EMPTY: dict[str, Any] = {
    "logit_bias": (),
    "allowed_token_ids": None,
    "bad_words": (),
    "stop_token_ids": (),
    "grammar": None,
}
_WORTH_SHARING = 256  # tokens of a prompt, or items of lists


def _lists(sampling: Sampling) -> dict[str, Any]:
    return {name: getattr(sampling, name) for name in _EMPTY}


def list_items(sampling: Sampling) -> int:
    """How many token ids its lists hold."""
    flat = (sampling.logit_bias, sampling.allowed_token_ids or (), sampling.stop_token_ids)
    return sum(map(len, flat)) + sum(map(len, sampling.bad_words))


def thinned(requests: Iterable[Request]) -> list[Request]:
    """Copies for one message, each without what the one before it has too."""
    copies, prompt, lists = [], None, _EMPTY
    for request in requests:
        copy, own = replace(request), _lists(request.sampling)
        if request.prompt == prompt:
            copy.prompt, copy.same_prompt = [], True
        if own == lists and own != _EMPTY:
            copy.sampling, copy.same_lists = replace(request.sampling, **_EMPTY), True
        copies.append(copy)
        prompt, lists = request.prompt, own
    return copies


def filled(requests: Iterable[Request]) -> Iterator[Request]:
    """Undoes `thinned`. What was sent once is held once."""
    prompt: list[int] = []
    lists = _EMPTY
    for request in requests:
        if request.same_prompt:
            request = replace(request, prompt=prompt, same_prompt=False)
        if request.same_lists:
            sampling = replace(request.sampling, **lists)
            request = replace(request, sampling=sampling, same_lists=False)
        prompt, lists = request.prompt, _lists(request.sampling)
        yield request


class Siblings:
    """The requests of one group that have equal lists."""

    def __init__(self, sampling: Sampling) -> None:
        self.lists = _lists(sampling)
        self.stop_token_ids = frozenset(sampling.stop_token_ids)
        self._enders: dict[tuple[int, ...], frozenset[int]] = {}
        self._long = list_items(sampling) >= _WORTH_SHARING
        self._on_ranks: dict[int, list[int]] = {}  # each one's prompt, oldest first

    def enders(self, eos_token_ids: tuple[int, ...]) -> frozenset[int]:
        """The tokens that may end an answer."""
        if eos_token_ids not in self._enders:
            self._enders[eos_token_ids] = self.stop_token_ids.union(eos_token_ids)
        return self._enders[eos_token_ids]

    def admit(self, request: Request, tokens: list[int]) -> Admission:
        """What the ranks need to be told. They never need the grammar, only its masks."""
        prompt = request.prompt
        sibling, its_prompt = next(reversed(self._on_ranks.items()), (None, None))
        self._on_ranks[request.id] = prompt
        shared = len(prompt) if len(prompt) >= _WORTH_SHARING and prompt == its_prompt else 0
        if sibling is None or not (shared or self._long):
            sampling = replace(request.sampling, grammar=None)
            return Admission(request.id, list(tokens), len(prompt), sampling)
        sampling = replace(request.sampling, **_EMPTY)
        return Admission(request.id, tokens[shared:], len(prompt), sampling, sibling, shared)

    def drop(self, request: int) -> None:
        del self._on_ranks[request]


class SiblingFinder:
    """Holds equal lists once, even if they came in different messages."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[tuple[Any, ...], Siblings] = WeakValueDictionary()
        self._last: tuple[tuple[Any, ...], Siblings] | None = None

    def join(self, request: Request) -> tuple[Request, Siblings]:
        key = (request.group, *_lists(request.sampling).values())
        # A hash reads every item, and a comparison of the same objects reads none.
        if self._last is None or self._last[0] != key:
            self._last = key, self._known.setdefault(key, Siblings(request.sampling))
        siblings = self._last[1]
        return replace(request, sampling=replace(request.sampling, **siblings.lists)), siblings
