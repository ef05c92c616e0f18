"""Trainers' models, and other weights for them."""

import torch
from transformers import AutoModelForCausalLM

from lockstep import LLM, SamplingParams
from tests import models
from tests.bits import digests

PROMPTS = [[1, *range(5, 90)], [1, 9, 8, 7]]
PARAMS = SamplingParams(seed=3, max_tokens=12, ignore_eos=True)


def load(folder, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def nudged(folder, seed=1, dtype=torch.float32):
    model, generator = load(folder, dtype), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += torch.randn(parameter.shape, generator=generator).to(dtype) / 50
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    models.write_tokenizer(folder)
    return folder


def engine(folder, **settings):
    return LLM(folder, **{"device": "cpu", "cpus_per_rank": 1, "arithmetic": 2} | settings)


def answers(llm):
    """Their bits, and the fingerprints that they carry."""
    results = llm.generate(PROMPTS, PARAMS, use_tqdm=False, on_error="raise")
    assert {result.fingerprint for result in results} == {llm.fingerprint}
    return digests(results), llm.fingerprint


def from_disk(model, folder, **settings):
    with engine(saved(model, folder), **settings) as llm:
        return answers(llm)
