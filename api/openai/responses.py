"""A whole response, or the chunks of a stream."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from lockstep.api.openai.call import Call
from lockstep.api.openai.choices import ChatChoice, Choice, TextChoice
from lockstep.api.openai.errors import ApiError, check_result
from lockstep.api.openai.logprobs import prompt_logprobs
from lockstep.api.outputs import Logprobs, RequestOutput


class _Response:
    def __init__(self, call: Call, id: str, created: int, cached_tokens: bool) -> None:
        self._call, self._counts_cached = call, cached_tokens
        chat = "chat.completion.chunk" if call.request.stream else "chat.completion"
        self._head = {
            "id": id,
            "object": chat if call.chat else "text_completion",
            "created": created,
            "model": call.model,
            "system_fingerprint": None,
            "identity": (identity := call.requests[0].identity) and identity.as_dict(),
            "seed": call.seed,
        }
        self._choices: dict[tuple[int, int], Choice] = {}
        self._prompt_logprobs: dict[int, list[Logprobs | None]] = {}
        self._prompt_tokens = sum(len(request.prompt) for request in call.requests)
        self._generated, self._cached = 0, [0] * len(call.requests)

    def _take(self, prompt: int, result: RequestOutput) -> Iterator[dict[str, Any]]:
        check_result(result)
        # The weights may have been updated since the call was read.
        self._head["system_fingerprint"] = result.fingerprint
        self._cached[prompt] = result.num_cached_tokens
        if result.prompt_logprobs:
            self._prompt_logprobs[prompt] = result.prompt_logprobs
        elif prompt in self._prompt_logprobs:  # A sample that starts late needs them too.
            result = dataclasses.replace(result, prompt_logprobs=self._prompt_logprobs[prompt])
        for output in result.outputs:
            if (key := (prompt, output.index)) not in self._choices:
                self._choices[key] = (ChatChoice if self._call.chat else TextChoice)(
                    self._call, *key
                )
            self._generated += 0 if self._call.only_echo else len(output.token_ids)
            yield self._choices[key].take(result, output)

    def _of_prompt(self, result: RequestOutput) -> dict[str, Any]:
        """A chat has these beside its choices, and a completion within each."""
        fields: dict[str, Any] = {}
        if self._call.chat and self._call.request.return_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        if self._call.chat and result.prompt_logprobs:
            fields["prompt_logprobs"] = prompt_logprobs(result.prompt_logprobs)
        return fields

    def _usage(self) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
        }
        if self._counts_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(self._cached)}
        return usage

    def whole(self, results: Sequence[RequestOutput]) -> dict[str, Any]:
        choices = [choice for each in enumerate(results) for choice in self._take(*each)]
        rest = {"choices": choices, "usage": self._usage(), **self._of_prompt(results[0])}
        return self._head | rest


def response_body(
    call: Call, results: Sequence[RequestOutput], id: str, created: int, cached_tokens: bool = True
) -> dict[str, Any]:
    """Plain JSON data. A result that failed or was aborted raises an `ApiError`."""
    return _Response(call, id, created, cached_tokens).whole(results)


class Chunker(_Response):
    """Makes a stream's chunks, each with one choice, from the engine's deltas."""

    def __init__(self, call: Call, id: str, created: int) -> None:
        super().__init__(call, id, created, cached_tokens=True)
        options = call.request.stream_options
        self._with_usage = bool(options and options.include_usage)
        self._always_usage = self._with_usage and bool(options and options.continuous_usage_stats)
        self._introduced: set[int] = set()

    def _chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        chunk = self._head | {"choices": [choice]}
        if self._with_usage:
            chunk["usage"] = self._usage() if self._always_usage else None
        return chunk

    def chunks(self, prompt: int, result: RequestOutput) -> Iterator[dict[str, Any]]:
        """For an output of `call.requests[prompt]`. One that failed raises an `ApiError`."""
        for choice in self._take(prompt, result):
            if self._call.chat and choice["index"] not in self._introduced:
                role = {"index": choice["index"], "delta": {"role": "assistant", "content": ""}}
                chunk = self._chunk(role | {"logprobs": None, "finish_reason": None})
                yield chunk if self._introduced else chunk | self._of_prompt(result)
                self._introduced.add(choice["index"])
            if any(value for name, value in choice.items() if name != "index"):
                yield self._chunk(choice)

    def last(self) -> Iterator[dict[str, Any]]:
        if self._with_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def failure(self, error: ApiError) -> dict[str, Any]:
        return error.body()
