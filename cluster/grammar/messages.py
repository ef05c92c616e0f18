"""What passes between a helper and the process that owns it."""

import json
from typing import Any, Literal

from msgspec import Struct

from lockstep.scheduler.constraint import USUAL_GRAMMAR_WORK

_PREFILL = "# The prompt has its start: "


def with_prefill(grammar: str, prefill: str) -> str:
    """A grammar that has read `prefill` already. As part of its text, receipts record that too."""
    return f"{_PREFILL}{json.dumps(prefill, ensure_ascii=False)}\n{grammar}"


def prefill_of(grammar: str) -> str:
    first_line = grammar.partition("\n")[0]
    return str(json.loads(first_line[len(_PREFILL) :])) if first_line.startswith(_PREFILL) else ""


class Lexicon(Struct, frozen=True):
    """What a grammar needs to know of the tokens, and how much work it may do on them."""

    tokenizer_json: str
    width: int  # of the logits
    eos_token_ids: tuple[int, ...]
    most_work: int = USUAL_GRAMMAR_WORK  # for one answer, in llguidance's units of lexer fuel

    @property
    def most_work_for_a_token(self) -> int:
        return self.most_work // 16

    @property
    def mask_bytes(self) -> int:
        return -(-self.width // 32) * 4

    def tokenizer(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(self.tokenizer_json, eos_token=list(self.eos_token_ids))


class Job(Struct):
    """A helper's first message. It answers "try" and "translate" with a `Result`, and then ends."""

    kind: Literal["try", "translate", "follow"]
    grammar: str


class Result(Struct):
    text: str = ""
    error: str | None = None
    may_overlap: bool = False  # A oneOf is enforced as anyOf.


class Ask(Struct, array_like=True):
    answer: int  # A lower number is an older answer.
    tokens: list[int]  # those that the helper has not been told of
    drafts: list[int]
    complete_from: int | None = None  # the first token for which `Masks.complete` is wanted


class Round(Struct, array_like=True):
    """The reply is a `Masks` for each `Ask`."""

    dropped: list[int]  # answers to forget first
    asks: list[Ask]


class Masks(Struct, array_like=True):
    """With neither masks nor an error, the answer must wait for memory and ask again."""

    masks: list[bytes] = []  # for the next token, and for the one after each of some drafts
    error: str | None = None
    takes_drafts: bool = False
    complete: list[bytes] = []  # as `Update.complete`
