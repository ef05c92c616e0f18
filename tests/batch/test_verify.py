"""Saved responses, and the command."""

import copy
import json

import pytest
from openai.types.chat import ChatCompletion

from lockstep.api.cli.main import main
from tests.batch import jobs

LETTERS = {"allowed_token_ids": list(range(70, 90)), "max_tokens": 12, "seed": -7}
MESSAGES = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "look"}}
ROWS = {
    "text": {"prompt": "hi", "logprobs": 2, "return_token_ids": True, "n": 2, **LETTERS},
    "echo": {"prompt": "hé", "echo": True, "logprobs": 1, **LETTERS},
    "ids": {"prompt": [[1, 70], [1, 71]], "echo": True, "prompt_logprobs": 2, **LETTERS},
    "chat": {"messages": MESSAGES, "logprobs": True, "top_logprobs": 20, **LETTERS},
    "labels": {"messages": MESSAGES, "logprobs": True, "return_tokens_as_token_ids": True},
    "scores": {"messages": MESSAGES, "prompt_logprobs": 1, "return_token_ids": True, **LETTERS},
    "tool": {"messages": MESSAGES, "tools": [TOOL], "tool_choice": TOOL, "max_tokens": 200},
}
THINKING = {
    "messages": [{"role": "assistant", "content": "<think>"}],
    "continue_final_message": True,
    **LETTERS,
}


@pytest.fixture(scope="module")
def saved(llm, tmp_path_factory):
    """Each row of a job's output, by its id."""
    folder, results = tmp_path_factory.mktemp("receipts"), []
    for rows, protocol in ((ROWS, {}), ({"think": THINKING}, {"reasoning_parser": "qwen3"})):
        path = jobs.write_rows(folder / "in", [{"id": name} | row for name, row in rows.items()])
        jobs.run(llm, path, folder / "out", receipts=True, protocol=protocol, overwrite=True)
        results += jobs.results(folder / "out")
    return {row["custom_id"]: row for row in results}


def test_every_kind_of_response_verifies(llm, saved):
    verdicts = llm.verify(saved.values())
    assert [verdict for verdict in verdicts if not verdict] == []
    assert len(verdicts) == 10 and {verdict.id for verdict in verdicts} == saved.keys()
    body = saved["tool"]["response"]["body"]
    forms = [body, body["choices"][0], ChatCompletion.model_validate(body)]
    assert [verdict.status for verdict in llm.verify(forms)] == ["verified"] * 3


def _other(value):
    return value[:4] + "?" + value[5:] if isinstance(value, str) else value + 1


@pytest.mark.parametrize(
    ("name", "path", "position"),
    [
        ("text", "choices.0.text", 4),
        ("text", "choices.1.text", 4),
        ("text", "choices.0.token_ids.3", 3),
        ("text", "choices.0.prompt_token_ids.1", None),
        ("text", "choices.0.finish_reason", None),
        ("text", "choices.1.seed", None),
        ("text", "choices.0.logprobs.token_logprobs.5", 5),
        ("text", "choices.0.logprobs.tokens.6", 6),
        ("text", "seed", None),
        ("echo", "choices.0.text", 0),
        ("echo", "choices.0.logprobs.token_logprobs.1", None),
        ("echo", "choices.0.logprobs.token_logprobs.6", 2),
        ("ids", "choices.0.prompt_logprobs.1.70.logprob", None),
        ("chat", "choices.0.message.content", 4),
        ("chat", "choices.0.logprobs.content.2.logprob", 2),
        ("chat", "choices.0.logprobs.content.7.top_logprobs.19.logprob", 7),
        ("chat", "system_fingerprint", None),
        ("chat", "usage.completion_tokens", None),
        ("chat", "usage.prompt_tokens", None),
        ("scores", "prompt_token_ids.2", None),
        ("tool", "choices.0.message.tool_calls.0.function.name", None),
        ("tool", "choices.0.message.tool_calls.0.function.arguments", None),
        ("think", "choices.0.message.reasoning", None),
    ],
)
def test_a_response_that_differs_from_its_true_receipt_is_wrong(llm, saved, name, path, position):
    row = copy.deepcopy(saved[name])
    holder, steps = row["response"]["body"], path.split(".")
    for step in steps:
        parent, key = holder, int(step) if isinstance(holder, list) else step
        holder = parent[key]
    parent[key] = _other(holder)
    verdict, *others = [verdict for verdict in llm.verify(row) if not verdict]
    assert len(others) == (path == "seed")  # Each sample's follows from it.
    assert (verdict.status, verdict.position) == ("wrong", position)
    assert verdict.choice == (int(steps[1]) if steps[0] == "choices" else 0)


def test_an_answer_that_is_blanked_or_dropped_is_wrong(llm, saved):
    chat, text = (copy.deepcopy(saved[name]["response"]["body"]) for name in ("chat", "text"))
    chat["choices"][0]["message"]["content"] = None
    del text["choices"][1]
    assert [verdict.status for verdict in llm.verify([chat, text])] == ["wrong", "wrong"]


def test_a_streams_last_chunk_is_not_taken_for_a_false_answer(llm, saved):
    receipt = saved["text"]["response"]["body"]["choices"][0]["receipt"]
    lasts = [{"text": receipt["text"][-1:]}, {"delta": {}}]
    chunks = [{"choices": [last | {"receipt": receipt}]} for last in lasts]
    statuses = [verdict.status for verdict in llm.verify([*chunks, {"receipt": receipt}])]
    assert statuses == ["not_checkable", "not_checkable", "verified"]


def test_the_command_exits_0_only_if_every_answer_verifies(tiny, saved, tmp_path, capsys):
    def verify(content, *flags):
        (tmp_path / "saved").write_text(content, "utf-16")
        words = ["verify", str(tmp_path / "saved"), "--model", str(tiny), "--device", "cpu"]
        return main([*words, *flags]), capsys.readouterr().out.splitlines()

    good, error = json.dumps(saved["chat"]), '{"custom_id": "x", "error": {"message": "too long"}}'
    body = copy.deepcopy(saved["chat"]["response"]["body"])
    assert verify(json.dumps(body, indent=2))[0] == 0
    assert verify(f"{good}\n{error}\n") == (
        0,
        [
            f"line 1 ('chat'): verified with '{tiny}', though it names the model 'm'",
            "line 2 ('x'): skipped: it is an error, not an answer",
            "1 verified, 0 wrong, 0 not checkable here, 1 error rows skipped",
        ],
    )
    receipt = body["choices"][0].pop("receipt")
    code, lines = verify(f"{good}\n{json.dumps(body)}\n{good[:-50]}\n7\n", "--json")
    statuses = [json.loads(line)["status"] for line in lines]
    assert (code, statuses) == (4, ["verified"] + ["not_checkable"] * 3)
    receipt["token_ids"][2] += 1
    code, lines = verify(f"{good}\n\n{json.dumps(receipt)}", "--quiet")
    assert code == 3 and lines[0].startswith("line 3: wrong at position 2: it has token")
    assert (verify(error)[0], verify("")[0]) == (4, 2)
