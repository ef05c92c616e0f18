"""An answer as a list of items: reasoning, text and calls, in the order that they came."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lockstep.api.openai import Call
from lockstep.api.openai.choices import ChatChoice
from lockstep.api.openai.errors import check_result
from lockstep.api.outputs import CompletionOutput, RequestOutput
from lockstep.api.protocols.protocol import Json
from lockstep.api.reading.events import CallPiece, Event, Thought, text_of


@dataclass
class Item:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # This and the next are a call's.
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """A call's is its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["start", "more", "end"]
    item: Item
    text: str = ""


class Reply(ChatChoice):
    """A whole answer and a streamed one go through it alike."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, 0, 0)
        self.items: list[Item] = []
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self.prompt_tokens, self.cached_tokens = len(self._request.prompt), 0
        self.tokens = self.reasoning_tokens = 0
        self._token_ids: list[int] = []
        self._changes: list[Change] = []
        identity = self._request.identity
        self.extras: Json = {"identity": identity and identity.as_dict(), "seed": call.seed}
        """Lockstep's own fields of the response."""

    def advance(self, result: RequestOutput) -> list[Change]:
        check_result(result)
        self.extras["system_fingerprint"] = result.fingerprint
        self.cached_tokens = result.num_cached_tokens
        [output] = result.outputs
        self.tokens += len(output.token_ids)
        self._token_ids += output.token_ids
        fields = self.take(result, output)
        if self.finish_reason:
            self._changes += [Change("end", item) for item in self.items[-1:]]
            self.stop_string = own if isinstance(own := output.stop_reason, str) else None
            self.extras |= {name: fields[name] for name in ("receipt",) if name in fields}
            if self._call.request.return_token_ids:
                ids = {"prompt_token_ids": self._request.prompt, "token_ids": self._token_ids}
                self.extras |= ids
            self._count_reasoning()
        changes, self._changes = self._changes, []
        return changes

    def _count_reasoning(self) -> None:
        """The tokens that its text takes by itself, so that streaming cannot change the count."""
        texts = (item.text for item in self.items if item.kind == "reasoning")
        counted = sum(len(self._call.tokenizer.encode(text)) for text in texts)
        self.reasoning_tokens = min(counted, self.tokens)

    def _content(self, result: RequestOutput, output: CompletionOutput) -> Json:
        end = output.finish_reason
        for event in self._structure.push(output.text, end):
            self._changes += self._add(event, output.seed)
        self.finish_reason = end and self._structure.finish_reason(end)
        return {}

    def _add(self, event: Event, seed: int | None) -> Iterator[Change]:
        new = Item(len(self.items), "reasoning" if isinstance(event, Thought) else "text")
        if isinstance(event, CallPiece):
            new.kind, new.name = "call", event.name or ""
            new.call_id = self._call_id(seed, event) if event.name else ""
        if new.name or not self.items or self.items[-1].kind != new.kind:
            yield from (Change("end", item) for item in self.items[-1:])
            self.items.append(new)
            yield Change("start", new)
        if text := text_of(event):
            self.items[-1].pieces.append(text)
            yield Change("more", self.items[-1], text)
