"""The talk with one grammar's helper, on a thread of its own."""

from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from lockstep.cluster.grammar.messages import Ask, Job, Masks, Round
from lockstep.cluster.grammar.processes import ATTEMPTS, Helper, HelperEnded, Helpers


class Channel:
    """If the helper is lost, another is told its answers from their start."""

    def __init__(self, helpers: Helpers, grammar: str) -> None:
        self._helpers, self._job = helpers, Job("follow", grammar)
        self._thread = ThreadPoolExecutor(1, "lockstep-grammar")
        self._helper: Helper | None = None
        self._told: dict[int, int] = {}  # how many of each answer's tokens the helper has
        self._closed = False

    def send(self, dropped: list[int], asks: list[Ask]) -> Future[list[Masks]]:
        """These asks have all their answers' tokens."""
        return self._thread.submit(self._ask, dropped, asks)

    def _ask(self, dropped: list[int], asks: list[Ask], attempts: int = ATTEMPTS) -> list[Masks]:
        if self._closed:
            return [Masks() for _ in asks]
        for number in dropped:
            self._told.pop(number, None)
        fresh = self._helper is None
        news = [replace(ask, tokens=ask.tokens[self._told.get(ask.answer, 0) :]) for ask in asks]
        try:
            self._helper = self._helper or self._helpers.start(self._job)
            replies = self._helper.ask(Round(dropped, news), list[Masks])
        except (HelperEnded, OSError) as error:
            self._helper, self._told = None, {}
            if len(asks) != 1:
                return [reply for ask in asks for reply in self._ask([], [ask])]
            # Only an answer that had the helper to itself is blamed, and never for its drafts.
            exhausted = error.exhausted if isinstance(error, HelperEnded) else None
            if attempts == 1 or (exhausted and fresh and not asks[0].drafts):
                return [Masks(error=exhausted or str(error))]
            return self._ask([], [replace(asks[0], drafts=[])], attempts - 1)
        self._told |= {ask.answer: len(ask.tokens) for ask in asks}
        return replies

    def close(self) -> None:
        self._closed = True
        self._thread.submit(lambda: self._helper and self._helper.end())
        self._thread.shutdown(wait=False)
