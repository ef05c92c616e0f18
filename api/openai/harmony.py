"""gpt-oss's chat format on the way in: what its template needs, and grammars over its channels."""

from collections.abc import Sequence
from typing import Any

from lockstep.api.engine import LLMEngine
from lockstep.api.openai.tools.rules import Signature, any_of, grammar, literal, tag, text_up_to
from lockstep.api.reading.tags import CHANNEL, CONSTRAIN, END, MESSAGE, START
from lockstep.api.request.structured import lark_of
from lockstep.api.text.chat import text_of
from lockstep.scheduler.constraint import StructuredOutputsParams

_INSTRUCTING = "system", "developer"


def _of_assistant(message: Any, results: dict[Any, Any]) -> list[Any]:
    """The template writes one call in a message, and gives the next result that call's name."""
    thought = (
        message.get("reasoning") or message.get("reasoning_content") or message.get("thinking")
    )
    text = text_of(message.get("content"))
    if not (calls := message.get("tool_calls")):
        return [{"role": "assistant", "content": text}]
    turns, before = [], "\n".join(map(str, filter(None, (thought, text))))
    for nth, call in enumerate(calls):
        turns.append({"role": "assistant", "thinking": before * (nth == 0), "tool_calls": [call]})
        turns += filter(None, [results.pop(call.get("id"), None)])
    return turns


def fitted(messages: list[Any], tools: list[Any] | None) -> tuple[list[Any], list[Any] | None]:
    """So that the model's own template drops nothing. It reads only a first system message."""
    instructions = [text_of(m.get("content")) for m in messages if m["role"] in _INSTRUCTING]
    turns = [{"role": "system", "content": "\n\n".join(instructions)}] * bool(instructions)
    placed: set[int] = set()
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            end = at + 1
            while end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            results = {m.get("tool_call_id"): m for m in reversed(messages[at + 1 : end])}
            turns += (own := _of_assistant(message, results))
            placed.update(map(id, own))
        elif message["role"] not in _INSTRUCTING and id(message) not in placed:
            turns.append(message)
    blank = {"description": "", "parameters": {}}
    functions = ({k: v for k, v in t["function"].items() if v is not None} for t in tools or ())
    return turns, tools and [{"type": "function", "function": blank | own} for own in functions]


def in_channels(
    content: StructuredOutputsParams | None,
    calls: Sequence[Signature],
    must_call: bool,
    engine: LLMEngine,
) -> StructuredOutputsParams:
    """Free reasoning, and then one of the calls, or the content: any text if it has no format."""
    start, channel, message, json = (tag(t, engine) for t in (START, CHANNEL, MESSAGE, CONSTRAIN))
    endings = ["final"] * (not must_call) + ["call"] * bool(calls)
    reasoning = f'{channel} "analysis" {message} thought {start} "assistant"'
    rules = [
        f"start: ({reasoning})* ({' | '.join(endings)})",
        *text_up_to("thought", "(?s:.*)", [END], engine),
        f'kind: (" " {json}? "json")? {message}',
    ]
    if not must_call:
        answer = lark_of(content) if content else "/(?s:.*)/"
        rules += [f'final: {channel} "final" kind answer', f"answer: {answer}"]
    for nth, (name, arguments) in enumerate(calls):
        header = literal(f"commentary to=functions.{name}")
        rules += [
            f"call_{nth}: {channel} {header} kind args_{nth}",
            f"args_{nth}: {lark_of(arguments)}",
        ]
    return grammar(*rules, *[any_of("call", len(calls))] * bool(calls))
