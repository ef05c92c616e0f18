"""One choice of a response, built from one whole output or from many deltas."""

import dataclasses
import hashlib
import string
from collections.abc import Sequence
from typing import Any

from lockstep.api.openai import logprobs
from lockstep.api.openai.call import Call
from lockstep.api.outputs import CompletionOutput, Logprobs, RequestOutput
from lockstep.api.reading import CallPiece, Thought, structure_of
from lockstep.api.receipts import prompt_scores, write_receipt, write_scoring_receipt
from lockstep.scheduler.seeds import token_bytes

_ID_CHARACTERS = string.ascii_letters + string.digits


class Choice:
    def __init__(self, call: Call, prompt: int, sample: int) -> None:
        self._call, self._prompt, self._request = call, prompt, call.requests[prompt]
        self.index = prompt * self._request.params.n + sample
        self._started = False
        self._parts: list[CompletionOutput] = []  # kept only for a receipt

    def take(self, result: RequestOutput, output: CompletionOutput) -> dict[str, Any]:
        """The choice's fields for what is new in `output`."""
        call = self._call
        if call.only_echo:
            output = CompletionOutput(output.index, "", [], None, [], "length", seed=output.seed)
        fields: dict[str, Any] = {
            "index": self.index,
            "logprobs": None,
            "finish_reason": output.finish_reason,
        }
        fields |= self._content(result, output)
        if output.finish_reason:
            fields |= {"stop_reason": output.stop_reason, "seed": output.seed}
        if call.request.return_token_ids:
            fields["token_ids"] = output.token_ids
        if call.receipts:
            self._parts.append(output)
            if output.finish_reason:
                fields["receipt"] = self._receipt(result)
        self._started = True
        return fields

    def _content(self, result: RequestOutput, output: CompletionOutput) -> dict[str, Any]:
        raise NotImplementedError

    def _receipt(self, result: RequestOutput) -> dict[str, Any]:
        assert result.origin
        if self._call.only_echo:
            prompt, tables = result.prompt_token_ids, result.prompt_logprobs or []
            scores = prompt_scores(prompt, tables)
            seed = self._parts[-1].seed or 0
            return write_scoring_receipt(result.fingerprint, result.origin, prompt, seed, scores)
        parts = self._parts
        whole = dataclasses.replace(
            parts[-1],
            text="".join(part.text for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            token_logprobs=[score for part in parts for score in part.token_logprobs],
            logprobs=None,
        )
        return write_receipt(result.fingerprint, result.origin, result.prompt_token_ids, whole)


class TextChoice(Choice):
    _offset = 0

    def _offsets(self, tokens: Sequence[int], echo: str | None) -> list[int]:
        tokenizer, offsets = self._call.tokenizer, []
        for token in tokens:
            offsets.append(self._offset)
            if token in tokenizer.special_ids and (
                self._request.params.skip_special_tokens
                if echo is None
                else not echo.startswith(tokenizer.token_text(token), self._offset)
            ):
                continue
            # A character counts at its first byte.
            self._offset += sum(byte >> 6 != 2 for byte in tokenizer.token_bytes(token))
        return offsets

    def _content(self, result: RequestOutput, output: CompletionOutput) -> dict[str, Any]:
        call, first = self._call, not self._started
        echo = call.echoes[self._prompt] if call.echoes and first else None
        fields: dict[str, Any] = {"text": (echo or "") + output.text}
        if self._request.params.logprobs is not None:
            tokens, offsets = output.token_ids, []
            tables: Sequence[Logprobs | None] = output.logprobs or []
            if echo is not None:
                tokens = result.prompt_token_ids + tokens
                tables = logprobs.joined(result.prompt_logprobs or [], tables)
                offsets = self._offsets(result.prompt_token_ids, echo)
                self._offset = len(echo)
            offsets += self._offsets(output.token_ids, None)
            fields["logprobs"] = logprobs.completion_logprobs(call, tokens, tables, offsets)
        if first and call.request.return_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        asked = call.request.prompt_logprobs is not None or echo is None
        if first and asked and result.prompt_logprobs:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(result.prompt_logprobs)
        return fields


class ChatChoice(Choice):
    def __init__(self, call: Call, prompt: int, sample: int) -> None:
        super().__init__(call, prompt, sample)
        self._structure = structure_of(self._request.reading)

    def _call_id(self, seed: int | None, piece: CallPiece) -> str:
        key = f"{seed} {piece.position} {piece.name} ".encode() + token_bytes(self._request.prompt)
        text = "".join(_ID_CHARACTERS[byte % 62] for byte in hashlib.sha256(key).digest())
        return text[:9] if self._call.short_ids else f"call_{text[:24]}"

    def _tool_call(self, seed: int | None, piece: CallPiece) -> dict[str, Any]:
        call: dict[str, Any] = {"index": piece.position} if self._call.request.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": self._call_id(seed, piece), "type": "function", "function": function}

    def _content(self, result: RequestOutput, output: CompletionOutput) -> dict[str, Any]:
        call, end = self._call, output.finish_reason
        events = self._structure.push(output.text, end)
        reasoning = "".join(event.text for event in events if isinstance(event, Thought))
        text = "".join(event for event in events if isinstance(event, str))
        pieces = [event for event in events if isinstance(event, CallPiece)]
        fields: dict[str, Any] = {"finish_reason": end and self._structure.finish_reason(end)}

        message: dict[str, Any] = {"content": text} if text else {}
        if not call.request.stream:
            message = {"role": "assistant", "content": text or (None if pieces else "")}
        if reasoning and getattr(call.request, "include_reasoning", None) is not False:
            message["reasoning"] = reasoning
        if pieces:
            message["tool_calls"] = [self._tool_call(output.seed, piece) for piece in pieces]
        fields["delta" if call.request.stream else "message"] = message
        if (alternatives := self._request.sampling.logprobs) is not None:
            fields["logprobs"] = logprobs.chat_logprobs(
                call, output.token_ids, output.logprobs or (), alternatives
            )
        return fields
