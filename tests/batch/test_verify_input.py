"""What a true receipt cannot excuse: a copied choice, another row's answer, a missing row."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import LLM, SamplingParams
from lockstep.api.cli.main import main
from tests import models
from tests.batch import jobs

HI = [{"role": "user", "content": "hi"}]
SHORT = {"max_tokens": 6}
ROWS = [
    {"id": "chat", "messages": HI, "n": 2, **SHORT},
    {"id": "text", "prompt": ["a", "b", "a"], "n": 2, **SHORT},
    {"id": "seeded", "prompt": ["a", "a"], "seed": 3, **SHORT},
    {"id": "one", "prompt": "same", **SHORT},
    {"id": "two", "prompt": "same", **SHORT},
    {"id": "cold", "prompt": "same", "seed": 1, "temperature": 0.5, **SHORT},
    {"id": "hot", "prompt": "same", "seed": 1, "temperature": 2, **SHORT},
    {"id": "score", "prompt": "score this", "echo": True, "max_tokens": 0, "logprobs": 1},
    {"id": "bare score", "prompt": "a", "echo": True, "max_tokens": 0},
    {
        "custom_id": "response",
        "url": "/v1/responses",
        "body": {"input": "hi", "max_output_tokens": 6},
    },
    {"custom_id": "message", "url": "/v1/messages", "body": {"messages": HI, **SHORT}},
    {"prompt": "no id", **SHORT},
    {"id": "bad", "prompt": "a", "temperature": -1},
]


@pytest.fixture(scope="module")
def job(llm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    jobs.run(llm, jobs.write_rows(folder / "in", ROWS), folder / "out", receipts=True)
    return folder


@pytest.fixture
def saved(job):
    return {row["custom_id"]: row for row in jobs.results(job / "out")}


def faults(llm, saved, **input):
    verdicts = llm.verify(saved.values(), **input)
    return [(v.id, v.choice, v.reason) for v in verdicts if v.status not in ("verified", "skipped")]


def test_a_whole_job_verifies_with_its_input(llm, job, saved):
    assert faults(llm, saved, input=job / "in") == []
    assert sum(map(bool, llm.verify(job / "out", job / "in"))) == 19
    assert saved["response"]["response"]["body"]["object"] == "response"
    assert saved["message"]["response"]["body"]["type"] == "message"


@pytest.mark.parametrize(
    ("name", "copied", "place"), [("chat", 0, 1), ("text", 2, 3), ("text", 1, 4)]
)
@pytest.mark.parametrize("renumbered", [True, False])
def test_a_choice_that_is_a_copy_of_another_is_wrong(llm, saved, name, copied, place, renumbered):
    body = saved[name]["response"]["body"]
    choices = body["choices"]
    choices[place] = copy.deepcopy(choices[copied]) | ({"index": place} if renumbered else {})
    body["usage"]["completion_tokens"] = sum(len(c["receipt"]["token_ids"]) for c in choices)
    assert [fault[:2] for fault in faults(llm, saved)] == [(name, place)]


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [
        ("one", "two", "its seed is not that of line 4"),
        ("cold", "hot", "its temperature is not that of line 6"),
        ("one", "score", "its prompt is not that of line 4"),
        ("response", "message", "its seed is not that of line 10"),
    ],
)
def test_an_answer_under_another_id_is_wrong(llm, job, saved, name, other, cause):
    saved[name]["response"] = saved[other]["response"]
    assert faults(llm, saved) == []
    [(id, _, reason)] = faults(llm, saved, input=job / "in")
    assert id == name and cause in reason


def test_missing_repeated_and_foreign_rows(llm, job, saved):
    saved["again"], saved["stranger"] = saved["one"], saved["two"] | {"custom_id": "stranger"}
    del saved["hot"], saved["bad"], saved[None], saved["chat"]["response"]["body"]["choices"][1]
    assert [reason for _, _, reason in faults(llm, saved, input=job / "in")] == [
        "line 1 of the input asks for 2 answers, not 1",
        "it is a second answer to line 4 of the input",
        "no row of the input has its id; is --seed the job's?",
        *(f"line {line} of the input has no answer" for line in (7, 12, 13)),
    ]


def test_the_command_names_the_model_that_it_checked(tiny, job, saved, tmp_path, capsys):
    saved["one"]["response"]["body"]["model"] = "a better one"
    del saved["two"]
    jobs.write_rows(tmp_path / "out", saved.values())
    flags = ["--model", str(tiny), "--device=cpu", "--input", str(job / "in")]
    assert main(["verify", str(tmp_path / "out"), *flags]) == 3
    shown = capsys.readouterr().out
    assert (
        f"('one'): verified with {str(tiny)!r}, though it names the model 'a better one'" in shown
    )
    assert "('two'): wrong: line 5 of the input has no answer" in shown


def test_a_scoring_rows_receipt_covers_the_prompts_logprobs(llm, saved):
    [choice] = saved["score"]["response"]["body"]["choices"]
    receipt = choice["receipt"]
    assert (receipt["scores_prompt"], len(receipt["logprob_marks"])) == (
        True,
        2 * len("score this"),
    )
    assert all(llm.verify(receipt))
    other = copy.deepcopy(receipt)
    other["prompt_token_ids"][4] += 1
    [verdict] = llm.verify(other)
    assert (verdict.status, verdict.position) == ("wrong", 4)
    assert not llm.verify(receipt | {"token_ids": [5]})[0]
    choice["logprobs"]["token_logprobs"][3] -= 0.5
    assert faults(llm, saved) == [("score", 0, "the response's logprobs are not the model's")]


@pytest.mark.parametrize("arithmetic", [1, 2])
def test_the_same_weights_in_another_type_verify(tmp_path, arithmetic):
    def engine(name, change):
        path = models.write_model(tmp_path / name) / "model.safetensors"
        save_file({name: change(tensor) for name, tensor in load_file(path).items()}, path)
        return LLM(path.parent, device="cpu", cpus_per_rank=1, arithmetic=arithmetic)

    changes = {"bf16": torch.clone, "f32": torch.Tensor.float, "f16": torch.Tensor.half}
    engines = [engine(*each) for each in (changes | {"other": lambda t: t.float() * 2}).items()]
    results = [own.generate("hi", SamplingParams(seed=1), use_tqdm=False)[0] for own in engines]
    receipts = json.loads(json.dumps([result.receipt() for result in results]))
    for own in engines[:3]:
        *same, other = own.verify(receipts)
        assert all(same) and other.status == "not_checkable"
        assert "other weights" in other.reason and other.reason.count("'") == 4
    for own in engines:
        own.shutdown()
