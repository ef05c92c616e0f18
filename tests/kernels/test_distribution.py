"""The sampler's frequencies against what transformers' logits processors give."""

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.stats import chisquare

from lockstep.scheduler.messages import Sampling
from tests.kernels.test_sampler import batch_of

WIDTH, DRAWS, PROMPT = 60, 40_000, [3, 7, 7, 11, 40]
LOGITS = np.float32(np.random.default_rng(0).normal(size=WIDTH) * 1.5)

# In the order in which vLLM applies them.
PROCESSORS = {
    "logit_bias": lambda bias: hf.SequenceBiasLogitsProcessor([[[t], b] for t, b in bias]),
    "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
    "temperature": hf.TemperatureLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
}


def p_value(backend, ours, theirs, varied):
    scores = torch.tensor(LOGITS)[None]
    for name, processor in PROCESSORS.items():
        if name in theirs:
            scores = processor(theirs[name])(torch.tensor([PROMPT]), scores)
    expected = scores[0].double().softmax(-1).numpy() * DRAWS
    batch = batch_of([(Sampling(0, 1, WIDTH, **ours), PROMPT, [])], WIDTH)
    batch.rows = np.repeat(batch.rows, DRAWS)
    batch.rows[varied] = np.arange(DRAWS)
    counts = np.bincount(backend.sample(np.tile(LOGITS, (DRAWS, 1)), batch).tokens, minlength=WIDTH)
    assert not counts[expected == 0].any()
    return chisquare(counts[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize("varied", ["seed", "index", "prompt_key"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 1.6, "top_k": 12},
        {"min_p": 0.08, "repetition_penalty": 1.7},
        {"logit_bias": ((3, 2.0), (9, -1.0)), "repetition_penalty": 1.2, "temperature": 1.3}
        | {"min_p": 0.02, "top_k": 30, "top_p": 0.85},
    ],
)
def test_frequencies(backends, options, varied):
    assert p_value(backends[0], options, options, varied) > 1e-3


def test_the_test_notices_a_slightly_wrong_temperature(backends):
    assert p_value(backends[0], {"temperature": 1.05}, {}, "seed") < 1e-6
