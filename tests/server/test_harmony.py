"""gpt-oss's channels, on a small model with its special tokens."""

import json

import jsonschema
import pytest

from lockstep import LLM
from lockstep.api.openai import Options, harmony
from lockstep.api.protocols import PROTOCOLS
from lockstep.api.reading import Reading, read_message
from tests import models
from tests.server.running import serve
from tests.server.scripted import CITY, OSLO, TOOLS, Said, json_format, prefilled, run, say, tool
from tests.server.test_protocols import HISTORY, SHOWN

PARSERS = {"tools": "openai", "reasoning": "openai_gptoss"}
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }};{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant "
    "to=functions.{{ m.tool_calls[0].function.name }}<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
THOUGHT = "<|channel|>analysis<|message|>a, <b<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}"
CALLED = Said("a, <b", "", [["weather", OSLO]], "tool_calls")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import AutoTokenizer

    own = models.write_model(tmp_path_factory.mktemp("harmony"), "gpt_oss")
    tokenizer = AutoTokenizer.from_pretrained(own)
    names = "start", "end", "channel", "message", "constrain", "call", "return"
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(own)
    ends = [models.EOS, *tokenizer.convert_tokens_to_ids(["<|call|>", "<|return|>"])]
    models.edit_json(own / "generation_config.json", eos_token_id=ends)
    return own


@pytest.fixture(scope="module")
def oss(folder):
    with LLM(folder, device="cpu", cpus_per_rank=1) as llm:
        yield llm


def test_reasoning_content_and_stops(oss):
    script = f"{THOUGHT}{FINAL}So, <then<|return|>"
    assert say(oss, script, {}, **PARSERS) == Said("a, <b", "So, <then")
    assert say(oss, script, {"stop": [",", "final"]}, **PARSERS) == Said("a, <b", "So")
    for most in (1, 5, 12, 17, 25):
        said = say(oss, script, {"max_tokens": most}, **PARSERS)
        assert "a, <b".startswith(said.reasoning) and said == Said(
            said.reasoning, finish_reason="length"
        )
    assert say(oss, "ce, so", prefilled("On") | {"stop": ","}, **PARSERS) == Said("", "ce")


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"stop": ['"']},
        {"tool_choice": "required"},
        {"tool_choice": tool("weather")},
        json_format({"type": "integer"}),
    ],
)
def test_a_call_with_and_without_a_grammar(oss, body):
    assert say(oss, f"{THOUGHT}{CALL}<|call|>", TOOLS | body, **PARSERS) == CALLED


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f" to=functions.f<|channel|>commentary json<|message|>{OSLO}", ("", "", [("f", OSLO)])),
        (
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{CALL}",
            ("", "Wait.", [("weather", OSLO)]),
        ),
        (f"<|channel|>analysis<|message|>hm{FINAL}So.", ("hm", "So.", [])),
        ("<|channel|>analysis to=python<|message|>1 + 1", ("1 + 1", "", [])),
        ("No header.", ("", "No header.", [])),
    ],
)
def test_other_forms_of_message(text, wanted):
    reading = Reading(thinking="may start", tools="harmony", thoughts="harmony")
    assert read_message(reading, text, "stop")[:3] == wanted


def test_a_format_holds_only_the_final_channel_and_a_forced_call_fits(oss):
    said = say(oss, f"{THOUGHT}{FINAL}12", json_format({"type": "integer"}), **PARSERS)
    assert said == Said("a, <b", "12")
    said = say(oss, f"{THOUGHT}{FINAL}No.", TOOLS | {"tool_choice": tool("weather")}, **PARSERS)
    assert said.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(said.calls[0][1]), CITY)


def test_the_template_is_given_one_call_a_message_and_one_system_message():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    given = [{"role": "system", "content": "1"}, {"role": "user", "content": "?"}]
    given += [{"role": "assistant", "content": "So.", "reasoning": "hm", "tool_calls": calls}]
    messages, _ = harmony.fitted([*given, *results, {"role": "developer", "content": "2"}], None)
    assert messages == [
        {"role": "system", "content": "1\n\n2"},
        given[1],
        {"role": "assistant", "thinking": "hm\nSo.", "tool_calls": calls[:1]},
        results[1],
        {"role": "assistant", "thinking": "", "tool_calls": calls[1:]},
        results[0],
    ]


def test_all_three_protocols(oss):
    options = Options(enable_auto_tool_choice=True, tool_call_parser="openai")
    bodies = []
    for route, body in zip(
        ["chat/completions", "responses", "messages"], HISTORY.values(), strict=True
    ):
        protocol, longer = PROTOCOLS[f"/v1/{route}"], {"max_tokens": 99, "max_output_tokens": 99}
        call = protocol.prepare(body | SHOWN | longer, oss.llm_engine, options)
        results = run(oss.llm_engine, call, f"{THOUGHT}{CALL}<|call|>")
        bodies.append(protocol.whole(call, results, "id", 0, cached=False))
    chat, response, message = bodies
    assert chat["prompt_token_ids"] == response["prompt_token_ids"] == message["prompt_token_ids"]
    assert "hm\nWait." in oss.get_tokenizer().decode(chat["prompt_token_ids"])
    assert chat["choices"][0]["message"]["reasoning"] == "a, <b"
    assert [item["type"] for item in response["output"]] == ["reasoning", "function_call"]
    assert message["content"][1]["input"] == {"city": "Oslo"}


def test_a_server_needs_no_flag_and_its_receipts_verify(folder, oss, tmp_path):
    with serve(tmp_path, folder) as server:
        response = server.chat("hi", SHOWN, **TOOLS, tool_choice="required", max_tokens=200)
    assert "tools=openai" in response.identity["parsers"] and all(oss.verify(response))
