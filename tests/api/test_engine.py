"""LLM, LLMEngine and AsyncLLM, as programs written for vLLM use them."""

import asyncio
import gc
import importlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lockstep import (
    LLM,
    AsyncLLM,
    ClusterError,
    EngineArgs,
    LLMEngine,
    SamplingParams,
    TokensPrompt,
)
from lockstep.sampling_params import RequestOutputKind
from lockstep.workers.model.decoder import Decoder
from tests.bits import bits

PARAMS = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=2)
ENDLESS = SamplingParams(seed=1, max_tokens=900, ignore_eos=True)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("", "LLM LLMEngine AsyncLLM EngineArgs FlexibleArgumentParser SamplingParams"),
        ("", "RequestOutput CompletionOutput TokensPrompt AsyncEngineArgs RankMismatchError"),
        (".sampling_params", "SamplingParams StructuredOutputsParams RequestOutputKind"),
        (".outputs", "RequestOutput CompletionOutput"),
        (".engine.arg_utils", "EngineArgs AsyncEngineArgs"),
        (".engine.llm_engine", "LLMEngine"),
        (".engine.async_llm_engine", "AsyncLLMEngine"),
        (".v1.engine.async_llm", "AsyncLLM"),
        (".utils", "FlexibleArgumentParser random_uuid"),
        (".utils.argparse_utils", "FlexibleArgumentParser"),
        (".inputs", "TokensPrompt TextPrompt"),
        (".logprobs", "Logprob"),
        (".lora.request", "LoRARequest"),
        (".tokenizers", "get_tokenizer"),
        (".renderers.hf", "resolve_chat_template"),
    ],
)
def test_vllms_import_paths(module, names):
    found = importlib.import_module("lockstep" + module)
    assert all(callable(getattr(found, name)) for name in names.split())


def test_every_form_of_prompt(llm, capsys):
    [text] = llm.generate("hello", PARAMS)
    assert "Processed prompts" in capsys.readouterr().err
    ids = text.prompt_token_ids
    forms = [["hello"], ids, [ids], np.array([ids]), TokensPrompt(prompt_token_ids=ids)]
    for form in [*forms, {"prompt": "hello"}, [{"prompt_token_ids": ids}], iter(["hello"])]:
        assert [bits(result) for result in llm.generate(form, PARAMS, use_tqdm=False)] == [
            bits(text)
        ]
    assert bits(
        llm.generate(prompt_token_ids=[ids], sampling_params=PARAMS, use_tqdm=False)[0]
    ) == bits(text)
    assert llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""
    with pytest.raises(ValueError, match="2 prompts and 1 sampling"):
        llm.generate(["a", "b"], [PARAMS])


def test_the_shape_of_a_result(llm):
    [result] = llm.generate("hi", SamplingParams(temperature=0, logprobs=2, prompt_logprobs=0))
    [output] = result.outputs
    assert result.finished and output.finished()
    assert result.fingerprint == llm.fingerprint and result.seed == output.seed is not None
    assert [
        entry and [e.decoded_token for e in entry.values()] for entry in result.prompt_logprobs
    ] == [None, ["h"], ["i"]]
    assert output.cumulative_logprob == sum(output.token_logprobs) < 0
    for token, logprob, entry in zip(
        output.token_ids, output.token_logprobs, output.logprobs, strict=True
    ):
        assert [e.rank for e in entry.values()] == [1, 2]
        assert entry[token].logprob == logprob == max(e.logprob for e in entry.values())


def test_stepping_by_hand(tiny, llm):
    engine = LLMEngine.from_engine_args(EngineArgs(model=tiny, max_num_batched_tokens=4))
    assert engine.step() == [] and not engine.has_unfinished_requests()
    unseeded = SamplingParams(max_tokens=3)
    engine.add_request("kept", "hello", PARAMS)
    engine.add_request("aborted", "hello", ENDLESS)
    for name, prompt in (("kept", "taken id"), ("long", "x" * 2000)):
        with pytest.raises(ValueError):
            engine.add_request(name, prompt, unseeded)
    assert engine.get_num_unfinished_requests() == 2

    outputs = [output for _ in range(6) for output in engine.step()]
    engine.abort_request(["aborted", "unknown"])
    while engine.has_unfinished_requests():
        outputs += engine.step()
    kept = [output for output in outputs if output.request_id == "kept"]
    assert [output.finished for output in kept] == [False] * (len(kept) - 1) + [True]
    assert len(kept[0].outputs[0].token_ids) == 1
    assert bits(kept[-1]) == bits(llm.generate("hello", PARAMS)[0])
    assert engine.status().replicas[0].kv_usage == 0

    engine.add_request("now", "taken id", unseeded)  # The refusal used up no seed.
    assert engine.abort("now")[0].seed == LLM(tiny).generate("taken id", unseeded)[0].seed


def test_ctrl_c_within_a_step_leaves_the_engine_usable(tiny, monkeypatch):
    llm, logits, calls = LLM(tiny), Decoder.logits, iter(range(5, -999, -1))
    expected = bits(llm.generate("a" * 100, PARAMS)[0])

    def interrupted(self, hidden):
        if next(calls) == 0:
            raise KeyboardInterrupt
        return logits(self, hidden)

    monkeypatch.setattr(Decoder, "logits", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a" * 100, "b"], ENDLESS)
    assert not llm.llm_engine.has_unfinished_requests()
    assert bits(llm.generate("a" * 100, PARAMS)[0]) == expected


def test_several_engines_at_once_and_one_from_several_threads(family_model, llm):
    engines = [LLM(family_model("gemma2")), LLM(family_model("qwen3")), llm, llm]
    expected = [bits(engine.generate("hello", ENDLESS)[0]) for engine in engines]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda e: bits(e.generate("hello", ENDLESS)[0]), engines)) == expected


def test_shutdown_frees_the_weights_and_says_so_afterwards(tiny):
    with LLM(tiny) as llm:
        llm.generate("a", PARAMS)
        worker = weakref.ref(llm.llm_engine._deployment._worker.result())
    llm.shutdown()
    gc.collect()
    assert worker() is None
    with pytest.raises(ClusterError, match="shut down"):
        llm.generate("a")


def test_streaming_with_asyncio(tiny, llm):
    engine = AsyncLLM.from_engine_args(EngineArgs(tiny))
    deltas = SamplingParams(
        seed=1, max_tokens=900, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )

    async def collect(name, params, prompt="hello"):
        return [output async for output in engine.generate(prompt, params, name)]

    async def main():
        whole, parts = await asyncio.gather(collect("a", PARAMS), collect("b", deltas))
        expected = llm.generate(["hello"] * 2, [PARAMS, ENDLESS], use_tqdm=False)
        assert bits(whole[-1]) == bits(expected[0])
        assert "".join(part.outputs[0].text for part in parts) == expected[1].outputs[0].text
        with pytest.raises(ValueError, match="max_model_len"):
            await collect("c", PARAMS, "x" * 2000)

        many = SamplingParams(
            n=600, max_tokens=900, ignore_eos=True, output_kind=deltas.output_kind
        )
        stream = engine.generate("hello", many, "d")
        await anext(stream)
        await engine.abort("d")
        assert [output async for output in stream][-1].outputs[-1].finish_reason == "abort"

        stream = engine.generate("hello", many, "e")
        await anext(stream)
        await stream.aclose()
        await collect("e", PARAMS)  # Its id is free again.
        assert engine.status().replicas[0].requests == 0

        stream = engine.generate("hello", many, "f")
        await anext(stream)
        engine.shutdown()
        with pytest.raises(ClusterError, match="shut down"):
            [output async for output in stream]

    asyncio.run(main())
