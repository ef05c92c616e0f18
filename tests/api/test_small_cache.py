"""An answer with no max_tokens, on a KV cache that is smaller than the context."""

import pytest

from lockstep import LLM, SamplingParams
from lockstep.api.openai import ApiError, Options, prepare_call, response_body
from tests.bits import bits

CHAT = {"messages": [{"role": "user", "content": "hi"}], "seed": 1, "receipt": True}


@pytest.fixture(scope="module")
def small(tiny):
    with LLM(tiny, device="cpu", cpus_per_rank=1, kv_cache_memory_bytes=2 * 64 * 256) as llm:
        yield llm


def respond(llm, body):
    engine = llm.llm_engine
    call = prepare_call("chat", body, engine, Options())
    engine.add_prepared("chat", call.requests[0])
    while not (results := engine.step()):
        pass
    return response_body(call, results, "id", 0, cached_tokens=False)


def test_a_chat_that_ends_in_time_is_what_a_large_cache_gives(small, llm):
    body = CHAT | {"min_tokens": 20, "logit_bias": {"2": 100}}
    response = respond(small, body)
    assert response == respond(llm, body)
    assert response["usage"]["completion_tokens"] == 21


def test_a_chat_that_outgrows_the_cache_fails_with_the_cause(small):
    with pytest.raises(ApiError, match="outgrew the KV cache, which has 128 positions") as raised:
        respond(small, CHAT | {"ignore_eos": True})
    assert raised.value.status == 400


def test_the_edge_of_the_cache(small, llm):
    def one(engine, **fields):
        params = SamplingParams(**{"max_tokens": None, "seed": 1, "ignore_eos": True} | fields)
        return engine.generate([[5] * 100], params, use_tqdm=False)[0]

    fitting, outgrown = one(llm, max_tokens=29), one(small)
    assert bits(one(small, max_tokens=29)) == bits(fitting)
    assert (outgrown.error_code, outgrown.outputs[0].finish_reason) == ("cache_too_small", "error")
    assert outgrown.outputs[0].token_ids == fitting.outputs[0].token_ids
    last = {"min_tokens": 28, "logit_bias": {2: 100}, "ignore_eos": False}
    assert bits(one(small, **last)) == bits(one(llm, **last))
    assert "needs 129 positions" in one(small, min_tokens=30).error


def test_the_models_own_default_length_is_no_reason_to_refuse(tiny):
    settings = {"kv_cache_memory_bytes": 2 * 64 * 256, "device": "cpu", "cpus_per_rank": 1}
    with LLM(tiny, override_generation_config={"max_new_tokens": 500}, **settings) as llm:
        response = respond(llm, CHAT | {"logit_bias": {"2": 100}})
    assert response["choices"][0]["finish_reason"] == "stop"
