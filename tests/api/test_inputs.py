"""Bad input gets a clear error and fails alone."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import LLM, FailedRequestsError, SamplingParams
from tests import models
from tests.bits import bits

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def one(llm, prompt, **fields):
    fields = {"seed": 1, "ignore_eos": True} | fields
    return llm.generate([prompt], SamplingParams(**fields), use_tqdm=False)[0]


def test_a_prompt_that_is_too_long_costs_the_others_nothing(llm, caplog):
    prompts = ["first", "x" * 1500, "third"]
    results = llm.generate(prompts, GREEDY, use_tqdm=False)
    assert [result.prompt for result in results] == prompts
    assert "has 1501 tokens, and max_model_len is 1024" in results[1].error
    assert [output.finish_reason for output in results[1].outputs] == ["error"]
    assert caplog.messages == [f"prompt 1 failed: {results[1].error}"]
    assert not llm.llm_engine.has_unfinished_requests()
    assert llm.llm_engine.status().replicas[0].kv_usage == 0
    clean = llm.generate(prompts[::2], GREEDY, use_tqdm=False)
    assert list(map(bits, results[::2])) == list(map(bits, clean))

    with pytest.raises(FailedRequestsError, match="1 of 3 prompts failed") as raised:
        llm.generate(prompts, GREEDY, use_tqdm=False, on_error="raise")
    assert bits(raised.value.results[2]) == bits(clean[1])


def test_the_edges_of_the_context(llm, smol):
    [last] = one(llm, [5] * 1023, max_tokens=50, min_tokens=9).outputs
    assert (len(last.token_ids), last.finish_reason) == (1, "length")
    assert len(one(llm, [5] * 1000, max_tokens=None).outputs[0].token_ids) == 24
    assert "has 1024 tokens" in one(llm, [5] * 1024).error
    assert "has 1025 tokens" in one(llm, [5] * 1025).error
    assert one(llm, "").prompt_token_ids == [models.BOS]
    assert "empty" in one(llm, []).error
    assert "empty" in one(smol, "").error


def test_truncation_keeps_the_end(llm):
    assert one(llm, list(range(3, 99)), truncate_prompt_tokens=2).prompt_token_ids == [97, 98]
    assert len(one(llm, "x" * 20_000, truncate_prompt_tokens=-1).prompt_token_ids) == 1023


def test_a_huge_prompt_is_not_tokenised_whole(smol, monkeypatch):
    tokenizer, lengths = smol.get_tokenizer(), []
    call = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda s, t, **k: lengths.append(len(t)) or call(s, t, **k)
    )
    for text in ("many words ", " ", "語"):
        error = one(smol, text * (50_000_000 // len(text))).error
        assert ("white space" if text == " " else "characters and more than 8192") in error
    assert 0 < sum(lengths) < 1_000_000
    assert one(smol, " " * 60_000, max_tokens=1, truncate_prompt_tokens=None, n=1).error is None


def test_a_request_that_could_never_fit_the_pool_blocks_nobody(tiny):
    with LLM(tiny, kv_cache_memory_bytes=2 * 64 * 256) as llm:
        each = [SamplingParams(max_tokens=n, ignore_eos=True) for n in (30, 29)]
        refused, answered = llm.generate([[5] * 100] * 2, each, use_tqdm=False)
    assert "needs 129 positions, and the KV cache has 128" in refused.error
    assert len(answered.outputs[0].token_ids) == 29


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ([5, -1], {}, "the prompt has the token id -1"),
        ([272], {}, "token id 272, and this model's are 0 to 271"),
        ([5, 2.0], {}, "has a float"),
        ([True], {}, "has a bool"),
        (b"bytes", {}, "must be text or token ids"),
        (None, {}, "empty"),
        ({"prompt": 3}, {}, "must be strings"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "multi_modal_data"),
        (json.loads('"a\\ud800"'), {}, "lone surrogate at character 1"),
        ({"prompt": "a", "cache_salt": "\ud800"}, {}, "cache_salt has a lone surrogate"),
        ("a", {"logit_bias": {272: 1}}, "logit_bias has the token id 272"),
        ("a", {"stop_token_ids": [10**30]}, "stop_token_ids has the token id"),
        ("a", {"allowed_token_ids": [999]}, "allowed_token_ids has the token id 999"),
        ("a", {"bad_words": [" "]}, "has no tokens"),
        ("a", {"logprobs": 21}, "max_logprobs is 20"),
        ("a", {"n": 10**9}, "at most 16384"),
        ("a", {"allowed_token_ids": [5], "logit_bias": {5: -np.inf}}, "mask every token"),
        ("a", {"allowed_token_ids": [270]}, "mask every token"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_it_fails_alone(llm, prompt, fields, cause):
    bad, good = llm.generate([prompt, "good"], [SamplingParams(**fields), GREEDY], use_tqdm=False)
    assert cause in bad.error
    assert bits(good) == bits(llm.generate("good", GREEDY, use_tqdm=False)[0])


def test_extreme_parameters(llm):
    assert bits(one(llm, "a", temperature=1e-30)) == bits(one(llm, "a", temperature=0))
    assert bits(one(llm, "a", top_k=10**30)) == bits(one(llm, "a"))
    assert bits(one(llm, "a", top_p=5e-324)) == bits(one(llm, "a", temperature=0))
    assert bits(one(llm, "a", seed=2**64 + 5)) == bits(one(llm, "a", seed=5))
    assert len(one(llm, "a", temperature=1e30, min_p=1e-300).outputs[0].token_ids) == 16


def test_an_overflow_fails_its_own_request_at_its_first_position(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][200, 0] = torch.inf
    save_file(tensors, folder / "model.safetensors")
    for budget in (2048, 5):
        with LLM(folder, max_num_batched_tokens=budget) as llm:
            late = SamplingParams(allowed_token_ids=[200], max_tokens=9)
            bad = [5] * 3 + [200] + [5] * 100
            results = llm.generate([bad, [5] * 90, [5], bad], [GREEDY, GREEDY, late, GREEDY])
            assert ["at position 3" in results[i].error for i in (0, 3)] == [True, True]
            assert "at position 1" in results[2].error
            assert results[2].outputs[0].token_ids == [200]  # Earlier tokens stand.
            assert bits(results[1]) == bits(llm.generate([5] * 90, GREEDY)[0])
            assert one(llm, bad).num_cached_tokens == 0


def test_scoring_a_long_prompt_makes_logits_in_pieces(tmp_path):
    folder = models.write_model(tmp_path, vocab_size=50_000, max_position_embeddings=8192)
    with LLM(folder) as llm:
        tracemalloc.start()
        result = one(llm, [3 + i % 250 for i in range(8000)], prompt_logprobs=1, max_tokens=1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert len(result.prompt_logprobs) == 8000
    assert peak < 64 << 20  # A step's logits would be 400 MB.


def test_a_prompt_of_ordinary_excess_is_refused_with_its_exact_length(smol):
    error = one(smol, "word " * 9000).error
    assert "9001 tokens" in error and "8192" in error
