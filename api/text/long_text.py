"""Tokenises a text of any length in bounded memory.

A tokenizer takes about 300 bytes for each byte that it reads. So a long text is read in windows
that overlap, and two windows are joined only where they agree on a long stretch of tokens.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator

from lockstep.api.text.tokenizer import Tokenizer, TooLongError, check_text

_READ_WHOLE = 128_000  # characters, as are the next three
_WINDOW = 1 << 16
_WIDEST = 1 << 18
_MARGIN = 1024  # Tokens this near a window's edge may differ from the whole text's.
_STARTS_TRIED = 64
_SETTLING = 256  # tokens
_WORD_BREAK = re.compile(r"(?<=\S) (?=\w)")
_SPACES = re.compile(r"\s*")


class _Window:
    def __init__(self, tokenizer: Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        batch = tokenizer.hf(text[start:end], add_special_tokens=False, verbose=False)
        self._encoding, self.ids = batch.encodings[0], batch["input_ids"]

    def place(self, index: int) -> int:
        """Where in the text a token starts."""
        inside = index < len(self.ids)
        return self.start + int(self._encoding.token_to_chars(index)[0]) if inside else self.end

    def index(self, place: int) -> int:
        """The first token that starts there or later."""
        return bisect_left(range(len(self.ids)), place, key=self.place)

    def starts_word(self, place: int) -> bool:
        """Whether the text is split there before it is tokenised, so that no token crosses."""
        index, word = self.index(place), self._encoding.token_to_word
        return 0 < index < len(self.ids) and word(index - 1) != word(index)

    def stretch(self, begin: int, end: int) -> list[tuple[int, int]]:
        return [(self.ids[i], self.place(i)) for i in range(self.index(begin), self.index(end))]


def _window(tokenizer: Tokenizer, text: str, start: int, size: int) -> _Window:
    """It takes in white space at its end, since what follows a run can change all of its tokens."""
    spaces = _SPACES.match(text, start + size, start + _WIDEST)
    return _Window(tokenizer, text, start, spaces.end() if spaces else start + size)


def _successor(tokenizer: Tokenizer, text: str, window: _Window, seam: int) -> _Window | None:
    """A window that goes on from `seam` as this one does."""
    span = seam, window.end - _MARGIN
    expected = window.stretch(*span)
    if not expected or text[window.end].isspace():
        return None
    # In a run of digits or of one letter, the tokens depend on where the reading starts.
    first = window.place(window.index(seam - _MARGIN))
    for start in range(first, min(first + _STARTS_TRIED, seam)):
        if start == first or _Window(tokenizer, text, start, window.end).stretch(*span) == expected:
            following = _window(tokenizer, text, start, _WINDOW)
            if following.stretch(*span) == expected:
                return following
    return None


def token_runs(
    tokenizer: Tokenizer, text: str, special_tokens: bool, limit: int | None = None
) -> Iterator[list[int]]:
    """The text's ids, some at a time. Well past `limit` of them, it raises a `TooLongError`."""
    if len(text) <= _READ_WHOLE:
        yield tokenizer.encode(text, special_tokens)
        return
    check_text(text, "the prompt")
    around = tokenizer.hf("a", add_special_tokens=special_tokens).encodings[0]
    added = [*around.sequence_ids, 0].index(0)
    yield around.ids[:added]

    window, done, count = _window(tokenizer, text, 0, _WINDOW), 0, 0
    while window.end < len(text):
        seam = window.end - 3 * _MARGIN
        run = window.ids[window.index(done) : window.index(seam)]
        if limit is not None and count + len(run) > limit:
            raise TooLongError(f"{len(text)} characters and more than {limit}", limit)
        if following := _successor(tokenizer, text, window, seam):
            yield run
            window, done, count = following, seam, count + len(run)
        elif (size := window.end - window.start) < _WIDEST:
            window = _window(tokenizer, text, window.start, min(2 * size, _WIDEST))
        else:
            raise ValueError(
                f"the prompt cannot be tokenised: at character {done} it has a run of about "
                f"{_WIDEST} characters, such as of white space, that cannot be read in parts"
            )
    yield window.ids[window.index(done) :]
    after = zip(around.ids[added:], around.sequence_ids[added:], strict=True)
    yield [token for token, sequence in after if sequence is None]


def _end_of(tokenizer: Tokenizer, text: str, size: int) -> str:
    """About the last `size` characters, if they start at a break between words; or else all."""
    start = len(text) - size
    if start > _MARGIN and (found := _WORD_BREAK.search(text, start, start + _MARGIN)):
        at = found.start()
        if _Window(tokenizer, text, at - _MARGIN, at + _MARGIN).starts_word(at):
            return text[at:]
    return text


def last_tokens(
    tokenizer: Tokenizer, text: str, special_tokens: bool, keep: int, limit: int
) -> list[int]:
    """The text's last `keep` ids. If those are well past `limit`, it raises a `TooLongError`."""
    check_text(text, "the prompt")
    size = _MARGIN + 8 * (keep + _SETTLING) if len(text) > _READ_WHOLE else len(text)
    while True:
        end, count = _end_of(tokenizer, text, size), 0
        ids: list[int] = []
        for run in token_runs(tokenizer, end, special_tokens, limit if keep >= limit else None):
            ids, count = (ids + run)[-keep:], count + len(run)
        if end is text or count >= keep + _SETTLING:
            return ids
        size *= 4
