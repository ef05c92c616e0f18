"""Granite's tool calls: a JSON list of them, after a marker or as the answer's start."""

from lockstep.api.reading.calls import CallParser, Depth
from lockstep.api.reading.tags import Part

_LONGEST_GAP = 256


def _mark(text: str) -> str | None:
    """Without its blank space. The bound keeps an endless run of that from costing ever more."""
    return text.strip() if len(text) <= _LONGEST_GAP else None


class ListedCallParser(CallParser):
    @property
    def part(self) -> Part:
        return Part.UNDECIDED if self._may_be_bare() else super().part

    def _may_be_bare(self) -> bool:
        """Beside a JSON format, a list with no marker is content."""
        at_start = self._read == self._between and not (self._opened or self._after_call)
        return at_start and not self._reading.either and _mark(self._markup) == "["

    def _between(self, character: str) -> None:
        if character == "]" and self._after_call and not self._held:
            self._close()
        elif character == "{" and not self._held and self._may_be_bare():
            self._read, self._depth = self._head, Depth()
            self._head(character)
        else:
            super()._between(character)

    def _tail(self, character: str) -> None:
        """What follows the arguments is held, so that it stays text if the call never closes."""
        if (_mark(self._held), character) in (("", "]"), (",", "{")):
            self._drop_markup()  # The model left out the last brace.
            self._read = self._between
            self._between(character)
            return
        self._held += character
        self._depth.push(character)
        if self._depth.level == 0:
            self._drop_markup()
            self._read = self._between
