"""What a request's format, tools and prompt ask of the answer: one grammar, and one reading."""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from lockstep.api.engine import LLMEngine
from lockstep.api.openai import harmony
from lockstep.api.openai.blame import blaming
from lockstep.api.openai.call import Options
from lockstep.api.openai.errors import ApiError
from lockstep.api.openai.requests import ChatRequest, GenerationRequest
from lockstep.api.openai.tools import call_grammars
from lockstep.api.openai.tools.tagged import free_types
from lockstep.api.openai.tools.use import signatures, tool_use
from lockstep.api.reading import Reading, end_of_prompt
from lockstep.api.reading.rules import ThoughtFormat
from lockstep.api.reading.tags import FORMATS, THOUGHTS
from lockstep.api.request.structured import (
    LONGEST_PREFILL,
    continuing,
    enforceable,
    grammar_of,
    loosened,
)
from lockstep.api.text.chat import text_of
from lockstep.scheduler.constraint import StructuredOutputsParams


class Constraints(NamedTuple):
    wanted: StructuredOutputsParams | None = None
    field: str = "structured_outputs"  # the request's, to blame if that is not usable
    reading: Reading = Reading()


def _as_far_as_possible(schema: dict[str, Any], engine: LLMEngine) -> StructuredOutputsParams:
    wanted = StructuredOutputsParams(json=enforceable(schema, strict=False))
    return loosened(wanted) if engine.preparer.grammars.fault(grammar_of(wanted)) else wanted


def asked_format(request: GenerationRequest, engine: LLMEngine) -> Constraints:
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
        return Constraints()
    *others, field = asked
    if others:
        raise ApiError(f"give only one of {others[0]} and {field}", field)
    try:
        wanted = StructuredOutputsParams.from_mapping(asked[field])
        if format and format.json_schema and format.json_schema.strict is False:
            schema = wanted.json if field == "response_format" else None
            wanted = _as_far_as_possible(schema, engine) if isinstance(schema, dict) else wanted
    except ValueError as error:
        raise ApiError(str(error), field) from None
    return Constraints(wanted, field)


def _is_json(wanted: StructuredOutputsParams) -> bool:
    return wanted.json is not None or bool(wanted.json_object)


def _with_tools(
    asked: Constraints, request: ChatRequest, engine: LLMEngine, options: Options
) -> Constraints:
    if (use := tool_use(request, options)) is None:
        return asked
    parser, trials = options.call_format, engine.preparer.grammars
    with blaming("tools", structured_outputs="tools"):
        if use.forced and not (parser and FORMATS[parser].forced_as_written):
            wanted = call_grammars.forced_calls(signatures(use, trials), use.several)
            return Constraints(wanted, "tools", Reading(tools="forced", parallel=use.several))
        assert parser
        format, content = FORMATS[parser], None if use.forced else asked.wanted
        # A regex, choice or grammar describes the whole answer, with any calls that it may have.
        either = bool(content and _is_json(content))
        names = tuple(f.name for f in use.functions) if either or use.restricted else None
        types = free_types(use.functions, parser) if format.tagged else ()
        reading = Reading(tools=parser, parallel=use.several, names=names, either=either)
        if not (use.forced or either or (use.restricted and not content)):
            return asked._replace(reading=replace(reading, types=types))
        allowed = signatures(use, trials)
    rules, types = call_grammars.call_rules(allowed, format, use.several, content, engine)
    if use.forced:
        wanted = call_grammars.required_calls(rules, format, engine)
        reading = replace(reading, required=True)
    else:
        wanted = call_grammars.optional_calls(rules, format, content, engine)
    return Constraints(wanted, asked.field if either else "tools", replace(reading, types=types))


def _in_harmony(
    asked: Constraints, request: ChatRequest, prefill: str, engine: LLMEngine, options: Options
) -> Constraints:
    use, grammars, wanted = tool_use(request, options), engine.preparer.grammars, asked.wanted
    reading = Reading(thinking="may start", thoughts="harmony")
    if request.continue_final_message:
        if use and use.forced:
            raise ApiError("gpt-oss cannot call a tool within a final message", "tool_choice")
        rest = wanted and prefill and continuing(wanted, prefill, grammars)
        return Constraints(rest or wanted, asked.field, replace(reading, thinking=None))
    if use:
        if unreadable := [f.name for f in use.functions if re.search(r"[\s<]", f.name)]:
            message = (
                f"gpt-oss cannot call the tool {unreadable[0]!r:.80}: its name has a blank or <"
            )
            raise ApiError(message, "tools")
        names = tuple(f.name for f in use.functions) if use.restricted else None
        reading = replace(reading, tools="harmony", parallel=use.several, names=names)
    if not (wanted or (use and (use.forced or use.restricted))):
        return Constraints(None, asked.field, reading)
    with blaming("tools", structured_outputs="tools"):
        calls = signatures(use, grammars) if use else []
    whole = harmony.in_channels(wanted, calls, bool(use and use.forced), engine)
    return Constraints(whole, asked.field if wanted else "tools", reading)


def chat_constraints(
    request: ChatRequest, prompt: str, engine: LLMEngine, options: Options
) -> Constraints:
    asked = asked_format(request, engine)
    continued = ""
    if request.continue_final_message:
        continued = text_of(request.messages[-1].model_dump()["content"])
    if options.harmony:
        with blaming("messages", structured_outputs=asked.field):
            return _in_harmony(asked, request, continued, engine, options)
    thoughts: ThoughtFormat = "gemma4" if options.reasoning_parser == "gemma4" else "think"
    tags = THOUGHTS[thoughts]
    thinking, prefill = end_of_prompt(prompt, continued, tags if options.reasoning_parser else None)
    with blaming("messages", structured_outputs=asked.field):
        wanted, field, reading = _with_tools(asked, request, engine, options)
    own = asked.wanted if wanted is asked.wanted and wanted and not _is_json(wanted) else None
    spells_tag, glm = tags.closer in str(own), options.reasoning_parser == "glm45"
    if options.reasoning_parser == "deepseek_r1" and thinking == "may start" and not prefill:
        thinking = "may have started" if not wanted or spells_tag else thinking
    with blaming("messages", structured_outputs=field):
        if wanted and prefill and (rest := continuing(wanted, prefill, engine.preparer.grammars)):
            wanted, thinking = rest, None
        elif wanted:  # The format starts here, after whatever the message has so far.
            prefill = ""
            if thinking:
                wanted = call_grammars.after_reasoning(wanted, thinking, tags, engine, glm)
    # JSON may start with blank space, and a regex or a choice may not.
    gap = call_grammars.GAP if own and thinking and not spells_tag else 0
    if len(prefill) > LONGEST_PREFILL:  # Only a call that is still open matters.
        prefill = f"...{prefill[-LONGEST_PREFILL:]}"
    prefill = prefill if reading.tools else ""
    abrupt = glm or reading.tools in ("qwen3_coder", "gemma4")
    if abrupt and thinking and reading.tools and not wanted:  # A grammar waits for the closing tag.
        reading = replace(reading, call_ends_thinking=True)
    reading = replace(reading, thinking=thinking, thoughts=thoughts, prefill=prefill, gap=gap)
    return Constraints(wanted, field, reading)
