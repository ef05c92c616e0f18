"""Grammars, through llguidance. A driver runs them and sends the ranks their masks."""

import threading
from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class Lexicon(Struct, frozen=True):
    """What a grammar needs to know of the tokens."""

    tokenizer_json: str
    width: int  # of the logits
    eos_token_ids: tuple[int, ...]


class GrammarConstraint:
    def __init__(self, matcher: Any, lexicon: Lexicon) -> None:
        self._matcher, self._eos = matcher, lexicon.eos_token_ids
        self._mask_bytes = -(-lexicon.width // 32) * 4

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        cause = (self._matcher.get_error().strip().splitlines() or [""])[0]
        return f"the grammar for structured output cannot be followed: {cause:.300}"

    def _mask(self, matcher: Any) -> bytes:
        mask = b"" if matcher.is_error() else bytes(matcher.compute_bitmask())
        return (b"" if matcher.is_error() else mask[: self._mask_bytes]).ljust(
            self._mask_bytes, b"\0"
        )

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        masks = [self._mask(self._matcher)]
        # On a copy, so that no draft can leave a trace, such as a limit that it ran into.
        ahead = self._matcher.deep_copy() if drafts else None
        for token in drafts:
            if ahead is None or token in self._eos or not masks[-1][token // 8] >> token % 8 & 1:
                break
            ahead.consume_token(token)
            mask = self._mask(ahead)
            if ahead.is_error():
                break
            masks.append(mask)
        return masks

    def advance(self, token: int) -> None:
        if token not in self._eos:  # With ignore_eos, an EOS leaves the grammar where it was.
            self._matcher.consume_token(token)


class Grammars:
    """Any thread may use it."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def _tokens(self) -> Any:
        import llguidance

        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = llguidance.LLTokenizer(
                    self.lexicon.tokenizer_json, eos_token=list(self.lexicon.eos_token_ids)
                )
        return self._tokenizer

    def is_marker(self, token: int) -> bool:
        """Whether a grammar can only name the token by its id, and never match it as text."""
        return bool(self._tokens().is_special_token(token))

    def start(self, grammar: str, output: Sequence[int] = ()) -> GrammarConstraint:
        import llguidance

        matcher = llguidance.LLMatcher(self._tokens(), grammar, log_level=0)
        constraint = GrammarConstraint(matcher, self.lexicon)
        for token in output:
            constraint.advance(token)
        return constraint

    def check(self, grammar: str) -> None:
        constraint = self.start(grammar)
        constraint.masks(())
        if constraint.error:
            raise ValueError(constraint.error)
