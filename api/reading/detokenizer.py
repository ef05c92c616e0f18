"""Turns an answer's tokens into text as they come, up to where it stops."""

import codecs
import functools
from collections.abc import Container, Sequence

from lockstep.api.reading import Reading
from lockstep.api.reading.stops import Stop, Stops
from lockstep.api.reading.tags import tags_of
from lockstep.api.text.tokenizer import Tokenizer
from lockstep.scheduler.sampling_params import SamplingParams

_Utf8 = codecs.getincrementaldecoder("utf-8")
_PLAIN = Reading()


@functools.lru_cache(8)
def _all_but(tags: tuple[str, ...], tokenizer: Tokenizer) -> frozenset[int]:
    return tokenizer.special_ids.difference(*map(tokenizer.encode, tags))


class Detokenizer:
    """Each token costs the same however long the answer is.

    A character is released when its last byte arrives; one that is never completed is left out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        prompt: Sequence[int],
        reading: Reading = _PLAIN,
        stop_tokens: Container[int] = (),
        has_grammar: bool = False,
    ) -> None:
        """`stop_tokens` are those that the driver does not stop at."""
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self.skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if reading.only_markers:
            self.skipped = _all_but(tags_of(reading), tokenizer)
        self._utf8 = _Utf8(errors="replace")
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))  # It may end mid-way.
        self._stops: Stops | None = None
        if params.stop or stop_tokens:
            self._stops = Stops(tokenizer, params, reading, stop_tokens, has_grammar)
        self._held, self._released = "", 0  # what a stop could still take, and its offset
        self._hidden: set[int] = set()  # the offsets of skipped tokens, which only stops see
        self.stopped_by: str | int | None = None

    def push(self, token: int, may_stop: bool, complete: bytes = b"") -> str:
        """The text that is now certain. `complete` is the token's entry in `Update.complete`."""
        stops, hidden = self._stops, token in self.skipped
        if hidden and not (stops and (token in stops.named or token in self._stop_tokens)):
            return ""
        raw, utf8 = self._tokenizer.token_bytes(token), _Utf8("replace") if hidden else self._utf8
        if stops is None:
            return utf8.decode(raw)
        text = ""
        if stops.complete is None:
            text = utf8.decode(raw)
        else:
            if len(complete) != len(raw) + 1:  # A grammar takes a special token as a whole.
                complete = complete[:1].ljust(len(raw), b"\0") + (complete[-1:] or b"\0")
            for at in range(len(raw) + 1):
                if complete[at]:
                    stops.complete.add(stops.length + len(text))
                text += utf8.decode(raw[at : at + 1])
        if hidden:
            self._hidden.update(range(stops.length, stops.length + len(text)))
        self._held += text
        stop = stops.push(token, text, may_stop, hidden)
        return self._end_at(stop, stops) if stop else self._release(stops.certain)

    def _release(self, end: int) -> str:
        start, self._released = self._released, end
        text, self._held = self._held[: end - start], self._held[end - start :]
        if self._hidden:
            return "".join(c for at, c in enumerate(text, start) if at not in self._hidden)
        return text

    def _end_at(self, stop: Stop, stops: Stops) -> str:
        if isinstance(stop.reason, str):  # A stop string that is kept is kept whole.
            self._hidden.difference_update(range(stop.start, stop.end))
        text, self._held = self._release(stops.cut(stop)), ""
        self.stopped_by, self._stops = stop.reason, None
        return text

    def finish(self, whole: bool = True) -> str:
        """The rest of the text. The end of a `whole` answer may yet set `stopped_by`."""
        if whole and self._stops and (stop := self._stops.finish()):
            return self._end_at(stop, self._stops)
        return self._release(self._released + len(self._held))
