"""Determinism costs no accuracy."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lockstep.scheduler.messages import Sampling
from tests.models import SMOL
from tests.threaded import ThreadedRanks


def test_kl_from_float32_is_at_most_a_third_of_bf16_transformers():
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()[500:900])
    prompt = AutoTokenizer.from_pretrained(SMOL).encode(text)[:192]

    def theirs(dtype):
        with torch.no_grad():
            return AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)(
                torch.tensor([prompt])
            ).logits[0]

    group, pieces = ThreadedRanks(SMOL, threads=2), []
    decoder = group.workers[0].decoder
    logits = decoder.logits
    decoder.logits = lambda hidden: pieces.append(logits(hidden).copy()) or pieces[-1]
    group.updates([(prompt, Sampling(0, 1, 49152, prompt_logprobs=0))])

    exact = theirs(torch.float32).double().log_softmax(-1)
    ours, bf16 = (
        (exact.exp() * (exact - other.double().log_softmax(-1))).sum(-1).mean().item()
        for other in (torch.tensor(np.vstack(pieces)), theirs(torch.bfloat16))
    )
    print(f"mean KL: {ours:.2e}, and {bf16:.2e} for bf16 transformers")
    assert 0 < ours <= bf16 / 3
