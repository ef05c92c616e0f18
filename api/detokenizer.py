"""Turns an answer's tokens into text as they come, and finds its stop string."""

import codecs
from collections.abc import Sequence

from lockstep.api.tokenizer import Tokenizer
from lockstep.scheduler.sampling_params import SamplingParams

_Utf8 = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Each token costs the same however long the answer is.

    A character is released when its last byte arrives; one that is never completed is left out.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._stops, self._keep_stop = params.stop or (), params.include_stop_str_in_output
        self._utf8 = _Utf8(errors="replace")
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))  # It may end mid-way.
        self._held = ""  # what could still become a stop string
        self.stopped_by: str | None = None

    def push(self, token: int, may_stop: bool) -> str:
        """The text that is now certain."""
        if token in self._skipped:
            return ""
        old, text = (
            len(self._held),
            self._held + self._utf8.decode(self._tokenizer.token_bytes(token)),
        )
        if not self._stops:
            return text
        ends = [
            (at + len(stop), order, stop)
            for order, stop in enumerate(self._stops if may_stop else ())
            if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if ends:
            end, _, self.stopped_by = min(ends)
            self._held = ""
            return text[: end if self._keep_stop else end - len(self.stopped_by)]
        certain = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
