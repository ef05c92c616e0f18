"""An engine that checks its own answers, and one that takes priorities."""

import json
import random

import pytest

from lockstep import LLM, SamplingParams
from lockstep.kernels.cpu.backend import CpuBackend
from tests.bits import bits
from tests.training.weights import nudged

KINDS = [
    {"temperature": 0},
    {"top_p": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.2, "min_tokens": 5},
    {"stop": ["e", "t", "a"], "logprobs": 2},
    {"n": 2, "bad_words": ["a"], "logit_bias": {2: 4}},
    {"allowed_token_ids": [5, 6], "prompt_logprobs": 0},
    {"structured_outputs": {"regex": "[a-c]{3,9}-"}, "stop": ["b"]},
]


def engine(folder, **settings):
    return LLM(folder, device="cpu", cpus_per_rank=1, **settings)


def answer(llm, count, longest=20):
    rng = random.Random(count)
    prompts = [[9] * 70 * (at % 2) + rng.choices(range(3, 259), k=9) for at in range(count)]
    params = [
        SamplingParams(seed=at, max_tokens=rng.randint(5, longest), **rng.choice(KINDS))
        for at in range(count)
    ]
    return llm.generate(prompts, params, use_tqdm=False, on_error="raise")


@pytest.mark.parametrize(
    ("family", "count", "settings"),
    [
        ("gemma2", 100, {"logprobs_mode": "processed_logprobs"}),
        ("qwen3_5", 100, {}),
        pytest.param("llama", 10_000, {}, marks=pytest.mark.slow),
    ],
)
def test_sound_answers_raise_no_alarm(family_model, family, count, settings):
    with engine(family_model(family), audit_fraction=1, **settings) as llm:
        answers = sum(len(result.outputs) for result in answer(llm, count))
        audits = llm.llm_engine.status().audits
    assert (audits.done, audits.failed, audits.skipped) == (answers, 0, 0)


def test_a_share_is_audited_and_no_answer_changes(tiny, llm):
    with engine(tiny, audit_fraction=0.1) as audited:
        results = answer(audited, 60)
        assert audited.llm_engine.status().audits.done == sum(len(r.outputs) for r in results) // 10
    assert list(map(bits, results)) == list(map(bits, answer(llm, 60)))


def test_one_wrong_sum_is_logged_with_a_receipt_that_does_not_verify(tiny, monkeypatch, caplog):
    sound, calls = CpuBackend.exact_matmul, iter(range(10**9))

    def faulty(*arguments):
        sums = sound(*arguments)
        sums[0, 3] += (next(calls) == 14) << 16
        return sums

    with engine(tiny, audit_fraction=1, enforce_eager=True) as llm:
        monkeypatch.setattr(CpuBackend, "exact_matmul", faulty)
        llm.generate("hi", SamplingParams(seed=1, max_tokens=9, ignore_eos=True), use_tqdm=False)
        audits = llm.llm_engine.status().audits
        assert (audits.done, audits.failed) == (1, 1)
        [message] = [record.getMessage() for record in caplog.records if "audit" in record.msg]
        assert "at token 3" in message
        [verdict] = llm.verify(json.loads(message.partition("The receipt: ")[2]))
        assert (verdict.status, verdict.position) == ("wrong", 3)


def test_an_update_raises_no_alarm(tiny):
    with engine(tiny, audit_fraction=1) as llm:
        (own := llm.llm_engine).add_request("one", [9] * 200, SamplingParams(max_tokens=2))
        while own.has_unfinished_requests():
            own.step()
        llm.update_weights(nudged(tiny).named_parameters())
        llm.generate("hi", use_tqdm=False)
        audits = own.status().audits
    assert (audits.done, audits.failed, audits.skipped) == (1, 0, 1)


def test_priority_orders_the_answers_and_changes_no_bit(tiny, llm):
    params, prompts = SamplingParams(seed=1, max_tokens=4), ["a", "b", "c"]
    wanted = list(map(bits, llm.generate(prompts, params, use_tqdm=False)))
    with engine(tiny, scheduling_policy="priority", max_num_seqs=1) as ranked:
        results = ranked.generate(prompts, params, use_tqdm=False, priority=[2, 1, 0])
        assert list(map(bits, results)) == wanted
        own, order = ranked.llm_engine, []
        for prompt, priority in zip(prompts, [0, 7, -7], strict=True):
            own.add_request(prompt, prompt, params, priority=priority)
        while own.has_unfinished_requests():
            order += [result.request_id for result in own.step() if result.finished]
        assert order == ["c", "a", "b"]
        with pytest.raises(ValueError, match="3 prompts and 1 priorities"):
            ranked.generate(prompts, priority=[1])
    with pytest.raises(ValueError, match='without scheduling_policy="priority"'):
        llm.generate(prompts, priority=[0, 1, 2])
