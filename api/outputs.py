"""Results, shaped like vLLM's."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lockstep.api.identity import AnswerIdentity
from lockstep.api.reading import Reading
from lockstep.api.receipts import write_receipt
from lockstep.cluster.model import Identity
from lockstep.scheduler.messages import FailureCode, Sampling
from lockstep.scheduler.sampling_params import RequestOutputKind, SamplingParams


@dataclass(slots=True)
class Logprob:
    logprob: float  # exactly a float32
    rank: int | None = None
    decoded_token: str | None = None


Logprobs: TypeAlias = dict[int, Logprob]
"""The token at one position, then the best alternatives."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None = None  # "stop", "length", "error" or "abort"
    stop_reason: int | str | None = None
    seed: int | None = None  # a lone request with this seed gives this output
    token_logprobs: list[float] = field(default_factory=list)  # each token's, asked for or not
    lora_request: None = None
    # From the start of the first step that it was in, to its first token.
    prefill_seconds: float = field(default=0.0, repr=False, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, slots=True)
class Origin:
    """What an answer came from, besides its prompt. The seed is each output's own."""

    params: SamplingParams
    sampling: Sampling
    model: Identity
    identity: AnswerIdentity
    reading: Reading


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    seed: int | None = None
    fingerprint: str = ""
    error: str | None = None
    origin: Origin | None = field(default=None, repr=False)
    metrics: None = None
    lora_request: None = None
    identity: dict[str, Any] | None = None  # what reached it besides the fingerprint's model
    error_code: FailureCode | None = None  # if the engine took it, and then failed

    def __post_init__(self) -> None:
        if self.identity is None and self.origin:
            self.identity = self.origin.identity.as_dict()

    def receipt(self, index: int = 0) -> dict[str, Any]:
        """A record of the output with this `index`, ready for JSON, that `LLM.verify` can check.

        It needs the whole answer. One that failed, was aborted or is unfinished has no receipt.
        """
        if self.origin is None:
            raise ValueError(f"a request that was refused has no receipt: {self.error}")
        if self.origin.params.output_kind is RequestOutputKind.DELTA:
            raise ValueError("a receipt needs the whole answer, and output_kind DELTA gives pieces")
        for output in self.outputs:
            if output.index == index:
                return write_receipt(self.fingerprint, self.origin, self.prompt_token_ids, output)
        raise ValueError(f"this result has no output with the index {index!r}")


class FailedRequestsError(ValueError):
    """Some prompts of a batch failed. `results` has every prompt's result, in order."""

    def __init__(self, results: list[RequestOutput]) -> None:
        super().__init__(results)
        self.results = results

    def __str__(self) -> str:
        failed = [(at, r.error) for at, r in enumerate(self.results) if r.error]
        return (
            f"{len(failed)} of {len(self.results)} prompts failed; "
            f"the first is prompt {failed[0][0]}: {failed[0][1]}"
        )
