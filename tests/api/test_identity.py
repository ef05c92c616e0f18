"""What a response shows covers all that reaches its answer."""

import json
import shutil
from datetime import datetime
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from lockstep import LLM, SamplingParams
from lockstep.api.batch.state import RefusedError
from lockstep.api.openai import Chunker, Options, prepare_call, response_body
from lockstep.cluster.declaration import SettingError
from tests import models
from tests.batch import jobs

HELLO = [{"role": "user", "content": "Hello"}]
PARAMS = SamplingParams(seed=1, max_tokens=4)


def result_of(llm, params=PARAMS, **options):
    return llm.chat(HELLO, params, use_tqdm=False, **options)[0]


def parts_that_differ(one, other):
    assert one.keys() == other.keys()
    return [part for part in one if one[part] != other[part]]


def edited(name, **fields):
    return lambda folder: models.edit_json(folder / name, **fields)


CHANGES = [
    ("tokenizer", edited("tokenizer.json", normalizer={"type": "Lowercase"}), {}),
    ("tokenizer", edited("tokenizer_config.json", eos_token="<|user|>"), {}),
    ("chat_template", lambda f: (f / "chat_template.jinja").write_text("{{ messages }}"), {}),
    ("chat_template", None, {"chat_template": "{{ messages }}"}),
    ("generation_config", edited("generation_config.json", temperature=0.1), {}),
    ("generation_config", edited("generation_config.json", eos_token_id=[2, 9]), {}),
    ("generation_config", None, {"override_generation_config": {"top_k": 3}}),
    ("max_model_len", None, {"max_model_len": 500}),
]


@pytest.mark.parametrize(("part", "change", "settings"), CHANGES)
def test_a_change_shows_in_its_own_part_and_is_named(llm, tiny, tmp_path, part, change, settings):
    folder = shutil.copytree(tiny, tmp_path / "model")
    rows = jobs.write_rows(tmp_path / "in", [{"prompt": "a", "max_tokens": 1}])
    jobs.run(llm, rows, tmp_path / "out")
    if change:
        change(folder)
    with LLM(folder, device="cpu", **settings) as changed:
        ours, theirs = result_of(llm), result_of(changed)
        with pytest.raises(
            RefusedError, match=f"one in (the )?{part.replace('_', '.')}[^;]*;"
        ) as e:
            jobs.run(changed, rows, tmp_path / "out")
    assert " and " not in str(e.value)
    assert ours.fingerprint == theirs.fingerprint
    assert parts_that_differ(ours.identity, theirs.identity) == [part]
    [verdict] = llm.verify(theirs.receipt())
    assert verdict.differs == (part,)
    if part == "tokenizer":
        assert verdict.status == "not_checkable" and "in the tokenizer" in verdict.reason
    else:  # The receipt has the prompt's ids and the resolved parameters.
        assert verdict


def test_what_reaches_no_answer_does_not_show(llm, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "elsewhere")
    models.edit_json(
        folder / "generation_config.json", transformers_version="9.9", eos_token_id=2.0
    )
    models.edit_json(folder / "tokenizer_config.json", model_max_length=float("nan"))
    with LLM(folder, device="cpu", max_num_seqs=3, enable_prefix_caching=False) as other:
        assert result_of(other).identity == result_of(llm).identity


def test_a_calls_own_template_shows(llm):
    own = result_of(llm, chat_template="{{ messages }}").identity
    assert parts_that_differ(own, result_of(llm).identity) == ["chat_template"]


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({}, []),
        ({"reasoning_parser": "qwen3"}, ["parsers"]),
        ({"tool_call_parser": "hermes"}, ["parsers"]),
        ({"default_chat_template_kwargs": {"enable_thinking": False}}, ["chat_template"]),
        ({"defaults": {"temperature": 0.2}}, ["generation_config"]),
        ({"date": datetime(2020, 1, 1)}, []),  # This template reads no clock.
    ],
)
def test_a_response_its_chunks_and_its_receipt_show_the_same(llm, options, parts):
    engine, shown = llm.llm_engine, []
    for stream in (False, True):
        body = {"messages": HELLO, "max_tokens": 3, "seed": 1, "receipt": True, "stream": stream}
        call = prepare_call("chat", body, engine, Options(**options))
        engine.add_prepared("one", call.requests[0])
        outputs = []
        while engine.has_unfinished_requests():
            outputs += engine.step()
        if stream:
            chunker = Chunker(call, "id", 0)
            bodies = [chunk for output in outputs for chunk in chunker.chunks(0, output)]
        else:
            bodies = [response_body(call, outputs, "id", 0)]
        shown += [each["identity"] for each in (*bodies, bodies[-1]["choices"][0]["receipt"])]
    assert len(shown) >= 5 and all(identity == shown[0] for identity in shown)
    assert parts_that_differ(shown[0], result_of(llm).identity) == parts


def test_the_date_shows_if_the_template_reads_it(tiny):
    with LLM(tiny, device="cpu", chat_template="{{ strftime_now('%d') }}") as llm:
        served = llm.llm_engine.identities.served
        first, second = (served(Options(date=datetime(2020, 1, day))) for day in (1, 2))
    assert parts_that_differ(first.as_dict(), second.as_dict()) == ["chat_template"]


def test_an_unpinned_date_is_logged_and_is_one_day_in_the_prompt_and_the_identity(
    tiny, monkeypatch, caplog
):
    day = [datetime(2020, 1, 1)]

    def render_at_midnight(*arguments, **options):
        text = render(*arguments, **options | {"date": day[0]})
        day[0] = datetime(2020, 1, 2)
        return text

    with LLM(tiny, device="cpu", chat_template="{{ strftime_now('%d') }}") as llm:
        engine, render = llm.llm_engine, llm.llm_engine.chat.render
        results = [result_of(llm), result_of(llm)]
        assert sum("chat_template_date pins it" in line for line in caplog.messages) == 1
        monkeypatch.setattr(engine.chat, "render", render_at_midnight)
        monkeypatch.setattr("lockstep.api.identity.date", SimpleNamespace(today=lambda: day[0]))
        [request] = prepare_call("chat", {"messages": HELLO}, engine, Options()).requests
        [verdict] = llm.verify(results[0])
    assert request.text == "02"
    assert request.identity == engine.identities.served(Options(date=day[0]))
    assert (verdict.status, list(verdict.differs)) == ("verified", ["chat_template"])


def test_another_grammar_engine_is_named_if_its_masks_differ(llm):
    params = SamplingParams(seed=1, structured_outputs={"regex": "[a-c]{4}"})
    receipt = result_of(llm, params).receipt()
    assert receipt["identity"]["grammar_engine"] == f"llguidance {version('llguidance')}"
    receipt["identity"]["grammar_engine"] = "llguidance 0.1"
    assert all(llm.verify(receipt))
    receipt["sampling"]["grammar"] = receipt["sampling"]["grammar"].replace("a-c", "x-z")
    [verdict] = llm.verify(receipt)
    assert verdict.status == "not_checkable"
    assert "the grammar engine ('llguidance 0.1' there" in verdict.reason


def test_an_identity_cannot_be_dropped_or_changed_beside_its_receipt(llm, tmp_path):
    rows = jobs.write_rows(tmp_path / "in", [{"prompt": "a"}])
    jobs.run(llm, rows, tmp_path / "out", receipts=True)
    body = jobs.results(tmp_path / "out")[0]["response"]["body"]
    state = json.loads((jobs.state_folder(tmp_path / "out") / "job.json").read_text())
    receipt = body["choices"][0]["receipt"]
    assert (state["lockstep_batch"], receipt["lockstep_receipt"]) == (2, 2)
    assert state["basis"]["identity"] == body["identity"] == receipt["identity"]
    altered = [
        body | {"identity": body["identity"] | {"parsers": "v2 tools=hermes"}},
        {name: value for name, value in receipt.items() if name != "identity"},
        receipt | {"lockstep_receipt": 1},
    ]
    assert [v.status for v in llm.verify([body, *altered])] == ["verified"] + ["wrong"] * 3


@pytest.mark.parametrize("asked", [-1, "-1", "auto"])
def test_max_model_len_auto_is_the_longest_that_fits(llm, tiny, asked, caplog):
    token_bytes = 2 * 2 * 2 * 16 * 2  # layers, KV heads, keys and values, head_dim, bf16
    with LLM(tiny, device="cpu", max_model_len=asked, kv_cache_memory_bytes=128 * token_bytes) as f:
        result = result_of(f, SamplingParams(seed=1, max_tokens=None, ignore_eos=True))
    assert caplog.messages == [
        "max_model_len is 128, the longest that fits; the model's context is 1024"
    ]
    [output] = result.outputs
    assert len(result.prompt_token_ids + output.token_ids) == 128
    assert (output.finish_reason, result.identity["max_model_len"]) == ("length", 128)


def test_max_model_len_auto_is_at_most_the_models(tiny):
    with LLM(tiny, device="cpu", max_model_len="auto") as llm:
        assert llm.llm_engine.model_config.max_model_len == 1024
    for wrong in (0, -2, "automatic", 1.5):
        with pytest.raises(SettingError, match="max_model_len cannot be"):
            LLM(tiny, max_model_len=wrong)
