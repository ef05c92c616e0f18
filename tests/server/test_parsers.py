import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.api.reading import Reading, Structure, Thought

FORMATS = ["hermes", "llama3_json", "mistral"]

F = '{"name": "f", "arguments": {"a": [1, {"b": "}\\"</tool_call>"}]}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", '{"a": [1, {"b": "}\\"</tool_call>"}]}'), ("g", "{}")


def parse(format, pieces):
    parser, text, calls = Structure(Reading(tools=format)), "", []
    for piece, last in [*((piece, None) for piece in pieces), ("", "stop")]:
        for event in parser.push(piece, last):
            if isinstance(event, str):
                text += event
            elif event.name is not None:
                assert event.position == len(calls)
                calls.append((event.name, event.arguments))
            else:
                name, arguments = calls[event.position]
                calls[event.position] = name, arguments + event.arguments
    return text, calls


@pytest.mark.parametrize(
    ("format", "answer", "text", "calls"),
    [
        ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}", "", [CALL_F, CALL_G]),
        ("hermes", f"a < b\n<tool_call>{G}</tool_call> Done.", "a < b Done.", [CALL_G]),
        ("hermes", '<tool_call>{"arguments": {"é":1}, "name": "h"}', "", [("h", '{"é": 1}')]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", [CALL_G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', "", [CALL_G]),
        ("hermes", f"<tool_call>{G[:-1]}</tool_call><tool_call>{F}", "", [CALL_G, CALL_F]),
        ("hermes", f"<tool_call>{G}\n</tool_", "", [CALL_G]),
        ("llama3_json", f" {G}", "", [CALL_G]),
        ("llama3_json", f"<|python_tag|>{F}; {G}", "", [CALL_F, CALL_G]),
        ("llama3_json", '{"type": "function", ' + G[1:], "", [CALL_G]),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
        ("mistral", f"[TOOL_CALLS][{G}] Done.", " Done.", [CALL_G]),
        ("mistral", f"Hm.[TOOL_CALLS]f[ARGS]{CALL_F[1]}[TOOL_CALLS]g{{}}", "Hm.", [CALL_F, CALL_G]),
    ],
)
def test_calls_are_found(format, answer, text, calls):
    assert parse(format, [answer]) == parse(format, answer) == (text, calls)


@pytest.mark.parametrize(
    ("format", "answer"),
    [
        ("hermes", f" {F} \n"),
        ("hermes", "Write <tool_call> and then {not JSON}</tool_call> <tool"),
        ("hermes", '<tool_call>{"name": "f'),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", f"For example, {G}"),
        ("mistral", "[TOOL_CALLS] is a marker [sic]"),
    ],
)
def test_what_is_no_call_stays_as_it_was_written(format, answer):
    assert parse(format, answer) == (answer, [])


MARKS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<think>", "</think>"]
TEXTS = st.lists(st.sampled_from([*MARKS, F, G, F[:28], *'{}[]<"\\;, \nx']), max_size=9).map(
    "".join
)


def cut(text, points):
    return [text[a:b] for a, b in itertools.pairwise([0, *sorted(points), len(text)])]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FORMATS), TEXTS, st.lists(st.integers(0, 90), max_size=9))
def test_where_a_text_is_cut_changes_nothing_and_none_is_lost(format, answer, points):
    text, calls = parse(format, [answer])
    assert parse(format, cut(answer, points)) == (text, calls)
    assert calls or text == answer


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["may start", "may have started", "started", None]),
    TEXTS,
    st.lists(st.integers(0, 40)),
)
def test_reasoning_is_split_wherever_a_text_is_cut(thinking, answer, points):
    expected = "", answer
    if thinking and answer.lstrip().startswith("<think>"):
        expected = answer.partition("<think>")[2].partition("</think>")[::2]
    elif thinking == "started" or (thinking == "may have started" and "</think>" in answer):
        expected = answer.partition("</think>")[::2]
    parser = Structure(Reading(thinking=thinking))
    events = [event for piece in cut(answer, points) for event in parser.push(piece)]
    events += parser.push("", "stop")
    reasoning = "".join(event.text for event in events if isinstance(event, Thought))
    assert (reasoning, "".join(event for event in events if isinstance(event, str))) == expected
