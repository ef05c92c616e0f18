"""What a request's format and tools ask of the answer, as one grammar."""

import json
from collections.abc import Sequence
from typing import Any

from lockstep.api.engine import LLMEngine
from lockstep.api.openai import reasoning
from lockstep.api.openai.call import Options
from lockstep.api.openai.errors import ApiError
from lockstep.api.openai.requests import ChatRequest, Function, GenerationRequest, NamedTool
from lockstep.api.openai.tool_calls import FORCED, FORMATS, ToolUse
from lockstep.api.structured import lark_of
from lockstep.scheduler.constraint import StructuredOutputsParams


def asked_format(request: GenerationRequest) -> tuple[str, StructuredOutputsParams] | None:
    """The field that constrains the answer, if one does, and to what."""
    asked: dict[str, dict[str, Any]] = {}
    if (format := request.response_format) and format.type == "json_object":
        asked["response_format"] = {"json_object": True}
    elif format and format.type == "json_schema":
        if format.json_schema is None or format.json_schema.schema_ is None:
            raise ApiError("response_format needs json_schema.schema", "response_format")
        asked["response_format"] = {"json": format.json_schema.schema_}
    if request.structured_outputs:
        asked["structured_outputs"] = request.structured_outputs
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(request, f"guided_{kind}")) is not None:
            asked[f"guided_{kind}"] = {kind: value}
    if not asked:
        return None
    *others, field = asked
    if others:
        raise ApiError(f"give only one of {others[0]} and {field}", field)
    try:
        return field, StructuredOutputsParams.from_mapping(asked[field])
    except ValueError as error:
        raise ApiError(str(error), field) from None


def _calls_grammar(functions: Sequence[Function], several: bool) -> StructuredOutputsParams:
    """Each schema is a grammar of its own, so that its references stay within it."""
    rules = [
        'start: call ("\\n" call)*' if several else "start: call",
        "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
    ]
    for index, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
        schema = (function.parameters or {"additionalProperties": False}) | {"type": "object"}
        rules.append(f'call_{index}: {json.dumps(head, ensure_ascii=False)} args_{index} "}}"')
        rules.append(f"args_{index}: {lark_of(StructuredOutputsParams(json=schema))}")
    return StructuredOutputsParams(grammar="\n".join(rules))


def tool_use(
    request: ChatRequest, options: Options
) -> tuple[ToolUse | None, StructuredOutputsParams | None]:
    """How to read calls from the answer, and the grammar that forces them."""
    functions = [tool.function for tool in request.tools or ()]
    choice, parallel = request.tool_choice or "auto", request.parallel_tool_calls is not False
    if choice == "none" or (choice == "auto" and not functions):
        return None, None
    if not functions:
        raise ApiError("tool_choice asks for a call, and there are no tools", "tool_choice")
    format = FORMATS[options.tool_call_parser] if options.tool_call_parser else None
    if choice == "auto":
        if not (format and options.enable_auto_tool_choice):
            raise ApiError(
                'tool_choice "auto" needs --enable-auto-tool-choice and --tool-call-parser',
                "tool_choice",
            )
        return ToolUse(format, parallel, format.short_ids), None
    if isinstance(choice, NamedTool):
        name, parallel = choice.function.name, False
        if not (functions := [function for function in functions if function.name == name][:1]):
            raise ApiError(f"tool_choice names {name!r:.80}, which is not a tool", "tool_choice")
    try:
        grammar = _calls_grammar(functions, parallel)
    except ValueError as error:
        raise ApiError(str(error), "tools") from None
    return ToolUse(FORCED, parallel, bool(format and format.short_ids)), grammar


def after_reasoning(
    wanted: StructuredOutputsParams, thinking: reasoning.Thinking, engine: LLMEngine
) -> StructuredOutputsParams:
    """Leaves the reasoning free, and constrains what follows it."""

    def token(marker: str) -> str | None:
        ids = engine.text.encode(marker)
        whole = len(ids) == 1 and engine.preparer.grammars.is_marker(ids[0])
        return f"<[{ids[0]}]>" if whole else None

    opener = token(reasoning.OPEN) or json.dumps(reasoning.OPEN)
    thought = f"thought[lazy]: /(?s:.*)/ {json.dumps(reasoning.CLOSE)}"
    if closer := token(reasoning.CLOSE):
        thought = f"thought: /(?s:.*)/ {closer}"
    first = "thought gap" if thinking == "started" else f"({opener} thought gap)?"
    rules = [f"start: {first} answer", thought, "gap: /\\n{0,2}/", f"answer: {lark_of(wanted)}"]
    return StructuredOutputsParams(grammar="\n".join(rules))
