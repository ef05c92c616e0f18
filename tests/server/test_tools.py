"""Tool calls, reasoning and response formats. A grammar makes the random model say a given text."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from lockstep.api.openai import Options, prepare_call, response_body
from tests.models import EOS
from tests.server.running import NAME, choices

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "北京"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
TWO_CALLS = (
    'Let me look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
)
THINK, END_THINK = 261, 262


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


def both_ways(server, *arguments, **fields):
    [whole] = choices(server.chat(*arguments, **fields))
    assert choices(server.chat(*arguments, stream=True, **fields)) == [whole]
    return whole


def calls(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def test_the_model_may_choose_to_call_tools(server):
    answer = both_ways(server, "go", saying(TWO_CALLS), tools=TOOLS, seed=1)
    assert calls(answer) == [("weather", {"city": "北京"}), ("time", {})]
    assert (answer["message"]["content"], answer["finish_reason"]) == ("Let me look.", "tool_calls")

    one = both_ways(server, "go", saying(TWO_CALLS), tools=TOOLS, seed=1, parallel_tool_calls=False)
    assert calls(one) == calls(answer)[:1]
    none = both_ways(server, "go", saying(TWO_CALLS), tools=TOOLS, seed=1, tool_choice="none")
    assert (none["message"]["content"], none["finish_reason"]) == (TWO_CALLS, "stop")


def test_a_call_streams_as_a_head_and_then_pieces_of_its_arguments(server):
    fields = {"messages": [{"role": "user", "content": "go"}], "tools": TOOLS, "model": NAME}
    with server.client.chat.completions.stream(**fields, extra_body=saying(TWO_CALLS)) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        message = stream.get_final_completion().choices[0].message
    pieces = [piece for delta in deltas for piece in delta.tool_calls or ()]
    heads = [(piece.index, piece.type, piece.function.name) for piece in pieces if piece.id]
    assert heads == [(0, "function", "weather"), (1, "function", "time")]
    assert not any(piece.function.name for piece in pieces if not piece.id)
    assert [call.function.arguments for call in message.tool_calls] == ['{"city": "北京"}', "{}"]


def test_call_ids_follow_from_the_request_and_its_seed(server):
    def ids(prompt, seed):
        answer = server.chat(prompt, saying(TWO_CALLS), tools=TOOLS, seed=seed)
        return [call.id for call in answer.choices[0].message.tool_calls]

    assert ids("a", 1) == ids("a", 1)
    assert len({*ids("a", 1), *ids("a", 2), *ids("b", 1)}) == 6


def test_a_required_or_named_call_is_enforced(server):
    required = [
        both_ways(server, "go", tools=TOOLS, tool_choice="required", seed=seed) for seed in range(6)
    ]
    assert {answer["finish_reason"] for answer in required} == {"tool_calls"}
    assert {name for answer in required for name, _ in calls(answer)} == {"weather", "time"}
    for name, arguments in (call for answer in required for call in calls(answer)):
        jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})

    named = {"type": "function", "function": {"name": "weather"}}
    [(name, arguments)] = calls(both_ways(server, "go", tools=TOOLS, tool_choice=named, seed=1))
    assert name == "weather"
    jsonschema.validate(arguments, WEATHER)


def test_a_call_that_is_cut_short_says_so(server):
    length = TWO_CALLS.index('"city') + 3
    answer = both_ways(server, "go", saying(TWO_CALLS), tools=TOOLS, seed=1, max_tokens=length)
    assert answer["finish_reason"] == "length"
    assert answer["message"]["tool_calls"][0]["function"]["arguments"] == '{"ci'


def test_tools_calls_and_results_reach_the_template(server, reference):
    message = server.chat("go", saying(TWO_CALLS), tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
    plain = {"role": "assistant", "content": "ok", "tool_calls": None}
    messages = [{"role": "user", "content": "go"}, message.model_dump(), result, plain]
    answer = server.chat(messages, {"return_token_ids": True}, tools=TOOLS, max_tokens=1)
    assert reference.get_tokenizer().decode(answer.prompt_token_ids) == (
        "<s>TOOL weather;TOOL time;<|user|>go</s>"
        '<|assistant|>Let me look.CALL weather {"city": "北京"}CALL time {}</s>'
        "<|tool|>sunny</s><|assistant|>ok</s><|assistant|><think></think>"
    )


def test_mistrals_special_token_reaches_the_parser_and_its_ids_are_short(reference):
    call_text = json.dumps(' [{"name": "time", "arguments": {}}]')
    body = {"messages": [{"role": "user", "content": "go"}], "tools": TOOLS}
    body["structured_outputs"] = {"grammar": f"start: <[263]> {call_text}"}
    options = Options(enable_auto_tool_choice=True, tool_call_parser="mistral")
    call = prepare_call("chat", body, engine := reference.llm_engine, options)
    engine.add_prepared("mistral", call.requests[0])
    while not (results := engine.step()):
        pass
    [choice] = response_body(call, results, "id", 0)["choices"]
    assert calls(choice) == [("time", {})]
    assert len(choice["message"]["tool_calls"][0]["id"]) == 9
    assert choice["message"]["content"] is None


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_free_and_set_apart_and_the_format_holds_after_it(server, opened):
    extra = {"chat_template_kwargs": {"enable_thinking": True, "opened": opened}}
    format = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    fields = {"response_format": format, "seed": 2, "logit_bias": {THINK: 30, END_THINK: 1}}
    message = both_ways(server, "go", extra, **fields)["message"]
    assert len(message["reasoning"]) > 3
    jsonschema.validate(json.loads(message["content"]), WEATHER)
    hidden = both_ways(server, "go", extra | {"include_reasoning": False}, **fields)["message"]
    assert hidden == {"role": "assistant", "content": message["content"]}


def test_response_formats(server):
    class Verdict(pydantic.BaseModel):
        mood: Literal["good", "bad"]
        sure: bool

    messages = [{"role": "user", "content": "go"}]
    parse = server.client.chat.completions.parse
    answer = parse(model=NAME, messages=messages, response_format=Verdict, seed=1)
    assert isinstance(answer.choices[0].message.parsed, Verdict)

    closing = dict.fromkeys((EOS, 4, 95), 6)  # so that it ends soon: </s>, " and }
    format = {"type": "json_object"}
    answer = server.chat("go", response_format=format, seed=1, logit_bias=closing)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)
    assert server.complete("go", {"guided_choice": ["older"]}).choices[0].text == "older"
