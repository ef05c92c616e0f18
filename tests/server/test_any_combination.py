"""Seeded mixes of parsers, formats, tools, stops, prefills, lengths and chunking."""

import json
import random
import re

import jsonschema
import pytest

from lockstep.api.reading.tags import FORMATS as FORMATS_OF_CALLS
from tests.server.scripted import (
    CITY,
    OPENED,
    OSLO,
    PARSERS,
    THINKING,
    TOOLS,
    closed,
    json_format,
    prefilled,
    say,
    written,
)

NOTE = closed(note={"type": "string", "maxLength": 9})
PAIRS = "([a-c]{2}[ \n]){1,4}"
FORMATS = [
    ({}, "so, a b\nc.", None),
    ({}, "é\n\nb, c", None),
    (
        json_format(NOTE),
        '{\n"note": "a, b"\n}',
        lambda text: jsonschema.validate(json.loads(text), NOTE) is None,
    ),
    ({"guided_regex": PAIRS}, "ab ca\nbb ", re.compile(PAIRS).fullmatch),
    ({"guided_choice": ["a b", "a b, c"]}, "a b, c", {"a b", "a b, c"}.__contains__),
]
CALLS = [["weather", OSLO], ["time", "{}"], ["weather", '{"city":\n"北 京"}']]
ARGUMENTS = {"weather": CITY, "time": {"const": {}}}
THOUGHT = 'hm, a b\n"c"}\n'
STOPS = ["\n", " ", "b", ", ", "}", '"', "\n\n", "name", "think", "tool", "é"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|user|>"]
TAGS += ["<|tool_call|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
TAGS += ["<function=", "</function>", "<parameter=", "</parameter>", "<|tool_call>", "<tool_call|>"]


def check(llm, rng):
    parser = rng.choice(PARSERS)
    reasons = rng.choice([None, "qwen3", "deepseek_r1", "glm45"])
    body, content, fits = rng.choice(FORMATS)
    choice = rng.choice([None, "auto", "auto", "required"])
    may_call = choice == "required" or (
        choice and not body.keys() & {"guided_regex", "guided_choice"}
    )
    calls = rng.sample(CALLS, rng.randint(choice == "required", 2)) if may_call else []
    if choice:
        body = body | TOOLS | {"tool_choice": choice}
    if calls:
        beside_calls = choice == "auto" and not fits and parser != "llama3_json"
        content = content if beside_calls and rng.random() < 0.5 else ""
    form = parser if choice == "auto" or FORMATS_OF_CALLS[parser].forced_as_written else "forced"
    answer = content + (written(form, *calls) if calls else "")
    if parser in ("glm45", "qwen3_coder", "gemma4"):  # Their parsers write the JSON themselves.
        calls = [[name, arguments.replace("\n", " ")] for name, arguments in calls]

    start = rng.choice(["off", "model", "template", "untagged", "prefill"]) if reasons else "off"
    if start == "untagged" and (reasons != "deepseek_r1" or fits or choice == "required"):
        start = "model"
    thought, given = "" if start == "off" else THOUGHT, ""
    opener = "\n" * (reasons == "glm45") + "<think>"
    script = opener * (start == "model") + (thought and f"{thought}</think>\n") + answer
    if start == "prefill":
        body = body | prefilled("<think>So ")
    elif start != "off":
        body = body | (OPENED if start == "template" else THINKING)
    elif content and rng.random() < 0.4:
        given, script = content[:2], script[2:]
        body = body | prefilled(given)

    stops = rng.sample(STOPS, rng.choice([0, 1, 3]))
    stop_tokens = rng.sample(["\n", "}", " "], rng.choice([0, 0, 1]))
    ids = [llm.llm_engine.text.encode(text)[0] for text in stop_tokens]
    cut, reach = rng.random() < 0.4, len(script) - len(answer) + min(len(answer), 40)
    body = body | {
        "stop": stops,
        "stop_token_ids": ids,
        "max_tokens": rng.randint(1, reach) if cut else 300,
    }
    said = say(llm, script, body, lambda: rng.randint(1, 9), tools=parser, reasoning=reasons)

    assert choice != "required" or not said.content.strip()
    assert not [tag for tag in TAGS if tag in said.reasoning + said.content]
    if said.finish_reason == "length":
        assert cut
        assert thought.startswith(said.reasoning)
        return
    assert said.finish_reason == ("tool_calls" if said.calls else "stop")
    assert said.reasoning == thought
    for name, arguments in said.calls:
        jsonschema.validate(json.loads(arguments), ARGUMENTS[name])
    if fits or not content:
        assert said.calls == calls
        assert not said.content.strip() if calls else fits(given + said.content)
    elif found := [stop for stop in stops + stop_tokens if stop in content[len(given) :]]:
        assert content[len(given) :].startswith(
            text := said.content.removeprefix("\n" * bool(thought))
        )
        assert not [stop for stop in found if stop in text]
    elif not calls:
        assert given + said.content == "\n" * bool(thought) + content
    else:
        assert (given + said.content.lstrip("\n" * bool(thought)), said.calls) == (content, calls)


@pytest.mark.parametrize("first", range(0, 180, 20))
def test_streams_add_up_no_tag_leaks_and_what_is_complete_parses(reference, first):
    for seed in range(first, first + 20):
        try:
            check(reference, random.Random(seed))
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
