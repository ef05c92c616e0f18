"""Logprobs in arrays, which take a tenth of the memory of a list of dicts."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, overload

from lockstep.api.outputs import Logprob, Logprobs
from lockstep.scheduler.messages import Score


class FlatLogprobs(Sequence[Logprobs]):
    """What `flat_logprobs=True` gives. A position's dict is made when it is read."""

    __slots__ = ("_bounds", "_logprobs", "_ranks", "_texts", "_tokens")

    def __init__(self) -> None:
        self._bounds = array("q", [0])  # Position i has the entries from _bounds[i] to the next.
        self._tokens, self._logprobs, self._ranks = array("i"), array("f"), array("i")
        self._texts: list[str | None] = []

    def append(self, table: Logprobs | None) -> None:
        table = table or {}
        entries = table.values()
        self._tokens.extend(table)
        self._logprobs.extend([entry.logprob for entry in entries])
        self._ranks.extend([entry.rank or 0 for entry in entries])
        self._texts += [entry.decoded_token for entry in entries]
        self._bounds.append(len(self._tokens))

    def add(self, score: Score, text: Callable[[int], str | None]) -> None:
        """As `append`, without making the table."""
        tokens, logprobs, ranks = [score.token], [score.logprob], [score.rank]
        for rank, (token, logprob) in enumerate(score.alternatives, 1):
            if token != score.token:
                tokens.append(token)
                logprobs.append(logprob)
                ranks.append(rank)
        self._tokens.fromlist(tokens)
        self._logprobs.fromlist(logprobs)
        self._ranks.fromlist(ranks)
        self._texts += map(text, tokens)
        self._bounds.append(len(self._tokens))

    def __iadd__(self, tables: Iterable[Logprobs]) -> Self:
        if isinstance(tables, FlatLogprobs):
            self._copy(tables, 0, len(tables))
        else:
            for table in tables:
                self.append(table)
        return self

    def _copy(self, other: "FlatLogprobs", start: int, stop: int) -> None:
        begin, end = other._bounds[start], other._bounds[stop]
        shift = len(self._tokens) - begin
        self._tokens += other._tokens[begin:end]
        self._logprobs += other._logprobs[begin:end]
        self._ranks += other._ranks[begin:end]
        self._texts += other._texts[begin:end]
        self._bounds.extend([bound + shift for bound in other._bounds[start + 1 : stop + 1]])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _table(self, position: int) -> Logprobs:
        span = slice(self._bounds[position], self._bounds[position + 1])
        entries = map(Logprob, self._logprobs[span], self._ranks[span], self._texts[span])
        # Only a prompt's first position is empty, and a list has `None` there.
        return dict(zip(self._tokens[span], entries, strict=True)) or None  # type: ignore[return-value]

    def __iter__(self) -> Iterator[Logprobs]:
        return map(self._table, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Logprobs: ...

    @overload
    def __getitem__(self, index: slice) -> "FlatLogprobs": ...

    def __getitem__(self, index: int | slice) -> "Logprobs | FlatLogprobs":
        positions = range(len(self))[index]
        if isinstance(positions, int):
            return self._table(positions)
        part = FlatLogprobs()
        if positions.step == 1 and positions:
            part._copy(self, positions.start, positions.stop)
        else:
            part += map(self._table, positions)
        return part

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | FlatLogprobs) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"FlatLogprobs({list(self)})"


def no_logprobs(flat: bool) -> list[Any]:
    """An empty sequence to append to. The flat kind has what outputs use of a list."""
    return FlatLogprobs() if flat else []  # type: ignore[return-value]
