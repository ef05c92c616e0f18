"""Every family through the engine, on the real GPU backend under Triton's interpreter."""

import numpy as np
import pytest

from lockstep.scheduler.messages import Sampling
from tests import models
from tests.gpu.apart import interpreted
from tests.gpu.ranks import gpu_ranks, quick_start, scores

# The first is longer than the families' windows.
PROMPTS = [[(7 * i) % 250 + 3 for i in range(23)], [9, 200, 31]]
TEMPERATURES = [0.0, 0.9]


def through_llm(model, device):
    from lockstep import LLM, SamplingParams

    params = [
        SamplingParams(temperature=t, seed=5, max_tokens=2, ignore_eos=True) for t in TEMPERATURES
    ]
    options = {"enforce_eager": True, "max_model_len": 64, "generation_config": "vllm"}
    with LLM(model, device=device, **options) as llm:
        results = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], params, use_tqdm=False)
    return [(list(r.outputs[0].token_ids), list(r.outputs[0].token_logprobs)) for r in results]


def through_ranks(ranks, count, **options):
    jobs = [
        (prompt, Sampling(5, 2, models.VOCABULARY, temperature, ignore_eos=True))
        for prompt, temperature in zip(PROMPTS[:count], TEMPERATURES, strict=False)
    ]
    results = scores(ranks, jobs, **options)
    return [([s.token for s in result], [s.logprob for s in result]) for result in results]


# To the kernels these two are as llama3, since rotary angles come from the host.
@pytest.fixture(params=[name for name in models.FAMILIES if name not in ("llama", "llama-yarn")])
def model(request, family_model):
    return family_model(request.param)


@pytest.mark.slow
@interpreted
def test_a_family_agrees_with_the_cpu_and_keeps_its_bits(model):
    with quick_start():
        together = through_llm(model, "cuda")
        two, three = gpu_ranks(model, 2), gpu_ranks(model, 3)
    for (tokens, logprobs), on_cpu in zip(together, through_llm(model, "cpu"), strict=True):
        assert tokens == on_cpu[0], (tokens, on_cpu)
        np.testing.assert_allclose(logprobs, on_cpu[1], atol=0.03)

    # Logprobs are finite and negative, so equal floats have equal bits.
    alone_in_chunks = through_ranks(two, 1, budget=14)
    assert [step.chunks[0].count for step in two.steps if step.chunks] == [14, 9, 1]
    assert alone_in_chunks == together[:1], (alone_in_chunks, together)

    for worker in three.workers:
        worker.decoder.scatter_rows = 1
    scattered = through_ranks(three, 2)
    assert scattered == together, (scattered, together)
    calls = three.workers[2].decoder.group._group.counts
    assert calls["_reduce_scatter_base"] == 4, calls  # The prefill's 26 rows, and not the decode.
