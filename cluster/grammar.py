"""Grammars, through llguidance. A driver runs them and sends the ranks their masks."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from lockstep.cluster.grammar_trial import Lexicon, Trials, first_line

__all__ = ["GrammarConstraint", "Grammars", "Lexicon"]


class GrammarConstraint:
    """llguidance limits the work of each mask, and what it did before lessens that work.

    So a matcher computes exactly one mask before each token, also through drafts, preemption and
    failover. Whether it meets a limit then follows from the tokens alone.
    """

    def __init__(self, matcher: Any, lexicon: Lexicon) -> None:
        self._matcher, self._eos = matcher, lexicon.eos_token_ids
        self._mask_bytes = -(-lexicon.width // 32) * 4
        self._next = self._mask(matcher)

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        cause = first_line(self._matcher.get_error())
        return f"the grammar for structured output cannot be followed: {cause}"

    def _mask(self, matcher: Any) -> bytes:
        mask = b"" if matcher.is_error() else bytes(matcher.compute_bitmask())
        return (b"" if matcher.is_error() else mask[: self._mask_bytes]).ljust(
            self._mask_bytes, b"\0"
        )

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        masks, ahead = [self._next], None
        for token in drafts:
            if token in self._eos or not masks[-1][token // 8] >> token % 8 & 1:
                break
            ahead = ahead or self._matcher.deep_copy()  # No draft may leave a trace.
            ahead.consume_token(token)
            mask = self._mask(ahead)
            if ahead.is_error():
                break
            masks.append(mask)
        return masks

    def advance(self, token: int) -> None:
        if token not in self._eos:  # With ignore_eos, an EOS leaves the grammar where it was.
            self._matcher.consume_token(token)
            self._next = self._mask(self._matcher)


class Grammars:
    """Any thread may use it."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._tokenizer: Any = None
        self._lock = threading.Lock()
        self._tried = functools.lru_cache(128)(Trials(lexicon).compile)
        self._compiled = functools.lru_cache(8)(self._compile)

    def _tokens(self) -> Any:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = self.lexicon.tokenizer()
        return self._tokenizer

    def _compile(self, grammar: str) -> Any:
        import llguidance

        return llguidance.LLMatcher(self._tokens(), grammar, log_level=0)

    def is_marker(self, token: int) -> bool:
        """Whether a grammar can only name the token by its id, and never match it as text."""
        return bool(self._tokens().is_special_token(token))

    def check(self, grammar: str) -> None:
        """Raises a `ValueError` for a grammar that must not be given to `start`."""
        try:
            self._tried(grammar)
        except ValueError as error:
            raise ValueError(f"structured_outputs is not usable: {error}") from None

    def start(self, grammar: str, output: Sequence[int] = ()) -> GrammarConstraint:
        constraint = GrammarConstraint(self._compiled(grammar).deep_copy(), self.lexicon)
        for token in output:
            constraint.advance(token)
        return constraint
