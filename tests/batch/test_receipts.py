"""Receipts, and what `verify` makes of true and false ones."""

import copy
import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep import LLM, SamplingParams
from lockstep.scheduler.sampling_params import RequestOutputKind
from lockstep.scheduler.scheduler import Scheduler
from lockstep.workers.worker import Worker
from tests.threaded import ThreadedRanks

PROMPT = "A receipt for this, please. " * 3


def receipt_for(llm, prompt=PROMPT, **fields):
    [result] = llm.generate(prompt, SamplingParams(**{"seed": 3} | fields), use_tqdm=False)
    return result.receipt()


@pytest.fixture
def receipt(llm):
    return receipt_for(llm, max_tokens=40, ignore_eos=True)


def verdict_on(llm, receipt):
    [verdict] = llm.verify(receipt)
    return verdict.status, verdict.position


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"max_tokens": 1},
        {"max_tokens": None},
        {"seed": None, "n": 3},
        {"seed": -2, "n": 3},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 30, "min_p": 0.05},
        {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "presence_penalty": -1.0},
        {"logit_bias": {70: 5.0, 71: -math.inf}},
        {"allowed_token_ids": [70, 71, 72], "bad_words": ["de", "ff"]},
        {"stop": ["e", "tt"], "min_tokens": 9, "max_tokens": 500, "ignore_eos": True},
        {"stop": list("abcdefg"), "include_stop_str_in_output": True},
        {"stop_token_ids": list(range(100)), "min_tokens": 5},
        {"logit_bias": {2: 3.0}, "ignore_eos": True, "skip_special_tokens": False},
        {"detokenize": False, "truncate_prompt_tokens": 5},
        {"structured_outputs": {"regex": "[a-c]{9}-[0-9]{4}"}},
    ],
    ids=str,
)
def test_a_true_receipt_is_plain_json_and_verifies(llm, fields):
    params = SamplingParams(**{"seed": 3, "max_tokens": 40} | fields)
    [result] = llm.generate(PROMPT, params, use_tqdm=False)
    receipts = [result.receipt(index) for index in range(params.n)]
    # A reader that keeps numbers as doubles loses nothing.
    text = json.dumps(receipts, allow_nan=False)
    assert json.loads(text, parse_int=lambda digits: int(float(digits))) == receipts
    assert [verdict.status for verdict in llm.verify(receipts)] == ["verified"] * params.n
    assert [verdict.choice for verdict in llm.verify(result) if verdict] == list(range(params.n))


def test_only_a_whole_answer_has_a_receipt(llm):
    refused, answered = llm.generate(["x" * 2000, "x"], use_tqdm=False)
    with pytest.raises(ValueError, match="refused has no receipt"):
        refused.receipt()
    with pytest.raises(ValueError, match="no output with the index 1"):
        answered.receipt(1)
    llm.llm_engine.add_request("begun", "x", SamplingParams(max_tokens=99, ignore_eos=True))
    [begun], [aborted] = llm.llm_engine.step(), llm.llm_engine.abort("begun")
    for result in (begun, aborted):
        with pytest.raises(ValueError, match="only a whole answer"):
            result.receipt()
    pieces = SamplingParams(max_tokens=1, output_kind=RequestOutputKind.DELTA)
    llm.llm_engine.add_request("pieces", "x", pieces)
    with pytest.raises(ValueError, match="DELTA"):
        llm.llm_engine.step()[0].receipt()
    statuses = [verdict.status for verdict in llm.verify([refused, answered, aborted])]
    assert statuses == ["skipped", "verified", "not_checkable"]


def test_it_takes_one_prefill_and_nothing_from_the_cache(llm, receipt, monkeypatch):
    schedule, chunks = Scheduler.schedule, []

    def watched(self):
        step = schedule(self)
        chunks.extend(step.chunks if step else ())
        return step

    monkeypatch.setattr(Scheduler, "schedule", watched)
    assert all(llm.verify(receipt))
    assert [(c.start, c.count) for c in chunks] == [(0, len(receipt["prompt_token_ids"]) + 39)]


@pytest.mark.parametrize("at", [0, 17, 39])
@pytest.mark.parametrize("token", [None, 265, 10**9])
def test_a_changed_token_is_found_where_it_is(llm, receipt, at, token):
    receipt["token_ids"][at] = token or (receipt["token_ids"][at] + 1) % 261
    assert verdict_on(llm, receipt) == ("wrong", at)


def test_a_changed_text_is_found_at_its_token(llm):
    receipt = receipt_for(llm, allowed_token_ids=list(range(70, 90)))  # One letter each.
    text = receipt["text"]
    for changed, at in ((text[:9] + "?" + text[10:], 9), (text[:5], 5), (text + "!", 16)):
        assert verdict_on(llm, receipt | {"text": changed}) == ("wrong", at)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_changed_seed_is_wrong_even_if_it_draws_the_same(llm, temperature):
    receipt = receipt_for(llm, temperature=temperature)
    receipt["sampling"]["seed"] += 1
    assert verdict_on(llm, receipt)[0] == "wrong"


@pytest.mark.parametrize("length", [1, 25])
@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_truncated_answer_is_wrong_though_all_else_fits(llm, length, reason):
    short = receipt_for(llm, max_tokens=length, ignore_eos=True) | {"finish_reason": reason}
    short["sampling"]["max_tokens"] = 40
    assert verdict_on(llm, short) == ("wrong", length)
    assert verdict_on(llm, short | {"token_ids": []}) == ("wrong", 0)


def test_an_answer_that_goes_past_its_end_is_wrong(llm):
    receipt = receipt_for(llm, allowed_token_ids=list(range(70, 90)))
    tokens, letter = receipt["token_ids"], receipt["text"][6]
    end = receipt["text"].index(letter) + 1
    for change in ({"max_tokens": end}, {"stop": [letter]}, {"eos_token_ids": [tokens[6]]}):
        longer = receipt | {"sampling": receipt["sampling"] | change}
        assert verdict_on(llm, longer) == ("wrong", end)


def test_a_changed_weight_does_not_verify(llm, tiny, tmp_path):
    from safetensors.torch import load_file, save_file

    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.down_proj.weight"][3, 5] += 1 / 64
    save_file(tensors, file)
    with LLM(file.parent, device="cpu") as changed:
        theirs = receipt_for(changed)
    [verdict] = llm.verify(theirs)
    assert verdict.status == "not_checkable" and "other weights" in verdict.reason
    ours = receipt_for(llm)
    assert theirs["token_ids"] == ours["token_ids"]  # Only the bits can tell.
    passed_off = theirs | {name: ours[name] for name in ("fingerprint", "model")}
    assert verdict_on(llm, passed_off) == ("wrong", 0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"device_class": "tpu"}, "another device class ('tpu' there, 'cpu' here)"),
        ({"arithmetic": 99}, "another version of the arithmetic"),
        ({"config": "0" * 64}, "another model config"),
    ],
)
def test_what_cannot_be_checked_here_is_named(llm, receipt, change, named):
    [verdict] = llm.verify(receipt | {"model": receipt["model"] | change})
    assert verdict.status == "not_checkable" and named in verdict.reason


def test_a_later_version_is_not_guessed_at(llm, receipt):
    [verdict] = llm.verify(receipt | {"lockstep_receipt": 4})
    assert verdict.status == "not_checkable" and "version 4" in verdict.reason


def test_a_small_engine_checks_what_fits_it(llm, tiny):
    short = receipt_for(llm, "x", max_tokens=None, logit_bias={2: 4.0})
    long = receipt_for(llm, "x", max_tokens=100, ignore_eos=True)
    with LLM(tiny, device="cpu", max_model_len=64, max_num_batched_tokens=4) as small:
        fits, too_long = small.verify([short, long])
    assert fits and short["sampling"]["max_tokens"] > 1000
    assert too_long.status == "not_checkable" and "max_model_len is 64" in too_long.reason


class _WrongSums(Worker):
    """Rank 1 adds an error to its share of every row-parallel sum, before the ranks add them up."""

    error = 0

    def __init__(self, setup, group, *rest):
        super().__init__(setup, group, *rest)
        backend = self.decoder.backend
        exact_matmul = backend.exact_matmul

        def wrong(*arguments):
            sums = exact_matmul(*arguments)
            np.ravel(sums)[0] += _WrongSums.error if group.rank == 1 else 0
            return sums

        backend.exact_matmul = wrong


def test_a_wrong_partial_sum_passes_the_rank_check_and_fails_verify(llm, tiny, monkeypatch):
    with LLM(tiny, device="cpu") as two_ranks:
        ranks = ThreadedRanks(tiny, 2, worker=_WrongSums)
        two_ranks.llm_engine._deployment._driver = ranks.driver(prefix_caching=False)
        sound = receipt_for(two_ranks, temperature=0)
        monkeypatch.setattr(_WrongSums, "error", 1 << 17)  # 1/128
        corrupted = receipt_for(two_ranks, temperature=0)
    assert corrupted["token_ids"] == sound["token_ids"]
    good, bad = llm.verify([sound, corrupted])
    assert good and bad.status == "wrong" and "bits of its logprob" in bad.reason


_odd = st.sampled_from([None, -1, 0, 272, 2**31 - 1, 2**70, 1e39, math.nan, "", "\ud800", {}, True])
_odd = _odd | st.lists(_odd | st.lists(_odd, max_size=2), max_size=2)


def test_no_malformed_receipt_harms_the_engine(llm):
    true = receipt_for(llm, logit_bias={5: 1.0}, bad_words=["ab"], stop=["zz"], max_tokens=4)
    more = ["top_k", "top_p", "min_p", "min_tokens", "grammar", "allowed_token_ids", "unknown"]
    places = [(None, name) for name in true] + [("model", name) for name in true["model"]]
    places += [("sampling", name) for name in [*true["sampling"], *more]]

    @settings(derandomize=True, deadline=None, max_examples=300, database=None)
    @given(st.sampled_from(places), _odd)
    def check(place, value):
        receipt = copy.deepcopy(true)
        (receipt[place[0]] if place[0] else receipt)[place[1]] = value
        odd, beside = llm.verify([receipt, true])
        assert beside and (place[0] == "sampling" or not odd or receipt == true)

    check()
