import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.api.reading import Reading, Structure, Thought, read_message
from tests.server.scripted import PARSERS

F = '{"name": "f", "arguments": {"a": [1, {"b": "}\\"</tool_call>"}]}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", '{"a": [1, {"b": "}\\"</tool_call>"}]}'), ("g", "{}")
TYPES = (("g", ()), ("h", (("s", "string"), ("n", "integer"))), ("odd name", ()))


def pair(key, value):
    return f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"


S, N = pair("s", '1 <"</tool_call>\n'), pair("n", 1)
H, CALL_H = f"<tool_call>h{S}{N}", ("h", '{"s": "1 <\\"</tool_call>\\n", "n": 1}')


def parse(format, pieces):
    parser, text, calls = Structure(Reading(tools=format, types=TYPES)), "", []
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
        ("granite", f"<|tool_call|> [{F}, {G}]", "", [CALL_F, CALL_G]),
        ("granite", f"Hm.\n<tool_call>[\n  {G}\n] [1], {G}", f"Hm. [1], {G}", [CALL_G]),
        ("granite", f" [{G},{F}]<|tool_call|>{G}", "", [CALL_G, CALL_F, CALL_G]),
        ("granite", '<tool_call>[{"arguments": {"é":1}, "name": "h"}]', "", [("h", '{"é": 1}')]),
        ("granite", f"<tool_call>[{G[:-1]}, {F[:-1]}] Done.", " Done.", [CALL_G, CALL_F]),
        ("granite", f'<tool_call>[{G[:-1]}, "id": [1]}}]', "", [CALL_G]),
        ("granite", f"<tool_call>[{G[:-1]} or so", " or so", [CALL_G]),
        (
            "glm45",
            f"Hm.\n{H}</tool_call>\n<tool_call>g\n</tool_call> So.",
            "Hm. So.",
            [CALL_H, CALL_G],
        ),
        ("glm45", H.replace("><", ">\n<").replace("h<", "h\n<") + "\n</tool_", "", [CALL_H]),
        ("glm45", f"{H}\n{H}<tool_call>g", "", [CALL_H, CALL_H, CALL_G]),
        (
            "glm45",
            f"<tool_call>x<tool_call>odd name{N}",
            "<tool_call>x",
            [("odd name", '{"n": 1}')],
        ),
        ("glm45", f"<tool_call>g\n{CALL_F[1]}</tool_call>", "", [("g", CALL_F[1])]),
        (
            "glm45",
            f"<tool_call>h{N}<arg_key>s</arg_key>a",
            "<arg_key>s</arg_key>a",
            [("h", '{"n": 1')],
        ),
        ("glm45", "<tool_call>h<arg_key>n</arg_key><arg_value>12</", "", [("h", '{"n": 12</')]),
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
        ("granite", '[{"name": "Ada", "age": 36}]'),
        ("granite", f"For example, [{G}]"),
        ("granite", G),
        ("granite", "<|tool_call|>[] and <tool_call> [sic] <|tool"),
        ("glm45", "Write <tool_call> and then a name</tool_call> <tool"),
        ("glm45", "<tool_call>h\n<arg_key>s</arg_key>\n1</tool_call>"),
        ("glm45", "<tool_call>h<arg_key>s"),
        ("glm45", "<tool_call>unknown"),
        ("glm45", f"h{N}</tool_call>"),
    ],
)
def test_what_is_no_call_stays_as_it_was_written(format, answer):
    assert parse(format, answer) == (answer, [])


@pytest.mark.parametrize(
    ("types", "text", "value"),
    [
        *(("string", text, text) for text in ("007", "true", ' "a" ', "", "{}", "a\\n</arg_")),
        ("integer", " 7\n", 7),
        ("integer", "seven", "seven"),
        ("number", "NaN", "NaN"),
        ("boolean", "True", True),
        ("array", '[1, "é"]', [1, "é"]),
        ("array", "[" * 5000, "[" * 5000),
        ("null string", "null", None),
        ("null string", "None", "None"),
        ("null string", "7", "7"),
        ("number string", "7", 7),
        ("", '{"a": 1}', {"a": 1}),
        ("", '"a"', '"a"'),
        ("json", '"\\"</arg_value>"', '"</arg_value>'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_tagged_value_takes_its_type_from_the_schema(types, text, value):
    reading = Reading(tools="glm45", types=(("f", (("a", types),)),))
    message = read_message(reading, f"<tool_call>f{pair('a', text)}</tool_call>", "stop")
    assert message.calls == [("f", json.dumps({"a": value}, ensure_ascii=False))]


@pytest.mark.parametrize(
    ("answer", "finish_reason"),
    [(H, "tool_calls"), (H[:-3], "length"), (f"{H}<arg_key>a", "length"), (f"{H} so", "stop")],
)
def test_only_a_whole_tagged_call_is_labelled_as_one(answer, finish_reason):
    assert read_message(Reading(tools="glm45"), answer, "stop").finish_reason == finish_reason


@pytest.mark.parametrize("start", ["<tool_call>", "<tool_call>h<arg_key>", f"{H}<arg_key>"])
def test_a_name_or_a_key_is_not_held_back_without_end(start):
    events = Structure(Reading(tools="glm45")).push(start + "x" * 2000)
    assert events[-1].endswith("x" * 2000)


MARKS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<think>", "</think>"]
MARKS += ["<|tool_call|>", "<tool_call>h", H, S, N, S[:31], "<arg_key>", "</arg_value>"]
TEXTS = st.lists(st.sampled_from([*MARKS, F, G, F[:28], *'{}[]<"\\;, \nx']), max_size=9).map(
    "".join
)


def cut(text, points):
    return [text[a:b] for a, b in itertools.pairwise([0, *sorted(points), len(text)])]


@settings(max_examples=700, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(PARSERS), TEXTS, st.lists(st.integers(0, 200), max_size=9))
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
