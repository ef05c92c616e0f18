"""Inside a helper: the masks of one grammar for all the answers that follow it.

Work is counted, never timed, and an answer's count must follow from its tokens alone. But
llguidance builds its lexer as it goes, and copies of a matcher share it, whatever `deep_copy`
suggests. So what an answer is charged would depend on other answers, and on wrong drafts.

Answers therefore share a lexer, and may draft, only while all that it has ever done is within half
of one token's limits: then none of them could have met a limit alone. After that each gets a lexer
of its own, which sees its tokens and nothing else. Only such a lexer can fail an answer.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import llguidance

from lockstep.cluster.grammar.messages import Ask, Lexicon, Masks, Round, prefill_of

_PAST_A_LIMIT = re.compile(r"too many (expressions|states|items)|fuel", re.IGNORECASE)
_QUOTED_LINE = re.compile(r"\s*(\d+ \||\^+$)")


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def too_much_work(most_work: int) -> str:
    return f"it needs more work than max_grammar_work, {most_work}, allows"


def reason(error: Exception) -> str:
    """llguidance's message without the grammar that it quotes. A regex's cause comes last."""
    text = str(error).partition("<state>")[0]
    first, *rest = [line for line in text.splitlines() if not _QUOTED_LINE.match(line)] or [""]
    cause = next((line[6:] for line in rest if line.startswith("error:")), "")
    return re.sub(r"^at \d+\(\d+\): (?=invalid regex|failed to)", "", first)[:300] + cause[:200]


class _Matcher:
    """One place in a grammar. A step that fails raises a `ValueError`."""

    def __init__(self, inner: Any, language: "Language") -> None:
        self._inner, self._language = inner, language
        self.mask = b""
        self.work = 0  # all that its lexer had done when it made that mask
        self.taken = 0  # of its answer's tokens

    def copy(self) -> "_Matcher":
        other = _Matcher(self._inner.deep_copy(), self._language)
        other.mask, other.work, other.taken = self.mask, self.work, self.taken
        return other

    def find_mask(self, most_work: int) -> None:
        language = self._language
        language.before_work()
        bits = bytearray(-(-language.tokenizer.vocab_size // 32) * 4)
        report = json.loads(self._inner.compute_mask_into(bits))
        self.work += sum(p["stats"]["lexer_cost"] for p in report["progress"] if "stats" in p)
        if self.work > most_work:
            raise ValueError("out of fuel")
        if report["stop"]:
            if self._inner.stop_reason() == "NoExtensionBias":
                raise ValueError("no token can continue it")
            for token in language.lexicon.eos_token_ids:
                bits[token // 8] |= 1 << token % 8
        size = language.lexicon.mask_bytes
        self.mask = bytes(bits[:size]).ljust(size, b"\0")

    def _is_complete(self) -> bool:
        return _allows(self.mask, self._language.lexicon.eos_token_ids[0])

    def _complete_within(self, token: int) -> list[bool]:
        """Whether the text could end before each of the token's bytes."""
        tokenizer, within = self._language.tokenizer, [self._is_complete()]
        raw = b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
        for end in range(1, len(raw)):
            ending = [*tokenizer.tokenize_bytes(raw[:end]), tokenizer.eos_token]
            within.append(self._inner.validate_tokens_raw(ending) == len(ending))
        return within

    def take(self, tokens: Sequence[int], most: int, complete: list[bytes] | None = None) -> None:
        """If given, `complete` gets an entry for each token, as `Update.complete` has."""
        for token in tokens:
            if not _allows(self.mask, token):
                raise ValueError(f"it does not allow the token {token} there")
            within = [] if complete is None else self._complete_within(token)
            self._inner.commit_token(token)
            self.find_mask(most)
            if complete is not None and len(complete) == self.taken:
                complete.append(bytes([*within, self._is_complete()]))
            self.taken += 1


class Language:
    """A grammar over a model's tokens. `before_work` is called before each compile and mask."""

    def __init__(
        self, grammar: str, lexicon: Lexicon, tokenizer: Any, before_work: Callable[[], None]
    ) -> None:
        self._grammar, self.lexicon = grammar, lexicon
        self.tokenizer, self.before_work = tokenizer, before_work
        self.size = 100 * len(grammar)  # once compiled, in the memory of a unit of work

    def start(self, share: int = 1) -> _Matcher:
        """A matcher with a new lexer, which has one part in `share` of a token's limits."""
        most = self.lexicon.most_work_for_a_token
        total = self.lexicon.most_work if share == 1 else most // share
        limits = llguidance.LLParserLimits(  # The ratios are those of llguidance's defaults.
            initial_lexer_fuel=most // 4,
            step_lexer_fuel=most // share,
            max_lexer_states=most // 16 // share,
            step_max_items=most // 80 // share,
            verbose_errors=False,
        )
        self.before_work()
        inner = llguidance.LLInterpreter(self.tokenizer, self._grammar, False, False, 0, limits)
        inner.start_without_prompt()
        matcher = _Matcher(inner, self)
        matcher.find_mask(total)
        if prefill := prefill_of(self._grammar):
            matcher.take(self.tokenizer.tokenize_str(prefill, parse_special=True), total)
        matcher.taken = 0
        return matcher

    def may_overlap(self) -> bool:
        """Whether it has a `oneOf` whose branches are not known to differ."""
        if self._grammar.count('"oneOf"') <= self._grammar.count('"discriminator"'):
            return False
        self.before_work()
        _, notes = llguidance.LLMatcher.validate_grammar_with_warnings(
            self._grammar, self.tokenizer
        )
        return any("falling back to anyOf" in note for note in notes)

    def explain(self, error: ValueError) -> str:
        cause = reason(error)
        if cause.startswith("invalid regex") or not _PAST_A_LIMIT.search(cause):
            return cause
        return too_much_work(self.lexicon.most_work)


@dataclass
class _Answer:
    tokens: list[int] = field(default_factory=list)
    complete: list[bytes] | None = None  # for each token, if it is wanted
    matcher: _Matcher | None = None
    alone: bool = False  # Its lexer is its own.
    work: int = 0  # what that lexer has done and its grammar's size, which stand for its memory


class Matchers:
    def __init__(self, language: Language) -> None:
        self._language, self._most = language, language.lexicon.most_work
        self._shared: _Matcher | None = None  # at the grammar's start
        self._answers: dict[int, _Answer] = {}

    def run(self, round: Round) -> list[Masks]:
        for number in round.dropped:
            self._answers.pop(number, None)
        for ask in round.asks:
            new = _Answer(complete=None if ask.complete_from is None else [])
            self._answers.setdefault(ask.answer, new).tokens += ask.tokens
        replies = [self._masks(ask) for ask in round.asks]
        for ask, reply in zip(round.asks, replies, strict=True):
            reply.complete = (self._answers[ask.answer].complete or [])[ask.complete_from :]
        return replies

    def _masks(self, ask: Ask) -> Masks:
        answer = self._answers[ask.answer]
        if not answer.alone:
            with suppress(ValueError):
                return Masks(self._on_shared_lexer(answer, ask.drafts), takes_drafts=True)
            self._shared = None  # Later answers get a new one.
            for other in self._answers.values():
                if not other.alone:
                    other.alone, other.matcher = True, None
        if not self._make_room(answer):
            return Masks()
        try:
            matcher = answer.matcher = answer.matcher or self._language.start()
            matcher.take(answer.tokens[matcher.taken :], self._most, answer.complete)
        except ValueError as error:
            answer.matcher, answer.work = None, 0
            return Masks(error=self._language.explain(error))
        answer.work = matcher.work + self._language.size
        return Masks([matcher.mask])

    def _on_shared_lexer(self, answer: _Answer, drafts: Sequence[int]) -> list[bytes]:
        half = self._language.lexicon.most_work_for_a_token // 2
        self._shared = self._shared or self._language.start(share=2)
        matcher = answer.matcher = answer.matcher or self._shared.copy()
        matcher.take(answer.tokens[matcher.taken :], half, answer.complete)
        masks, ahead = [matcher.mask], None
        for token in drafts:
            if not _allows(masks[-1], token):
                break
            ahead = ahead or matcher.copy()
            ahead.take([token], half)
            masks.append(ahead.mask)
        return masks

    def _make_room(self, asking: _Answer) -> bool:
        """The lexers together hold no more than one answer's limit, however large `n` is.

        Younger answers give theirs up and wait, to build them again later. The oldest always fits.
        """
        held, fits = 0, False
        for _, answer in sorted(self._answers.items()):
            oldest, held = not held, held + (answer.work or self._language.size) * answer.alone
            if held > self._most and answer.alone and not oldest:
                answer.matcher = None
            elif answer is asking:
                fits = True
        return fits
