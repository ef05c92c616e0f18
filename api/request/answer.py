"""Builds a request's outputs from the updates that reach the engine."""

import functools
from dataclasses import replace
from typing import Any

from lockstep.api.outputs import CompletionOutput, Logprob, Logprobs, Origin, RequestOutput
from lockstep.api.reading.detokenizer import Detokenizer
from lockstep.api.reading.stops import engine_stops
from lockstep.api.receipts import write_receipt
from lockstep.api.request.flat_logprobs import FlatLogprobs, no_logprobs
from lockstep.api.request.inputs import Prepared
from lockstep.api.text.tokenizer import Tokenizer
from lockstep.cluster.model import Identity
from lockstep.scheduler.messages import FailureCode, Score, Update
from lockstep.scheduler.sampling_params import RequestOutputKind

_shared_set = functools.lru_cache(8)(frozenset[int])  # The prompts of one call have one list.


class Sample:
    """One of a request's `n` answers."""

    __slots__ = (
        "detokenizer",
        "error",
        "error_code",
        "finish_reason",
        "id",
        "logprobs",
        "pieces",
        "prefill_seconds",
        "scores",
        "seed",
        "sent",
        "sources",
        "stop_reason",
        "tokens",
        "total",
    )

    def __init__(self, id: int, seed: int, flat_logprobs: bool = False) -> None:
        self.id, self.seed = id, seed
        self.tokens: list[int] = []
        self.scores: list[float] = []  # each token's logprob, asked for or not
        self.pieces: list[str] = []  # one for each token
        self.logprobs: list[Logprobs] = no_logprobs(flat_logprobs)
        self.total = self.prefill_seconds = 0.0
        self.sources: list[tuple[int, tuple[int, str]]] = []  # each with its first token's index
        self.detokenizer: Detokenizer | None = None
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self.error_code: FailureCode | None = None
        self.sent = 0  # tokens given out as deltas, and one more once the end has been


class Answer:
    def __init__(
        self,
        name: str,
        request: Prepared,
        samples: list[Sample],
        tokenizer: Tokenizer,
        fingerprint: str,
        origin: Origin,
    ) -> None:
        self.name, self.request, self.samples = name, request, samples
        self._tokenizer, self._fingerprint, self._origin = tokenizer, fingerprint, origin
        self._prompt_logprobs: list[Logprobs | None] | None = None
        if request.sampling.prompt_logprobs is not None:
            self._prompt_logprobs = no_logprobs(request.params.flat_logprobs)
            self._prompt_logprobs.append(None)
        self.engine_stops = engine_stops(
            request.params, request.reading, bool(request.sampling.grammar)
        )
        self._stop_tokens = _shared_set(
            request.sampling.stop_token_ids if self.engine_stops else ()
        )
        self._final_only = request.params.output_kind is RequestOutputKind.FINAL_ONLY
        self._prompt_sent = False
        self._cached_tokens: int | None = None
        self._unfinished = len(samples)
        self._index_of = {sample: index for index, sample in enumerate(samples)}
        self._advanced: set[int] = set()  # since the last output
        self._failed: Sample | None = None  # the first, by index

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    def move_to(self, fingerprint: str, model: Identity) -> None:
        """The weights were updated before it began."""
        self._fingerprint, self._origin = fingerprint, replace(self._origin, model=model)

    def receipt(self, sample: Sample) -> dict[str, Any]:
        output = self._completion(self._index_of[sample], sample, 0)
        return write_receipt(self._fingerprint, self._origin, self.request.prompt, output)

    def _record(self, tables: Any, score: Score) -> None:
        text = self._tokenizer.token_text if self.request.params.detokenize else lambda _: None
        if isinstance(tables, FlatLogprobs):
            tables.add(score, text)
            return
        entries = {score.token: Logprob(score.logprob, score.rank, text(score.token))}
        for rank, (token, logprob) in enumerate(score.alternatives, 1):
            entries.setdefault(token, Logprob(logprob, rank, text(token)))
        tables.append(entries)

    def take(self, sample: Sample, update: Update) -> None:
        """Tokens past a stop string are dropped, so how many a step brings changes nothing."""
        self._advanced.add(index := self._index_of[sample])
        if not sample.tokens:
            sample.prefill_seconds = update.prefill_seconds
        if update.source and (not sample.sources or sample.sources[-1][1] != update.source):
            sample.sources.append((len(sample.tokens), update.source))
        if index == 0 and not sample.tokens:
            if self._cached_tokens is None:
                self._cached_tokens = update.cached_tokens
            if self._prompt_logprobs is not None:
                for score in update.prompt_scores:
                    self._record(self._prompt_logprobs, score)
        for at, score in enumerate(update.scores):
            ends = update.finish_reason == "stop" and score is update.scores[-1]
            self._append(sample, score, ends, update.complete[at] if update.complete else b"")
            if sample.detokenizer and sample.detokenizer.stopped_by is not None:
                self.finish(sample, "stop")
                return
        if update.finish_reason:
            sample.error, sample.error_code = update.error, update.code
            if sample.error and not (self._failed and self._index_of[self._failed] < index):
                self._failed = sample
            self.finish(sample, update.finish_reason)

    def _append(self, sample: Sample, score: Score, ends: bool, complete: bytes) -> None:
        params, token = self.request.params, score.token
        sample.tokens.append(token)
        sample.scores.append(score.logprob)
        if params.logprobs is not None:
            self._record(sample.logprobs, score)
            sample.total += score.logprob
        if ends and (params.ignore_eos or token != self._tokenizer.hf.eos_token_id):
            sample.stop_reason = token
        piece = ""
        if (params.detokenize or self._stop_tokens) and (
            params.include_stop_str_in_output or not ends
        ):
            detokenizer = sample.detokenizer = sample.detokenizer or self._detokenizer()
            if not (ends and token in detokenizer.skipped):
                piece = detokenizer.push(token, len(sample.tokens) > params.min_tokens, complete)
        sample.pieces.append(piece if params.detokenize else "")

    def _detokenizer(self) -> Detokenizer:
        request, has_grammar = self.request, bool(self.request.sampling.grammar)
        given = request.params, request.prompt, request.reading, self._stop_tokens, has_grammar
        return Detokenizer(self._tokenizer, *given)

    def finish(self, sample: Sample, reason: str) -> None:
        if detokenizer := sample.detokenizer:
            rest = detokenizer.finish(whole=reason == "stop")
            sample.pieces.append(rest if self.request.params.detokenize else "")
            if detokenizer.stopped_by is not None:
                sample.stop_reason, reason = detokenizer.stopped_by, "stop"
        sample.finish_reason, sample.detokenizer = reason, None
        self._unfinished -= 1
        self._advanced.add(self._index_of[sample])

    def _completion(self, index: int, sample: Sample, start: int) -> CompletionOutput:
        asked = self.request.params.logprobs is not None
        return CompletionOutput(
            index,
            "".join(sample.pieces[start:]),
            sample.tokens[start:],
            sample.total if asked else None,
            sample.logprobs[start:] if asked else None,
            sample.finish_reason,
            sample.stop_reason,
            sample.seed,
            sample.scores[start:],
            prefill_seconds=sample.prefill_seconds,
        )

    def output(self) -> RequestOutput | None:
        """What the request's `output_kind` calls for now, if anything."""
        if self._final_only and self._unfinished:
            return None
        kind, first = self.request.params.output_kind, self.samples[0]
        prompt_logprobs = self._prompt_logprobs
        if prompt_logprobs and not (first.tokens or first.finish_reason):
            return None  # They go out whole, with the first tokens.
        completions, advanced, self._advanced = [], sorted(self._advanced), set()
        for index in advanced if kind is RequestOutputKind.DELTA else range(len(self.samples)):
            sample = self.samples[index]
            if kind is not RequestOutputKind.DELTA:
                completions.append(self._completion(index, sample, 0))
            elif sample.sent < (reached := len(sample.tokens) + bool(sample.finish_reason)):
                completions.append(self._completion(index, sample, sample.sent))
                sample.sent = reached
        if kind is RequestOutputKind.DELTA:
            prompt_logprobs, self._prompt_sent = (
                None if self._prompt_sent else prompt_logprobs,
                True,
            )
        if not completions:
            return None
        return RequestOutput(
            self.name,
            self.request.text,
            self.request.prompt,
            prompt_logprobs,
            completions,
            self.finished,
            self._cached_tokens or 0,
            first.seed,
            self._fingerprint,
            self._failed.error if self._failed else None,
            self._origin,
            error_code=self._failed.error_code if self._failed else None,
        )
