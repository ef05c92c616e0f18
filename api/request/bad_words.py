"""Turns bad words into the sequences of tokens that would spell them."""

import itertools
from collections.abc import Iterator, Sequence

from lockstep.api.text.tokenizer import Tokenizer, check_text

_MOST_OTHER_SPELLINGS = 512
"""For a request's words together. Each is looked for at every token."""
_LONGEST_RESPELT = 24


def _spellings(tokens: list[int], tokenizer: Tokenizer) -> Iterator[tuple[int, ...]]:
    """Every way to write the same text with the vocabulary's pieces, the shortest first."""
    backend = getattr(tokenizer.hf, "backend_tokenizer", None)
    if backend is None or len(text := "".join(map(backend.id_to_token, tokens))) > _LONGEST_RESPELT:
        return
    pieces = {
        (start, end): token
        for start, end in itertools.combinations(range(len(text) + 1), 2)
        if (token := backend.token_to_id(text[start:end])) is not None
    }
    # The offsets from which the end can be reached with 0 pieces, with 1, and so on.
    reach = [{len(text)}]
    while starts := {start for start, end in pieces if end in reach[-1]}:
        reach.append(starts)

    def spell(start: int, count: int) -> Iterator[tuple[int, ...]]:
        if not count:
            yield ()
        for end in sorted(reach[count - 1]) if count else ():
            if (start, end) in pieces:
                yield from ((pieces[start, end], *rest) for rest in spell(end, count - 1))

    for count in range(1, len(reach)):
        yield from spell(0, count)


def banned_sequences(words: Sequence[str], tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Each word as it starts a text and after a space.

    A model that is denied a word's usual tokens writes it with others, so those are banned too.
    """
    usual = []
    for word in words:
        check_text(word, "a bad word")
        bare, spaced = (tokenizer.encode(space + word.lstrip()) for space in ("", " "))
        if not bare:
            raise ValueError(f"the bad word {word!r:.60} has no tokens")
        usual += [bare, spaced]
    sequences = dict.fromkeys(map(tuple, usual))
    for tokens in usual if (each := _MOST_OTHER_SPELLINGS // max(len(usual), 1)) else ():
        sequences |= dict.fromkeys(itertools.islice(_spellings(tokens, tokenizer), each))
    return list(sequences)
