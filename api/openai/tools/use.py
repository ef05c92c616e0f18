"""Which tools a request lets the model call, and what their arguments must fit."""

import bisect
import json
from collections.abc import Sequence
from typing import NamedTuple

from lockstep.api.openai.call import Options
from lockstep.api.openai.errors import ApiError
from lockstep.api.openai.requests import AllowedTools, ChatRequest, Function, NamedTool
from lockstep.api.openai.tools.call_grammars import forced_calls
from lockstep.api.openai.tools.rules import Signature
from lockstep.api.request.structured import LARGEST_GRAMMAR, enforceable, grammar_of, loosened
from lockstep.cluster.grammar import Trials
from lockstep.scheduler.constraint import StructuredOutputsParams

_ONLY_ANNOTATIONS = {"type", "properties", "required", "title", "description", "$schema"}
_NO_ARGUMENTS = StructuredOutputsParams(json={"const": {}}, disable_any_whitespace=True)
_ANY_OBJECT = StructuredOutputsParams(json={"type": "object"})
_MOST_LOOSENED = 16


class ToolUse(NamedTuple):
    functions: list[Function]
    forced: bool
    several: bool
    restricted: bool  # The model sees other tools too, and may not call them.


def _named(names: Sequence[str], functions: list[Function]) -> list[Function]:
    known = {function.name: function for function in reversed(functions)}
    if unknown := [name for name in names if name not in known]:
        raise ApiError(f"tool_choice names {unknown[0]!r:.80}, which is not a tool", "tool_choice")
    return [known[name] for name in dict.fromkeys(names)]


def tool_use(request: ChatRequest, options: Options) -> ToolUse | None:
    functions = offered = [tool.function for tool in request.tools or ()]
    choice, several = request.tool_choice or "auto", request.parallel_tool_calls is not False
    if isinstance(choice, AllowedTools):
        functions = _named([tool.function.name for tool in choice.allowed_tools.tools], offered)
        choice = choice.allowed_tools.mode
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise ApiError("tool_choice asks for a call, and there are no tools", "tool_choice")
    if choice == "auto" and not options.enable_auto_tool_choice:
        raise ApiError(
            'tool_choice "auto" needs --enable-auto-tool-choice and --tool-call-parser',
            "tool_choice",
        )
    if isinstance(choice, NamedTool):
        functions, several = _named([choice.function.name], offered), False
    return ToolUse(functions, choice != "auto", several, len(functions) < len(offered))


def _refusal(function: Function, cause: object) -> ApiError:
    message = f"the parameters of the tool {function.name!r:.80} are not usable: {cause}"
    return ApiError(message, "tools")


def _signature(function: Function, strict: bool, forced: bool) -> Signature:
    schema = (function.parameters or {"additionalProperties": False}) | {"type": "object"}
    no_properties = schema.get("properties") == {} and not schema.get("required")
    others = {key for key, value in schema.items() if value is not False}  # additionalProperties
    if no_properties and others <= _ONLY_ANNOTATIONS:
        return Signature(function.name, _NO_ARGUMENTS)
    try:
        return Signature(function.name, StructuredOutputsParams(json=enforceable(schema, strict)))
    except ValueError as error:
        if strict or forced:
            raise _refusal(function, error) from None
        return Signature(function.name, _ANY_OBJECT)


def signatures(use: ToolUse, trials: Trials) -> list[Signature]:
    """Unless `strict` says otherwise, a forced call's schema is enforced whole, or refused."""
    size = len(json.dumps([function.parameters for function in use.functions], ensure_ascii=False))
    if size > LARGEST_GRAMMAR // 2 and not (use.forced or any(f.strict for f in use.functions)):
        return [Signature(function.name, _ANY_OBJECT) for function in use.functions]
    if size > LARGEST_GRAMMAR:
        message = (
            f"the tools' parameters have {size} characters, and the limit is {LARGEST_GRAMMAR}"
        )
        raise ApiError(message, "tools")
    strict = [use.forced if f.strict is None else f.strict for f in use.functions]
    found = [_signature(f, own, use.forced) for f, own in zip(use.functions, strict, strict=True)]

    def fault(count: int) -> str | None:
        return trials.fault(grammar_of(forced_calls(found[:count], use.several)))

    for loosenings_left in reversed(range(_MOST_LOOSENED)):
        if not (loosenings_left or use.forced):  # There are too many to try one by one.
            found = [
                signature if own else Signature(signature.name, _ANY_OBJECT)
                for signature, own in zip(found, strict, strict=True)
            ]
        if fault(len(found)) is None:
            break
        at = bisect.bisect_left(range(1, len(found)), True, key=lambda count: bool(fault(count)))
        name, arguments = found[at]
        looser = loosened(arguments)
        if strict[at] or (looser == arguments and use.forced):
            raise _refusal(use.functions[at], fault(at + 1))
        found[at] = Signature(name, _ANY_OBJECT if looser == arguments else looser)
    return found
