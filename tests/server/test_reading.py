"""Where reasoning, calls, stops, formats and prefilled messages meet."""

import json

import pytest

from lockstep.api.openai import ApiError, response_body
from tests.server.scripted import (
    CITY,
    GO,
    OPENED,
    OSLO,
    PARSERS,
    THINKING,
    TOOLS,
    Said,
    closed,
    json_format,
    prefilled,
    prepare,
    respond,
    run,
    say,
    tool,
    written,
)

WEATHER, TIME = ["weather", OSLO], ["time", "{}"]
COUNT = closed(n={"type": "integer"})
NEWLINE, BRACE = 201, 95


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
    }


@pytest.mark.parametrize(
    ("script", "body", "said"),
    [
        ("<think>a END b</think>c END d", THINKING | {"stop": "END"}, Said("a END b", "c ")),
        ("a END b</think>c", OPENED | {"stop": "END"}, Said("a END b", "c")),
        ("\n<think>a\n</think>\n\nb\nc", THINKING | {"stop": "\n"}, Said("a\n", "\n\nb")),
        ("a\n</think>\n\nb\nc", OPENED | {"stop_token_ids": [NEWLINE]}, Said("a\n", "\n\nb")),
        ("\nb", THINKING | {"stop": "\n"}, Said()),
        ("aE</think>ND", OPENED | {"stop": "END"}, Said("aE", "ND")),
        ("a</think>b", OPENED | {"stop": "</think>"}, Said("a")),
        ("a END b", OPENED | {"stop": "END", "max_tokens": 6}, Said("a END ", "", [], "length")),
        ("<think>a</think>b", OPENED, Said("a", "b")),
    ],
)
def test_stops_apply_to_the_content(reference, script, body, said):
    assert say(reference, script, body) == said


@pytest.mark.parametrize(
    ("script", "body", "said"),
    [
        ("hm</think>so", {}, Said("hm", "so")),
        ("<think>hm</think>so", {}, Said("hm", "so")),
        ("no tags", {}, Said("", "no tags")),
        ("a;b</think>c;d", {"stop": ";"}, Said("a;b", "c")),
        ("a;b", {"stop": ";"}, Said("", "a")),
        ("hm</think>" + written("hermes", TIME), TOOLS, Said("hm", "", [TIME], "tool_calls")),
        ('"</think>"', json_format({"type": "string"}), None),
    ],
)
def test_deepseek_need_not_open_its_reasoning(reference, script, body, said):
    answer = say(reference, script, THINKING | body, reasoning="deepseek_r1")
    assert answer == said if said else not answer.reasoning


@pytest.mark.parametrize("parser", PARSERS)
def test_a_stop_never_cuts_a_call(reference, parser):
    body = TOOLS | {"stop": ["Oslo", "\n", '"', "name", ";"], "stop_token_ids": [BRACE]}
    said = say(reference, written(parser, WEATHER, TIME), body, tools=parser)
    assert said == Said("", "", [WEATHER, TIME], "tool_calls")


@pytest.mark.parametrize("parser", PARSERS)
def test_a_stop_may_begin_in_the_blank_space_after_a_call(reference, parser):
    script = written(parser, WEATHER) + "\nObservation: rain"
    said = say(reference, script, TOOLS | {"stop": "\nObservation:"}, tools=parser)
    assert said == Said("", "", [WEATHER], "tool_calls")


def test_a_call_that_does_not_parse_is_not_labelled_as_one(reference):
    whole = written("hermes", WEATHER)
    assert say(reference, whole[:48], TOOLS).finish_reason == "length"
    assert say(reference, written("hermes", ["time", "{oops}"]), TOOLS).finish_reason == "stop"
    assert say(reference, f"So.{whole}", TOOLS | {"max_tokens": 27}) == Said(
        "", "So.", [], "length"
    )
    cut = say(reference, whole, TOOLS | {"max_tokens": 27, "stop": "name"})
    assert cut == Said(finish_reason="length")
    one = say(reference, written("hermes", WEATHER, TIME), TOOLS | {"stop": "</tool_call>"})
    assert one == Said("", "", [WEATHER], "tool_calls")


@pytest.mark.parametrize(
    "stops",
    [{"stop_token_ids": [NEWLINE]}, {"stop": "\n"}, {"stop": "}"}, {"stop_token_ids": [BRACE]}],
)
def test_a_stop_never_cuts_a_format(reference, stops):
    assert say(reference, '{\n"n": 1\n}', json_format(COUNT) | stops) == Said("", '{\n"n": 1\n}')


def test_a_stop_ends_a_format_where_it_is_complete(reference):
    lines = {"guided_regex": "(a+\n){2,}"}
    assert say(reference, "a\na\na\n", lines | {"stop": "a"}).content == "a\na\n"
    kept = lines | {"stop_token_ids": [NEWLINE], "include_stop_str_in_output": True}
    assert say(reference, "a\na\na\n", kept).content == "a\na\n"


@pytest.mark.parametrize("parser", ["mistral", "granite", "glm45"])
def test_only_the_parsers_special_tokens_are_let_through(reference, parser):
    script = "a<|user|>b" + written(parser, WEATHER)
    assert say(reference, script, TOOLS, tools=parser) == Said("", "ab", [WEATHER], "tool_calls")
    shown = TOOLS | {"skip_special_tokens": False}
    assert say(reference, script, shown, tools=parser).content == "a<|user|>b"


@pytest.mark.parametrize(
    ("script", "body", "said"),
    [
        (" b</think>c", prefilled("<think>a"), Said(" b", "c")),
        ("c<think>", prefilled("<think>a</think>b"), Said("", "c<think>")),
        (" 4}", prefilled('{"n":') | json_format(COUNT), Said("", " 4}")),
        ("4}", prefilled('<think>a</think>\n{"n": ') | json_format(COUNT), Said("", "4}")),
        ('{"n":4}', prefilled("Here: ") | json_format(COUNT), Said("", '{"n":4}')),
        ('b</think>{"n":4}', prefilled("<think>a") | json_format(COUNT), Said("b", '{"n":4}')),
        (" b", prefilled("a ") | TOOLS, Said("", " b")),
        ("a</think>\n\nyes", OPENED | {"guided_choice": ["yes", "no"]}, Said("a", "yes")),
    ],
)
def test_an_answer_goes_on_from_where_the_prompt_ends(reference, script, body, said):
    assert say(reference, script, body) == said


@pytest.mark.parametrize("parser", ["hermes", "granite", "glm45"])
@pytest.mark.parametrize("at", [11, 24, 30, 50, 55])
def test_a_prefilled_call_comes_out_whole(reference, parser, at):
    call = written(parser, WEATHER)
    said = say(reference, call[at:], prefilled("So. " + call[:at]) | TOOLS, tools=parser)
    assert said == Said("", "", [WEATHER], "tool_calls")


@pytest.mark.parametrize("parser", PARSERS)
def test_auto_with_a_format_gives_calls_or_content_in_it(reference, parser):
    text = {"type": "string"}
    body = TOOLS | json_format(closed(name=text, parameters=closed(a=text)))
    calls = say(reference, written(parser, WEATHER, TIME), body, tools=parser)
    assert calls == Said("", "", [WEATHER, TIME], "tool_calls")
    content = '{"name": "Ada", "parameters": {"a": "<tool_call>{}"}}'
    assert say(reference, content, body, tools=parser) == Said("", content)
    other = say(reference, '{"n": 1}', TOOLS | json_format(COUNT), tools=parser)
    assert other == Said("", '{"n": 1}')
    one = body | {"parallel_tool_calls": False}
    assert say(reference, written(parser, TIME, WEATHER), one, tools=parser).calls == [TIME]


@pytest.mark.parametrize("parser", PARSERS)
def test_allowed_tools(reference, parser):
    def names(script, choice):
        said = say(reference, script, TOOLS | choice, tools=parser)
        return [name for name, _ in said.calls]

    assert say(reference, "Hi.", TOOLS | allowed("auto", "time"), tools=parser) == Said("", "Hi.")
    assert names(written(parser, TIME), allowed("auto", "time")) == ["time"]
    assert set(names(written(parser, WEATHER), allowed("auto", "time"))) == {"time"}
    assert set(names(" " + written(parser, WEATHER), allowed("auto", "time"))) == {"time"}
    after = "a</think>\n" + written(parser, WEATHER)
    assert set(names(after, OPENED | allowed("auto", "time"))) == {"time"}
    assert names(" Hi.", allowed("auto", "time")) == []
    assert set(names("Hi.", allowed("required", "weather"))) == {"weather"}
    with pytest.raises(ApiError, match="'tide', which is not a tool"):
        prepare(reference, TOOLS | allowed("auto", "tide"))


@pytest.mark.parametrize("schema", [{"type": "object", "properties": {}}, closed()])
def test_a_forced_call_of_a_tool_with_no_properties_has_no_arguments(reference, schema):
    body = {"tools": [tool("f", schema)], "tool_choice": "required"}
    script = written("forced", ["f", '{ "a": 1}'])
    assert say(reference, script, body | {"parallel_tool_calls": False}).calls == [["f", "{}"]]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "maxItems": 1, "uniqueItems": True}, "uniqueItems.*#/properties/a"),
        ({"properties": {"b": {"const": 1}, "c": {"const": 1}}, "minProperties": 2}, "Properties"),
    ],
)
def test_what_cannot_be_enforced_is_refused_unless_strict_is_false(reference, schema, words):
    def body(**strict):
        tools = [tool("fine", CITY), tool("odd", closed(a=schema), **strict), tool("time")]
        return {"tools": tools, "tool_choice": "required"}

    with pytest.raises(ApiError, match=f"tool 'odd'.*{words}") as refusal:
        prepare(reference, body())
    assert (refusal.value.status, refusal.value.param) == (400, "tools")
    odd = ["odd", '{"a": []}']
    assert say(reference, written("forced", odd), body(strict=False)).calls == [odd]
    with pytest.raises(ApiError, match=words) as refusal:
        prepare(reference, json_format(closed(a=schema)))
    assert refusal.value.param == "response_format"
    assert say(reference, odd[1], json_format(closed(a=schema), strict=False)).content == odd[1]


def test_many_broken_schemas_do_not_refuse_calls_that_are_optional(reference):
    broken = [closed(a={"type": "str"})] * 9 + [{"oneOf": [{"required": [[]]}] * 2}]
    tools = [tool(f"f{at}", schema) for at, schema in enumerate(broken)]
    call = ["f8", '{"a": 1}']
    body = {"tools": tools} | json_format(COUNT)
    assert say(reference, written("hermes", call), body).calls == [call]
    tools[8]["function"]["strict"] = True
    with pytest.raises(ApiError, match="tool 'f8'"):
        prepare(reference, body)


def test_mistral_gets_ids_of_nine_characters(reference, monkeypatch):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}{{ c.id }} {% endfor %}"
        "{{ m.tool_call_id }} {% endfor %}"
    )
    monkeypatch.setattr(reference.llm_engine.chat, "template", template)
    ids = ["call_Zq81mmT0aa7Rk2", "other_mT0aa7Rk2_mT0aa7Rk2", "call_1", "abcDEF123"]
    calls = [{"id": id, "function": {"name": "time", "arguments": "{}"}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": "x"} for id in ids]
    body = {"messages": [*GO, {"role": "assistant", "tool_calls": calls}, *results]}
    short = prepare(reference, body, tools="mistral").requests[0].text.split()
    assert (short[0], short[3], short[4:]) == ("mT0aa7Rk2", "abcDEF123", short[:4])
    assert len({id for id in short if len(id) == 9 and id.isalnum()}) == 4
    assert prepare(reference, body).requests[0].text.split() == ids * 2


def test_a_failure_gets_its_status_from_its_code(reference):
    call = prepare(reference, {"guided_regex": "a", "allowed_token_ids": [BRACE]})
    [result] = run(reference.llm_engine, call, None)
    assert result.error_code == "nothing_to_draw"
    for code, status in (("nothing_to_draw", 400), ("grammar", 400), ("crashed_ranks", 500)):
        result.error_code = code
        with pytest.raises(ApiError) as failure:
            response_body(call, [result], "id", 0)
        assert (failure.value.status, failure.value.failure) == (status, code)


def test_a_receipt_records_the_reading_and_verify_holds_the_message_to_it(reference):
    def status(response):
        [verdict] = reference.verify(json.loads(json.dumps(response)))
        return verdict.status

    bias = {"logit_bias": {262: 2, NEWLINE: 3, BRACE: 5}, "stop_token_ids": [NEWLINE]}
    body = OPENED | TOOLS | json_format(COUNT) | bias | {"receipt": True}
    response = respond(reference, None, body)
    [choice] = response["choices"]
    assert NEWLINE in choice["receipt"]["token_ids"][:-1]
    assert status(response) == "verified"
    choice["message"] = {"role": "assistant", "content": choice["receipt"]["text"]}
    assert status(response) == "wrong"
