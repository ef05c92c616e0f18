"""What one request may cost as a whole: its prompts, samples, tokens, logprobs and lists together.

What is certain is counted before it starts. The rest is counted as it is generated, since most
answers end long before `max_tokens`. Only totals count, so whether a request fits never varies.
"""

from typing import Any

from lockstep.api.config.server_settings import ServerSettings
from lockstep.api.openai import ApiError, Call
from lockstep.api.outputs import RequestOutput
from lockstep.api.request.inputs import Prepared
from lockstep.scheduler.sharing import list_items

# Roughly what the server holds for each, in the engine and on the way to the client.
_TOKEN_BYTES, _LOGPROB_BYTES = 150, 40


def check_answers(answers: int, settings: ServerSettings) -> None:
    if answers > (most := settings.max_queue_length):
        raise ApiError(f"this asks for {answers} answers, and max_queue_length is {most}", "n")


def check_body(body: Any, settings: ServerSettings) -> None:
    """Refuses what can be counted before the tokenizer does any work."""
    match body:
        case {"tokens": list(ids)} if len(ids) > (most := settings.max_detokenize_tokens):
            message = f"tokens has {len(ids)} ids, and max_detokenize_tokens is {most}"
            raise ApiError(message, "tokens", code="request_too_large")
        case {"prompt": [str() | list(), *_] as prompts, "n": int(n)}:
            if len(prompts) <= settings.max_prompts and n <= settings.max_n:
                check_answers(len(prompts) * n, settings)


def _least_tokens(request: Prepared, streamed: bool) -> int:
    """A stream that cannot stop by itself is usually ended by its reader."""
    sampling = request.sampling
    may_stop = request.params.stop or sampling.stop_token_ids or sampling.grammar or streamed
    if sampling.ignore_eos and not may_stop:
        return sampling.max_tokens
    return 1 if sampling.grammar else max(sampling.min_tokens, 1)


def _per_position(alternatives: int | None) -> int:
    return 0 if alternatives is None else alternatives + 1


class Budget:
    def __init__(self, call: Call, settings: ServerSettings) -> None:
        """Raises an `ApiError` that names the limit, if the call cannot fit."""
        self._settings = settings
        first = call.requests[0]  # The others differ only in their prompts and lengths.
        n, sampling = first.params.n, first.sampling
        self.answers = n * len(call.requests)
        check_answers(self.answers, settings)
        items = list_items(sampling)
        if self.answers * items > (most := settings.max_request_list_items):
            raise ApiError(
                f"this asks for {self.answers} answers, each with {items} token ids in logit_bias, "
                f"allowed_token_ids, stop_token_ids and bad_words, and max_request_list_items is "
                f"{most} for them all",
                code="request_too_large",
            )
        self.logprobs_per_token = _per_position(sampling.logprobs)
        self._tokens = prompts = sum(len(request.prompt) for request in call.requests)
        # Each choice of a completion repeats its echo and prompt logprobs, and each receipt all.
        self._logprobs = prompts * _per_position(sampling.prompt_logprobs) * (1 if call.chat else n)
        self._tokens += n * prompts + self.answers * items if call.receipts else 0
        self._tokens += (n - 1) * prompts if call.echoes else 0
        echoed = call.echoes or call.request.return_token_ids or call.receipts
        self.repeated = self._logprobs + (n * prompts + self.answers * items if echoed else 0)
        """About how many values of the response do not come from generated tokens."""
        least = n * sum(_least_tokens(each, bool(call.request.stream)) for each in call.requests)
        if error := self._excess(least):
            raise error
        self.generated = 0

    def _excess(self, generated: int) -> ApiError | None:
        for count, what, limit in (
            (self._tokens + generated, "tokens", "max_request_tokens"),
            (
                self._logprobs + generated * self.logprobs_per_token,
                "logprobs",
                "max_request_logprobs",
            ),
        ):
            if count > (most := getattr(self._settings, limit)):
                return ApiError(
                    f"this request's prompts and {self.answers} answers have more {what} than "
                    f"{limit}, which is {most}; split it into several",
                    code="request_too_large",
                )
        return None

    def spend(self, result: RequestOutput) -> ApiError | None:
        """Counts a delta, and gives the error if it is one too many."""
        self.generated += sum(len(output.token_ids) for output in result.outputs)
        return self._excess(self.generated)

    @property
    def held_bytes(self) -> int:
        logprobs = self._logprobs + self.generated * self.logprobs_per_token
        return (self._tokens + self.generated) * _TOKEN_BYTES + logprobs * _LOGPROB_BYTES
