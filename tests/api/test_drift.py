"""What makes other engines drift changes nothing here."""

import random

import pytest

from lockstep import LLM, SamplingParams
from lockstep.sampling_params import RequestOutputKind
from tests.bits import bits

LONG = "The quick brown fox jumps over the lazy dog. " * 6


def params(**fields):
    return SamplingParams(
        **{"seed": 1, "max_tokens": 24, "ignore_eos": True, "logprobs": 3} | fields
    )


def generate(llm, prompts, sampling):
    return llm.generate(prompts, sampling, use_tqdm=False)


def test_two_prompts_of_different_lengths_alone_and_together(smol):
    prompts = ["Hello, my name is", "Write a long story about a lighthouse keeper who finds a map:"]
    greedy = SamplingParams(temperature=0, max_tokens=200, use_beam_search=False, ignore_eos=True)
    alone = [bits(generate(smol, prompt, greedy)[0]) for prompt in prompts]
    assert [bits(result) for result in generate(smol, prompts, greedy)] == alone


def test_beside_requests_with_other_parameters(llm):
    others = [
        params(top_k=2),
        params(repetition_penalty=1.5, presence_penalty=1),
        params(logprobs=20),
    ]
    together = generate(llm, ["abc"] * 4, [*others, params()])
    assert bits(together[-1]) == bits(generate(llm, "abc", params())[0])
    assert bits(together[0]) != bits(together[-1])


@pytest.mark.parametrize("length", [128, 129, 150])
def test_a_cold_and_a_warm_prefix_cache(llm, length):
    prompt = llm.get_tokenizer().encode(LONG)[:length]
    assert llm.reset_prefix_cache()
    cold, warm = (generate(llm, prompt, params())[0] for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, (length - 1) // 64 * 64)
    assert bits(cold) == bits(warm)
    salted = generate(llm, {"prompt_token_ids": prompt, "cache_salt": "x"}, params())[0]
    assert (salted.num_cached_tokens, bits(salted)) == (0, bits(cold))


@pytest.mark.parametrize("caching", [True, False])
def test_preemption(llm, tiny, caching):
    prompts = [LONG[i : 60 + 9 * i] for i in range(8)]
    each = params(max_tokens=120, frequency_penalty=0.5, prompt_logprobs=1)
    small = {"kv_cache_memory_bytes": 6 * 64 * 256, "max_num_batched_tokens": 50}
    with LLM(tiny, enable_prefix_caching=caching, **small) as tight:
        results = generate(tight, prompts, each)
        assert tight.llm_engine.status().preemptions > 2
    assert list(map(bits, results)) == list(map(bits, generate(llm, prompts, each)))


def test_an_answer_sent_back_as_a_prompt_has_the_bits_that_decoding_gave(smol):
    [first] = generate(smol, "Once upon a time", params(max_tokens=70))
    answer = first.outputs[0]
    [again] = generate(smol, first.prompt_token_ids + answer.token_ids, params(prompt_logprobs=3))
    assert again.prompt_logprobs[0] is None
    assert again.prompt_logprobs[len(first.prompt_token_ids) :] == answer.logprobs


def test_children_differ_and_each_is_a_lone_request_with_the_next_seed(llm):
    [parent] = generate(llm, "abc", params(n=4, seed=7, prompt_logprobs=0))
    assert [o.index for o in parent.outputs] == [0, 1, 2, 3]
    assert len({tuple(o.token_ids) for o in parent.outputs}) == 4
    for index, child in enumerate(bits(parent)[1]):
        lone = bits(generate(llm, "abc", params(seed=7 + index, prompt_logprobs=0))[0])
        assert lone == (bits(parent)[0], [child])


def test_unseeded_requests_differ_replay_from_their_seed_and_repeat_in_a_new_engine(tiny):
    unseeded, runs = params(seed=None), []
    for prompts in (["a"] * 4 + ["b"], ["b"] + ["a"] * 4):
        with LLM(tiny) as llm:
            runs.append(sorted(generate(llm, prompts, unseeded), key=lambda r: r.prompt))
            assert bits(generate(llm, "a", params(seed=runs[0][2].seed))[0]) == bits(runs[0][2])
    assert len({tuple(r.outputs[0].token_ids) for r in runs[0]}) == 5
    assert list(map(bits, runs[0])) == list(map(bits, runs[1]))
    with LLM(tiny, seed=1) as llm:
        assert bits(generate(llm, "a", unseeded)[0]) != bits(runs[0][0])


def test_drafts_save_steps_and_change_no_bit(tiny):
    sampling = params(max_tokens=300, allowed_token_ids=[5, 6, 7], frequency_penalty=0.05)
    sampling.bad_words, results, steps = ["##"], [], []
    for config in (None, {"num_speculative_tokens": 0}):
        with LLM(tiny, speculative_config=config) as llm:
            llm.llm_engine.add_request("a", "abc", sampling)
            outputs = []
            while llm.llm_engine.has_unfinished_requests():
                outputs += llm.llm_engine.step()
        results.append(bits(outputs[-1]))
        steps.append(len(outputs))
    assert results[0] == results[1]
    assert steps[0] < steps[1] == 300


@pytest.mark.parametrize("load", [0, 12])
def test_a_stop_string_that_spans_tokens_streamed_or_not(smol, load):
    prompt, greedy = "1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4,", {"temperature": 0, "stop": [", 7", "zzz"]}
    [whole] = generate(smol, prompt, params(**greedy))
    assert (whole.outputs[0].text, whole.outputs[0].stop_reason) == (" 5, 6", ", 7")
    assert smol.get_tokenizer().decode(whole.outputs[0].token_ids) == " 5, 6, 7"

    engine, rng, deltas = smol.llm_engine, random.Random(0), []
    engine.add_request("it", prompt, params(**greedy, output_kind=RequestOutputKind.DELTA))
    for other in range(load):
        engine.add_request(
            f"other {other}", [rng.randrange(999)], params(max_tokens=rng.randint(1, 9))
        )
    while engine.has_unfinished_requests():
        deltas += [o.outputs[0] for o in engine.step() if o.request_id == "it"]
    assert "".join(delta.text for delta in deltas) == " 5, 6"
    assert [token for delta in deltas for token in delta.token_ids] == whole.outputs[0].token_ids
    assert [entry for delta in deltas for entry in delta.logprobs] == whole.outputs[0].logprobs
