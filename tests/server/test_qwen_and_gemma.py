"""What Qwen 3.5's XML and Gemma 4's notation need beyond the tests that all parsers share."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.api.openai import ApiError
from lockstep.api.reading import Reading, end_of_prompt, read_message
from lockstep.api.reading.tags import THOUGHTS
from tests.server.scripted import (
    OPENED,
    OSLO,
    TOOLS,
    Said,
    closed,
    json_format,
    prepare,
    say,
    tool,
    written,
)

GEMMA = {"tools": "gemma4", "reasoning": "gemma4"}
WEATHER, TEXT = ["weather", OSLO], {"type": "string"}
ORDER = closed(zip=TEXT, n={"type": "integer"}, tags={"type": "array", "items": TEXT})


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("zip", ["123", "", '\n "a"\n</param <\n'])
def test_qwens_values_are_typed_with_and_without_a_grammar(reference, choice, zip):
    call = ["f", json.dumps({"zip": zip, "n": 123, "tags": ["<"]})]
    body = OPENED | {"tools": [tool("f", ORDER)], "tool_choice": choice}
    said = say(reference, "hm</think>\n\n" + written("qwen3_coder", call), body, tools="qwen3_xml")
    assert said == Said("hm", "", [call], "tool_calls")


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("<function=f>\n<parameter=a>\nTrue\n</parameter>\n</function>", '{"a": true}'),
        ("<tool_call><function=f><parameter=b>x</parameter></tool_call>", '{"b": "x"}'),
        ('<tool_call>\n<function=f>\n{"a": 1}\n</function>\n</tool_call>', '{"a": 1}'),
        ('<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>', '{"a": 1}'),
        ("<tool_call>\n<function=f>\n<parameter=b>\nx\n</parameter>\n", '{"b": "x"}'),
    ],
)
def test_qwens_lapses_are_read(text, arguments):
    reading = Reading(tools="qwen3_coder", types=(("f", (("a", "boolean"),)),))
    assert read_message(reading, f"So.\n{text}", "stop") == (
        "",
        "So.",
        [("f", arguments)],
        "tool_calls",
    )


def test_what_is_no_call_stays_text(reference):
    for parser, text in (("qwen3_coder", "a <function=f\nb>"), ("gemma4", "a <|tool_call>cab{}")):
        assert say(reference, text, TOOLS, tools=parser) == Said("", text)
    with pytest.raises(ApiError, match="qwen3_coder cannot read calls of the tool 'a>b'"):
        prepare(reference, {"tools": [tool("a>b")]}, tools="qwen3_coder")


def in_gemmas_notation(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{in_gemmas_notation(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_gemmas_notation, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


_KEYS = st.text("ab_1é", min_size=1)
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30)
_VALUES = st.recursive(
    _SCALARS | st.text('a<|"{}[],:\\\n 北'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.dictionaries(_KEYS, _VALUES, max_size=4))
def test_gemmas_notation_and_json_give_the_same_arguments(arguments):
    wanted = json.dumps(arguments, ensure_ascii=False)
    for text in (in_gemmas_notation(arguments), wanted):
        said = read_message(
            Reading(tools="gemma4"), f"<|tool_call>call:f{text}<tool_call|>", "stop"
        )
        assert said == ("", "", [("f", wanted)], "tool_calls")


@pytest.mark.parametrize("text", ["{a:None,b:some words,}", '{<|"|>a<|"|>:null, b: some words'])
def test_gemmas_lapses_are_read(text):
    said = read_message(Reading(tools="gemma4"), f"<|tool_call>:f{text}<tool_call|>", "stop")
    assert said == ("", "", [("f", '{"a": null, "b": "some words"}')], "tool_calls")


def test_gemmas_reasoning(reference):
    thought, call = "<|channel>thought\nhm", '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}'
    assert say(reference, f"{thought}<channel|>So.", {}, **GEMMA) == Said("hm", "So.")
    assert say(reference, "<|channel>hm<channel|>So.", {}, **GEMMA) == Said("hm", "So.")
    assert say(reference, "thought\nSo.", {}, **GEMMA) == Said("", "thought\nSo.")
    for end in ("<channel|>", ""):
        said = say(reference, f"{thought}{end}{call}<tool_call|>", TOOLS, **GEMMA)
        assert said == Said("hm", "", [WEATHER], "tool_calls")
    said = say(reference, f"{thought}<channel|>12", json_format({"type": "integer"}), **GEMMA)
    assert said == Said("hm", "12")
    ends = "model\n", "<|channel>thought\n", "<|channel>thought\n<channel|>"
    states = [end_of_prompt(end, "", THOUGHTS["gemma4"])[0] for end in ends]
    assert states == ["may start", "started", None]


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url"])
def test_other_media_are_refused_by_name(reference, kind):
    messages = [{"role": "user", "content": [{"type": "text", "text": "?"}, {"type": kind}]}]
    with pytest.raises(ApiError, match=r"content\[1\].type: .*reads only text, and this is"):
        prepare(reference, {"messages": messages})
    with pytest.raises(ValueError, match="runs text models only"):
        reference.chat(messages, on_error="raise")
    with pytest.raises(ValueError, match="multi_modal_data"):
        reference.generate({"prompt": "?", "multi_modal_data": {"image": b""}}, on_error="raise")
