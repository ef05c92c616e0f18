"""Whatever type a value has at the door, the engine sees a plain one."""

import asyncio
import dataclasses
import itertools
import math
from decimal import Decimal
from enum import IntEnum, StrEnum
from fractions import Fraction

import msgspec
import numpy as np
import pytest
import torch

from lockstep import AsyncLLM, EngineArgs, SamplingParams
from lockstep.api.request.flat_logprobs import FlatLogprobs
from lockstep.scheduler.messages import Request
from tests.bits import bits


class Word(StrEnum):
    STOP = "zq"


class Number(IntEnum):
    FIVE = 5


PLAIN = {
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.75,
    "top_k": 5,
    "min_p": 0.125,
    "seed": 5,
    "repetition_penalty": 1.25,
    "frequency_penalty": 0.5,
    "presence_penalty": -0.5,
    "logit_bias": {5: -math.inf, 7: 1.5},
    "allowed_token_ids": list(range(3, 99)),
    "bad_words": ["zq"],
    "stop": ["zq"],
    "stop_token_ids": [200, 201],
    "ignore_eos": True,
    "min_tokens": 5,
    "max_tokens": 5,
    "logprobs": 5,
    "prompt_logprobs": 5,
    "truncate_prompt_tokens": 5,
}
PROMPT = list(range(10, 20))


def dressed(value, integer, number, flag, text, sequence):
    kinds = {int: integer, float: number, bool: flag, str: text, list: sequence}
    if isinstance(value, dict):
        return {integer(key): number(item) for key, item in value.items()}
    return kinds[type(value)](value)


def tensor(values):
    return [Word(v) for v in values] if isinstance(values[0], str) else torch.tensor(values)


def scalars(values):
    return [np.str_(v) if isinstance(v, str) else torch.tensor(v) for v in values]


DRESSES = {
    "numpy": (np.int16, np.float32, np.bool_, np.str_, np.array),
    "0-d arrays": (np.uint64, np.array, np.array, np.array, scalars),
    "torch": (torch.tensor, lambda x: torch.tensor(x).bfloat16(), torch.tensor, Word, tensor),
    "decimal": (lambda x: Number(x) if x == 5 else x, Decimal, int, Word, tuple),
    "long double": (np.int64, np.longdouble, bool, str, lambda x: np.array(x, object)),
}


@pytest.mark.parametrize("dress", DRESSES.values(), ids=DRESSES)
def test_other_types_cross_the_wire_and_give_the_same_bits(llm, dress):
    fields = {name: dressed(value, *dress) for name, value in PLAIN.items()}
    prompt = {"prompt_token_ids": dressed(PROMPT, *dress), "cache_salt": dressed("zq", *dress)}
    assigned = SamplingParams()
    vars(assigned).update(fields)
    [expected] = llm.generate([PROMPT], SamplingParams(**PLAIN), use_tqdm=False)
    for params in (SamplingParams(**fields), assigned):
        prepared = llm.llm_engine.prepare(prompt, params)
        request = Request(0, prepared.prompt, prepared.sampling, prepared.cache_salt)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=Request) == request
        [result] = llm.generate([prompt], params, use_tqdm=False)
        assert bits(result) == bits(expected)
        assert msgspec.json.encode(result.receipt()["token_ids"])


ODD = [
    *(None, True, -1, 1.5, math.nan, math.inf, 10**5000, 1j, Fraction(1, 3), Decimal("NaN")),
    *("", "a", "\ud800", b"a", [], [None], [[1]], [2**64], ["\ud800"], {}, {"a": 1}, {1: None}),
    *({1.5: 1}, {1}, object(), int, np.array([1, 2]), np.array([[1.5]]), np.datetime64("2020")),
    *(torch.tensor([1.0, 2.0]), torch.empty(2, device="meta"), [np.array([1, 2])]),
]


def test_any_value_of_any_field_is_answered_or_refused_alone(llm):
    cases = [(value, SamplingParams(max_tokens=1)) for value in ODD]
    for key, value in itertools.product(("prompt", "prompt_token_ids", "cache_salt"), ODD):
        cases.append(({"prompt": "a", key: value}, SamplingParams(max_tokens=1)))
    for field, value in itertools.product(dataclasses.fields(SamplingParams), ODD):
        cases.append(("a", params := SamplingParams(max_tokens=1)))
        setattr(params, field.name, value)
    engine, outcomes = llm.llm_engine, set()
    for prompt, params in cases:
        try:
            prepared = engine.prepare(prompt, params)
        except ValueError as error:
            outcomes.add("refused")
            assert len(str(error)) < 400
            continue
        outcomes.add("taken")
        request = Request(0, prepared.prompt, prepared.sampling, prepared.cache_salt)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=Request) == request
    assert outcomes == {"refused", "taken"}


@pytest.mark.parametrize("endless", [itertools.repeat(1), range(10**15)], ids=["iterator", "range"])
def test_a_list_with_no_end_is_refused(endless, monkeypatch):
    monkeypatch.setattr("lockstep.scheduler.plain._LONGEST_LIST", 1000)
    with pytest.raises(ValueError, match="stop_token_ids has more than 1000 items"):
        SamplingParams(stop_token_ids=endless)


def test_vllms_fields_are_taken_at_their_defaults():
    off = """
        watermarking seed stop stop_token_ids logprobs prompt_logprobs prompt_logprob_token_ids
        prompt_logprob_start logprob_token_ids stream_interval _eos_token_id structured_outputs
        logit_bias allowed_token_ids extra_args bad_words _bad_words_token_ids best_of
        skip_reading_prefix_cache thinking_token_budget repetition_detection trace_decode_token_ids
        logits_processors guided_decoding truncate_prompt_tokens
    """
    false = "ignore_eos flat_logprobs include_stop_str_in_output skip_clone _watermarking_skipped"
    zero = """
        presence_penalty frequency_penalty top_k min_p min_tokens output_text_buffer_length
        routed_experts_prompt_start output_kind
    """
    true = "detokenize skip_special_tokens spaces_between_special_tokens"
    one = "n repetition_penalty temperature top_p"
    defaults = {"max_tokens": 16, "_all_stop_token_ids": set()}
    for names, value in ((off, None), (false, False), (zero, 0), (true, True), (one, 1)):
        defaults |= dict.fromkeys(names.split(), value)
    assert (
        SamplingParams(**defaults) == SamplingParams.from_optional(**defaults) == SamplingParams()
    )
    for name in ("thinking_token_budget", "prompt_logprob_start", "watermarking"):
        with pytest.raises(ValueError, match=f"does not support {name}"):
            SamplingParams(**{name: 1})


def test_flat_logprobs_read_as_the_lists_do(llm):
    each = [SamplingParams(**PLAIN, flat_logprobs=flat) for flat in (False, True)]
    listed, flat = llm.generate([PROMPT] * 2, each, use_tqdm=False)
    tables = flat.outputs[0].logprobs
    assert isinstance(tables, FlatLogprobs) and flat.prompt_logprobs[0] is None
    assert bits(flat) == bits(listed)
    assert (tables[-1], tables[1:3]) == (listed.outputs[0].logprobs[-1], list(tables)[1:3])


def test_settings_may_be_numpy_or_torch_scalars():
    args = EngineArgs(
        np.str_("model"),
        seed=torch.tensor(3),
        gpu_memory_utilization=np.float32(0.5),
        enforce_eager=np.True_,
    )
    assert args == EngineArgs("model", seed=3, gpu_memory_utilization=0.5, enforce_eager=True)


def test_what_the_caller_changes_later_reaches_no_request(llm):
    engine, prompt = llm.llm_engine, list(PROMPT)
    params = SamplingParams(**PLAIN | {"n": 300, "truncate_prompt_tokens": None, "logprobs": None})
    [expected] = llm.generate([prompt], params, use_tqdm=False)
    engine.add_request(np.int64(7), prompt, params)
    prompt.clear(), params.allowed_token_ids.clear(), params.stop.append(None)
    while not (results := engine.step()) or not results[0].finished:
        for result in results:  # The last samples have not started yet.
            result.prompt_token_ids[0] = None
    assert type(results[0].request_id) is int
    assert bits(results[0])[1] == bits(expected)[1]


def test_no_id_and_no_value_ends_an_async_engine(tiny, llm):
    engine = AsyncLLM(EngineArgs(tiny, device="cpu", cpus_per_rank=1))

    async def answer(params, name):
        return [result async for result in engine.generate(np.array(PROMPT), params, name)][-1]

    async def main():
        for name in ([1], {}, math.nan, ([],)):
            with pytest.raises(ValueError, match="request id"):
                await answer(SamplingParams(), name)
        with pytest.raises(ValueError, match="request id"):
            await engine.abort([[1]])
        await engine.abort(np.array([1, 2]))
        shared, tasks = SamplingParams(logit_bias={5: Decimal("-inf")}), []
        for seed in range(3):
            shared.seed = seed
            tasks.append(asyncio.create_task(answer(shared, torch.tensor(seed))))
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks)

    try:
        results = asyncio.run(main())
    finally:
        engine.shutdown()
    each = [SamplingParams(logit_bias={5: -math.inf}, seed=seed) for seed in range(3)]
    expected = llm.generate([PROMPT] * 3, each, use_tqdm=False)
    assert list(map(bits, results)) == list(map(bits, expected))
    assert [result.request_id for result in results] == [0, 1, 2]
