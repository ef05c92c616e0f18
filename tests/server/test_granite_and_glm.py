"""What Granite's lists and GLM's tags need beyond the tests that all parsers share."""

import json

import jsonschema
import pytest

from lockstep.api.openai import ApiError
from lockstep.api.openai.tools.argument_types import argument_types
from tests.server.scripted import (
    CITY,
    OPENED,
    OSLO,
    THINKING,
    TOOLS,
    Said,
    closed,
    json_format,
    prefilled,
    prepare,
    respond,
    say,
    tool,
    written,
)

GLM = {"tools": "glm45", "reasoning": "glm45"}
WEATHER, TIME = ["weather", OSLO], ["time", "{}"]
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
ORDER = closed(zip=TEXT, n=WHOLE, tags={"type": "array", "items": TEXT}) | {"required": ["zip"]}
ONLY_TIME = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("time")]}}


def forcing(schema):
    return {"tools": [tool("f", schema)], "tool_choice": tool("f")}


@pytest.mark.parametrize("parser", ["granite", "glm45", "qwen3_coder", "gemma4"])
def test_a_required_or_named_call_is_in_the_models_own_form(reference, parser):
    script, required = written(parser, WEATHER, TIME), TOOLS | {"tool_choice": "required"}
    said = say(reference, script, required | json_format(TEXT), tools=parser)
    assert said == Said("", "", [WEATHER, TIME], "tool_calls")
    named = say(reference, script, TOOLS | {"tool_choice": tool("weather")}, tools=parser)
    assert named == Said("", "", [WEATHER], "tool_calls")
    cut = say(reference, script, required | {"max_tokens": 1}, tools=parser)
    assert cut == Said(finish_reason="length")
    at = script.index("slo")
    assert say(reference, script[at:], required | prefilled(script[:at]), tools=parser) == said


@pytest.mark.parametrize("start", ["", "\n", "<tool_call>", "So. <tool_call> ", "<|tool_call|>"])
def test_each_start_of_granites_list_is_read_and_is_held_to_the_allowed_tools(reference, start):
    def calls(call, body):
        script = written("granite", call).replace("<|tool_call|>", start)
        return say(reference, script, TOOLS | body, tools="granite").calls

    assert calls(WEATHER, {"stop": ["[", '"']}) == [WEATHER]
    assert calls(TIME, {"tool_choice": ONLY_TIME}) == [TIME]
    assert calls(WEATHER, {"tool_choice": ONLY_TIME})[0][0] == "time"


def test_beside_a_format_a_list_with_no_marker_is_content(reference):
    text = written("granite", TIME).removeprefix("<|tool_call|>")
    body = TOOLS | json_format({"type": "array"})
    assert say(reference, text, body, tools="granite") == Said("", text)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("given", [{"zip": "123", "n": 123, "tags": ["<"]}, {"zip": '"a"\n</'}])
def test_glms_values_are_typed_with_and_without_a_grammar(reference, choice, given):
    call, body = ["f", json.dumps(given)], {"tools": [tool("f", ORDER)], "tool_choice": choice}
    said = say(reference, "\n<think>hm</think>\n" + written("glm45", call), THINKING | body, **GLM)
    assert said == Said("hm", "", [call], "tool_calls")


@pytest.mark.parametrize(
    ("schema", "script", "arguments"),
    [
        (closed(a=TEXT | {"maxLength": 2}), '<arg_key>a</arg_key><arg_value>"12"', {"a": "12"}),
        (closed(a={"enum": ["1", 1]}), '<arg_key>a</arg_key><arg_value>"1"', {"a": "1"}),
        (closed(a={"enum": ["1"]}), "<arg_key>a</arg_key><arg_value>1", {"a": "1"}),
        (closed(a={"type": "array", "items": {"$ref": "#"}}), '{"a": []}', {"a": []}),
        (closed(**{"<": WHOLE}), '\n{"<": 1}', {"<": 1}),
        ({"additionalProperties": WHOLE}, '{"b": 1}', {"b": 1}),
        (closed(a=WHOLE | {"minimum": 2, "maximum": 1}) | {"required": []}, "{}", {}),
    ],
)
def test_what_glms_tags_cannot_enforce_is_written_as_json(reference, schema, script, arguments):
    script = f"<tool_call>f{script}{'</arg_value>' * ('<arg_key>' in script)}</tool_call>"
    said = say(reference, script, forcing(schema), **GLM)
    assert said == Said("", "", [["f", json.dumps(arguments)]], "tool_calls")


@pytest.mark.parametrize("parser", ["granite", "glm45", "qwen3_coder", "gemma4"])
def test_whatever_a_forced_call_says_fits_its_schema(reference, parser):
    code = TEXT | {"pattern": "^[0-9]{2}$"}
    schema = CITY | closed(**CITY["properties"], code=code, sure={"type": "boolean"})
    schema["required"] = ["code"]
    for seed in range(4):
        said = say(reference, None, forcing(schema) | {"seed": seed}, tools=parser)
        assert (said.content, said.finish_reason) == ("", "tool_calls")
        jsonschema.validate(json.loads(said.calls[0][1]), schema)


def test_types_are_found_through_references_and_branches():
    properties = {
        "optional": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
        "listed": {"type": ["integer", "string"]},
        "fixed": {"const": True},
        "loop": {"$ref": "#/$defs/loop"},
        "broken": {"type": [{}], "enum": 3, "anyOf": [7], "$ref": 1},
        "any": True,
    }
    definitions = {"word": {"enum": ["1"]}, "loop": {"allOf": [{"$ref": "#/$defs/loop"}, WHOLE]}}
    schema = {"allOf": [{"properties": properties}, {"$ref": "#/allOf/1"}], "$defs": definitions}
    assert argument_types(schema) == {
        "optional": "null string",
        "listed": "integer string",
        "fixed": "boolean",
        "loop": "integer",
    }


def test_tools_that_glms_parser_cannot_read_or_record_are_refused(reference):
    with pytest.raises(ApiError, match="cannot read calls of the tool 'a<b'"):
        prepare(reference, {"tools": [tool("a<b")]}, **GLM)
    with pytest.raises(ApiError, match="limit is 262144"):
        prepare(reference, {"tools": [tool("f", closed(**{"a" * 300_000: TEXT}))]}, **GLM)


def test_a_call_ends_glms_reasoning(reference):
    script = "a <tool END" + written("glm45", WEATHER) + " b END c"
    said = say(reference, script, OPENED | TOOLS | {"stop": "END"}, **GLM)
    assert said == Said("a <tool END", " b", [WEATHER], "tool_calls")
    assert say(reference, script, OPENED | TOOLS, tools="glm45").calls == []


def test_a_stop_may_take_glms_closing_tag(reference):
    for call in (WEATHER, TIME):
        said = say(reference, written("glm45", call, TIME), TOOLS | {"stop": "</tool_call>"}, **GLM)
        assert said == Said("", "", [call], "tool_calls")


@pytest.mark.parametrize("parser", ["granite", "glm45", "qwen3_coder", "gemma4"])
def test_verify_reads_the_calls_as_the_receipt_says(reference, parser):
    def status():
        return reference.verify(json.loads(json.dumps(response)))[0].status

    body = forcing(closed(a={"enum": ["1"]})) | {"receipt": True}
    response = respond(reference, None, body, tools=parser)
    function = response["choices"][0]["message"]["tool_calls"][0]["function"]
    assert (json.loads(function["arguments"]), status()) == ({"a": "1"}, "verified")
    function["arguments"] = function["arguments"].replace('"1"', "1")
    assert status() == "wrong"
