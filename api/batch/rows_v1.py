"""Writes a row in format 1, for a job that began in it.

Such a row has no identity, and receipts of version 1. An answer that the rules of version 1 would
not have given keeps its receipt of version 2, since no other would verify.
"""

from collections.abc import Sequence
from typing import Any

from lockstep.api.openai import Call
from lockstep.api.outputs import CompletionOutput, RequestOutput
from lockstep.api.reading import VERSION_1, read_message, readings_of_version_1
from lockstep.api.reading.detokenizer import Detokenizer
from lockstep.api.receipts import in_version_1
from lockstep.api.request.inputs import Prepared
from lockstep.api.text.tokenizer import Tokenizer


def _ends_alike(request: Prepared, output: CompletionOutput, tokenizer: Tokenizer) -> bool:
    """Whether version 1 would have stopped these tokens where they stop, with this text."""
    params, sampling = request.params, request.sampling
    enders = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else sampling.eos_token_ids)}
    detokenizer = Detokenizer(tokenizer, params, request.prompt, VERSION_1)
    text, stopped = "", False
    for count, token in enumerate(output.token_ids, 1):
        may_stop = count > sampling.min_tokens
        if stopped or (token in enders and not may_stop):
            return False
        if params.include_stop_str_in_output or token not in enders:
            text += detokenizer.push(token, may_stop)
        stopped = token in enders or detokenizer.stopped_by is not None
    return (text + detokenizer.finish(), stopped) == (output.text, output.finish_reason == "stop")


def _splits_alike(request: Prepared, output: CompletionOutput, tokenizer: Tokenizer) -> bool:
    prompt_end = b"".join(map(tokenizer.token_bytes, request.prompt[-32:])).decode(errors="replace")
    answer = output.text, output.finish_reason or "stop"
    message = read_message(request.reading, *answer)
    return any(read_message(then, *answer) == message for then in readings_of_version_1(prompt_end))


def to_format_1(body: dict[str, Any], call: Call, results: Sequence[RequestOutput]) -> None:
    del body["identity"]
    answers = [
        (request, output, call.tokenizer)
        for request, result in zip(call.requests, results, strict=True)
        for output in result.outputs
    ]
    for choice, answer in zip(body["choices"], answers, strict=True):
        if (
            "receipt" in choice
            and not call.only_echo
            and _ends_alike(*answer)
            and _splits_alike(*answer)
        ):
            choice["receipt"] = in_version_1(choice["receipt"])
