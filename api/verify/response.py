"""Checks that a response says what its receipt, by now found right, says."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from lockstep.api.openai import Call, CompletionRequest, logprobs
from lockstep.api.outputs import CompletionOutput, Logprobs, RequestOutput
from lockstep.api.protocols.messages.response import input_of
from lockstep.api.reading import read_message, readings_of_version_1
from lockstep.api.request.inputs import Prepared
from lockstep.api.text.long_text import last_tokens
from lockstep.api.text.tokenizer import Tokenizer
from lockstep.api.verify.claims import Claim
from lockstep.api.verify.replay import text_finding
from lockstep.api.verify.verdict import Finding, first_difference

_STATUSES = "completed", "incomplete"  # of the Responses API


class _Function(Struct, frozen=True):
    name: str
    arguments: str


class _ToolCall(Struct):
    function: _Function


class _Message(Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Scored(Struct):
    token: str | None
    logprob: float | None
    top_logprobs: "list[_Scored] | None" = None


class _Logprobs(Struct):
    """A chat has `content`, and a completion the others."""

    content: list[_Scored] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

    def positions(self) -> list[_Scored]:
        tops = self.top_logprobs or [None] * len(self.tokens or ())
        return (self.content or []) + [
            _Scored(token, logprob, [_Scored(*pair) for pair in (top or {}).items()])
            for token, logprob, top in zip(
                self.tokens or (), self.token_logprobs or (), tops, strict=True
            )
        ]


class _Ranked(Struct):
    logprob: float


class _Choice(Struct):
    index: int | None = None
    text: str | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    seed: int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[int, _Ranked] | None] | None = None


class Shown:
    """What a response shows of one answer. A field that it leaves out is not held against it."""

    def __init__(self, claim: Claim, answer_length: int) -> None:
        self._response, self._place = claim.response, claim.index
        beside = {
            name: claim.response.get(name) for name in ("prompt_token_ids", "prompt_logprobs")
        }
        try:
            self._choice = choice = msgspec.convert(
                beside | {**claim.choice}, _Choice, str_keys=True
            )
            self._scored = choice.logprobs.positions() if choice.logprobs else []
        except (ValueError, RecursionError) as error:
            raise Finding("wrong", f"the choice is malformed: {str(error)!r:.200}") from None
        # How many alternatives the prefill must give.
        self.logprobs = max((len(s.top_logprobs or ()) for s in self._scored), default=None)
        counts = [len(table or ()) for table in choice.prompt_logprobs or ()]
        self._echoes_logprobs = len(self._scored) > answer_length
        counts += [self.logprobs or 0] if self._echoes_logprobs else []
        self.prompt_logprobs = max(counts, default=None)

    def judge(self, request: Prepared, result: RequestOutput, tokenizer: Tokenizer) -> None:
        choice, [drawn] = self._choice, result.outputs
        if choice.token_ids is not None and choice.token_ids != drawn.token_ids:
            at = first_difference(choice.token_ids, drawn.token_ids)
            raise Finding("wrong", "the response's token_ids are not its receipt's", at)
        finish_reason = drawn.finish_reason
        if choice.message is not None:
            finish_reason = self._judge_message(choice.message, request, drawn, tokenizer)
        if choice.text is not None or choice.message is None:
            self._judge_text(choice.text or "", request, drawn, tokenizer)
        for name, shown, true in (
            *self._totals(len(request.prompt)),
            ("prompt_token_ids", choice.prompt_token_ids, request.prompt),
            ("system_fingerprint", self._response.get("system_fingerprint"), result.fingerprint),
            ("seed", _unsigned(choice.seed), drawn.seed),
            ("status", self._response.get("status"), _STATUSES[finish_reason == "length"]),
            ("finish_reason", choice.finish_reason, finish_reason),
        ):
            if shown is not None and shown != true:
                raise Finding("wrong", f"the response's {name} does not agree with its receipt")
        self._judge_place(drawn.seed or 0)
        self._judge_logprobs(result, tokenizer)

    def _judge_place(self, seed: int) -> None:
        """Sample `i` has the response's seed plus `i`, so one cannot stand in for another."""
        first, choices, place = self._response.get("seed"), self._response["choices"], self._place
        if type(first) is not int or (len(choices) == 1 and self._choice.index):
            return  # It is a choice that was taken out of its response.
        if self._choice.index not in (None, place):
            raise Finding("wrong", f"its index is {self._choice.index}, and it is choice {place}")
        allowed = {place}
        if self._choice.message is None and (samples := self._samples_of_a_prompt()):
            # Equal prompts go on counting, unless the request gave the seed.
            prompts = [each["receipt"]["prompt_token_ids"] for each in choices[: place + 1]]
            allowed = {place % samples, prompts[:-1].count(prompts[-1])}
        elif self._choice.message is None and place:
            return
        if (seed - first) % (1 << 64) not in allowed:
            reason = "the response's seed does not agree with its receipt"
            raise Finding(
                "wrong",
                reason + f": sample {min(allowed)} has that seed plus {min(allowed)}" * bool(place),
            )

    def _samples_of_a_prompt(self) -> int | None:
        """A completion's usage counts each prompt once."""
        try:
            tokens = sum(len(c["receipt"]["prompt_token_ids"]) for c in self._response["choices"])
            samples, rest = divmod(tokens, self._response["usage"]["prompt_tokens"])
        except (KeyError, TypeError, ZeroDivisionError):
            return None
        if rest or samples < 1:
            raise Finding("wrong", "the response's usage does not agree with its receipt")
        return int(samples)

    def _totals(self, prompt_length: int) -> Iterator[tuple[str, Any, Any]]:
        usage, choices = self._response.get("usage"), self._response["choices"]
        if not isinstance(usage, Mapping):
            return
        if len(choices) == 1 or self._choice.message is not None:
            yield "usage", usage.get("prompt_tokens"), prompt_length
        try:
            generated = sum(len(choice["receipt"]["token_ids"]) for choice in choices)
        except (KeyError, TypeError):
            return  # That choice gets a verdict of its own.
        yield "usage", usage.get("completion_tokens"), generated

    def _judge_text(
        self, text: str, request: Prepared, drawn: CompletionOutput, tokenizer: Tokenizer
    ) -> None:
        if text == drawn.text:
            return
        if text.endswith(drawn.text) and _is_prompt(
            text.removesuffix(drawn.text), request.prompt, tokenizer
        ):
            return
        raise text_finding(text, drawn.text, request, drawn.token_ids, tokenizer)

    def _judge_message(
        self, message: _Message, request: Prepared, drawn: CompletionOutput, tokenizer: Tokenizer
    ) -> str:
        """Gives the message's finish reason."""
        content, functions = message.content or "", [c.function for c in message.tool_calls or ()]
        calls, readings = [(f.name, f.arguments) for f in functions], [request.reading]
        if request.reading.rules == 1:
            end = b"".join(map(tokenizer.token_bytes, request.prompt[-32:]))
            readings = list(readings_of_version_1(end.decode(errors="replace")))
        for reading in readings:
            true = read_message(reading, drawn.text, drawn.finish_reason or "stop")
            if self._response.get("parsed_arguments"):
                parsed = [(name, json.dumps(input_of(text))) for name, text in true.calls]
                true = true._replace(calls=parsed)
            same_reasoning = message.reasoning in (None, true.reasoning)
            if same_reasoning and (content, calls) == (true.content, true.calls):
                return true.finish_reason
        if calls or message.reasoning:
            raise Finding("wrong", "its content, reasoning and tool calls are not its tokens' text")
        raise text_finding(content, drawn.text, request, drawn.token_ids, tokenizer)

    def _judge_logprobs(self, result: RequestOutput, tokenizer: Tokenizer) -> None:
        [drawn], of_prompt = result.outputs, result.prompt_logprobs or []
        if (claimed := self._choice.prompt_logprobs) is not None:
            agrees = len(claimed) == len(of_prompt) and all(
                true and token in true and true[token].logprob == entry.logprob
                for shown, true in zip(claimed, of_prompt, strict=True)
                for token, entry in (shown or {}).items()
            )
            if not agrees:
                raise Finding("wrong", "the response's prompt_logprobs are not the model's")
        if not self._scored:
            return
        tokens, echoed = drawn.token_ids, len(of_prompt) if self._echoes_logprobs else 0
        tables = [*of_prompt[:echoed], *(drawn.logprobs or ())]
        tokens = result.prompt_token_ids[:echoed] + tokens
        if len(self._scored) != len(tokens):
            raise Finding("wrong", "the response's logprobs are not one for each token")
        call = _labeller(tokenizer, (self._scored[-1].token or "").startswith("token_id:"))
        for at, (shown, token, table) in enumerate(zip(self._scored, tokens, tables, strict=True)):
            if not _agrees(shown, token, table, call):
                position = at - echoed if at >= echoed else None
                raise Finding("wrong", "the response's logprobs are not the model's", position)


def _unsigned(seed: object) -> object:
    return seed % (1 << 64) if isinstance(seed, int) else seed


def _is_prompt(echo: str, prompt: list[int], tokenizer: Tokenizer) -> bool:
    # Decoding comes first, since a prompt of version 1 may have been tokenised in another way.
    after_bos = prompt[1:] if prompt[0] == tokenizer.hf.bos_token_id else prompt
    if echo in (tokenizer.hf.decode(prompt), tokenizer.hf.decode(after_bos)):
        return True
    try:
        most = len(prompt) + 1
        return any(last_tokens(tokenizer, echo, bos, most, most) == prompt for bos in (True, False))
    except ValueError:
        return False


def _labeller(tokenizer: Tokenizer, as_ids: bool) -> Call:
    return Call(
        request=CompletionRequest(prompt=""),
        requests=[],
        model="",
        seed=0,
        tokenizer=tokenizer,
        receipts=False,
        tokens_as_ids=as_ids,
    )


def _agrees(shown: _Scored, token: int, table: Logprobs | None, call: Call) -> bool:
    if table is None:  # A prompt's first token.
        return shown.logprob is None and not shown.top_logprobs
    [true] = logprobs.chat_logprobs(call, [token], [table], len(table))["content"]
    alternatives = {(entry["token"], entry["logprob"]) for entry in true["top_logprobs"]}
    return (shown.token, shown.logprob) == (true["token"], true["logprob"]) and all(
        (entry.token, entry.logprob) in alternatives for entry in shown.top_logprobs or ()
    )
