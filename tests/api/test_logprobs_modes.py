"""vLLM's four kinds of logprobs, and scores that requests share."""

import json
import math

import numpy as np
import pytest

from lockstep import LLM, SamplingParams
from lockstep.api.batch.state import RefusedError
from tests import models
from tests.batch import jobs
from tests.bits import bits

MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")
PROMPT = [1, *range(5, 30)]


@pytest.fixture(scope="module")
def engines(tiny):
    options = {"device": "cpu", "cpus_per_rank": 1, "arithmetic": 2, "max_logprobs": -1}
    made = {mode: LLM(tiny, logprobs_mode=mode, **options) for mode in MODES}
    yield made
    for llm in made.values():
        llm.shutdown()


def run(llm, prompts=(PROMPT,), **params):
    params = SamplingParams(**{"seed": 5, "max_tokens": 6, "logprobs": -1} | params)
    return llm.generate(list(prompts), params, use_tqdm=False, on_error="raise")


def first_row(result):
    table = result.outputs[0].logprobs[0]
    return np.array([table[token].logprob for token in range(models.VOCABULARY)])


def test_each_mode_holds_what_its_name_says_and_changes_no_token(engines):
    asked = {
        "temperature": 0.5,
        "top_k": 5,
        "logit_bias": {9: 30.0, 10: 29.5},
        "prompt_logprobs": 1,
    }
    raw, processed, logits, cut = results = [run(engines[mode], **asked)[0] for mode in MODES]
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 1
    assert np.ptp(first_row(logits) - first_row(raw)) < 1e-5 < first_row(logits).max()

    wanted = first_row(logits)
    wanted[[9, 10]] += 30, 29.5
    wanted = np.where(wanted >= np.sort(wanted)[-5], wanted * 2, -np.inf)
    wanted[wanted < wanted.max() - 40 * math.log(2)] = -np.inf  # They have no weight.
    np.testing.assert_allclose(first_row(cut), wanted, rtol=1e-6)
    total = np.logaddexp.reduce(wanted)
    np.testing.assert_allclose(first_row(processed), wanted - total, atol=1e-4)
    assert raw.prompt_logprobs == processed.prompt_logprobs != logits.prompt_logprobs
    assert logits.prompt_logprobs == cut.prompt_logprobs


@pytest.mark.parametrize("temperature", [0, 1])
def test_with_nothing_to_process_the_modes_are_one(engines, temperature):
    raw, processed = (run(engines[mode], temperature=temperature)[0] for mode in MODES[:2])
    assert bits(raw) == bits(processed)


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_receipt_names_its_mode_and_any_engine_verifies_it(engines, mode):
    [result] = run(engines[mode], temperature=0.7, top_p=0.8, logprobs=None)
    receipt, verify = result.receipt(), engines["raw_logprobs"].verify
    assert (receipt["lockstep_receipt"], receipt["sampling"]["logprobs_mode"]) == (3, mode)
    assert verify(receipt)[0]
    assert "version 2 has no logprobs_mode" in verify(receipt | {"lockstep_receipt": 2})[0].reason
    del receipt["sampling"]["logprobs_mode"]
    assert verify(receipt)[0].status == "wrong"


def test_a_job_writes_masked_tokens_as_json_and_keeps_its_mode(engines, tmp_path):
    body = {"prompt": "a", "max_tokens": 3, "seed": 1, "top_k": 2, "logprobs": 4}
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    jobs.run(engines["processed_logprobs"], rows, out, receipts=True)
    assert "-9999.0" in out.read_text() and all(engines["raw_logits"].verify(out))
    with pytest.raises(RefusedError, match="logprobs_mode"):
        jobs.run(engines["raw_logprobs"], rows, out, receipts=True)


@pytest.mark.parametrize("shared", [500, 512])
def test_endings_share_the_scores_of_their_prompt_and_keep_their_bits(engines, tiny, shared):
    prompt = [1, *np.random.default_rng(shared).integers(3, 260, shared - 1).tolist()]
    endings = [prompt + [ending] * 5 for ending in range(5, 9)]
    asked = {"max_tokens": 1, "logprobs": None, "prompt_logprobs": 1}
    together = run(engines["raw_logprobs"], endings, **asked)
    assert [result.num_cached_tokens for result in together] == [0, 448, 448, 448]
    other = run(engines["raw_logprobs"], endings[:1], **asked | {"prompt_logprobs": 2})
    with LLM(tiny, device="cpu", arithmetic=2, enable_prefix_caching=False) as plain:
        assert list(map(bits, together)) == list(map(bits, run(plain, endings, **asked)))
        assert bits(*other) == bits(*run(plain, endings[:1], **asked | {"prompt_logprobs": 2}))
