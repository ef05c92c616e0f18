import math

import numpy as np
import pytest

from lockstep import SamplingParams


def test_defaults_are_vllms():
    p = SamplingParams()
    assert (p.n, p.temperature, p.top_p, p.top_k, p.min_p, p.max_tokens) == (1, 1, 1, 0, 0, 16)
    assert SamplingParams(seed=-1, top_k=-1, use_beam_search=False, best_of=1).seed is None


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": math.nan},
        {"temperature": -0.1},
        {"temperature": math.inf},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_p": 1.01},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": 2},
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"seed": 1.5},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"min_tokens": 17},
        {"repetition_penalty": 0},
        {"frequency_penalty": 2.1},
        {"presence_penalty": -3},
        {"logit_bias": {-1: 1.0}},
        {"logit_bias": {1: math.nan}},
        {"logit_bias": [1]},
        {"stop": [""]},
        {"stop": ["a"], "detokenize": False},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": "12"},
        {"allowed_token_ids": []},
        {"bad_words": [3]},
        {"logprobs": -2},
        {"truncate_prompt_tokens": 0},
        {"ignore_eos": "no"},
        {"use_beam_search": True},
        {"best_of": 3},
        {"logits_processors": [print]},
    ],
    ids=str,
)
def test_a_wrong_value_is_refused_by_name(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)


def test_numpy_numbers_and_json_keys_are_taken():
    p = SamplingParams(temperature=np.float32(0.5), seed=np.int64(3), logit_bias={"7": 1}, stop="x")
    assert (p.temperature, p.seed, p.logit_bias, p.stop) == (0.5, 3, {7: 1.0}, ["x"])
    assert type(p.seed) is int


def test_a_clone_shares_nothing_and_is_checked_again():
    p = SamplingParams(stop=["a"])
    p.clone().stop.append("b")
    assert p.stop == ["a"]
    p.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        p.clone()
