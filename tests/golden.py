"""The answers that pin each arithmetic's bits on every processor. They must not change."""

import json
from pathlib import Path

from lockstep.scheduler.messages import Sampling
from tests.models import VOCABULARY

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def golden(name, arithmetic):
    return GOLDEN[name if arithmetic == 1 else f"{name}_{arithmetic}"]


def smol_jobs():
    """16 prompts, greedy and then sampled."""
    prompts = [prompt["ids"] for prompt in GOLDEN["prompts"]]
    sampled = {"temperature": 0.8, "top_p": 0.9, "top_k": 200, "repetition_penalty": 1.1}
    return [(ids, Sampling(0, 6, 49152, temperature=0.0)) for ids in prompts] + [
        (ids, Sampling(seed, 6, 49152, **sampled)) for seed, ids in enumerate(prompts)
    ]


def format_jobs():
    """Steps of many rows and of few."""
    text = [3 + (i * i * 7 + i // 3) % 250 for i in range(70)]
    return [
        (text, Sampling(1, 4, VOCABULARY, prompt_logprobs=0)),
        (text[:5], Sampling(2, 6, VOCABULARY, temperature=0.0)),
    ]


def family_jobs():
    """Past a window, a block and a segment, with a shared prefix, and with drafts to be found."""
    text = [3 + (i * i * 7 + i // 3) % 250 for i in range(530)]
    penalties = {"frequency_penalty": 0.3, "presence_penalty": 0.2, "min_p": 0.01}
    return [
        (text, Sampling(1, 8, VOCABULARY, top_p=0.9)),
        (text[:140], Sampling(2, 30, VOCABULARY, temperature=0.0)),
        (text[:70], Sampling(3, 12, VOCABULARY, prompt_logprobs=0, **penalties)),
        ([5], Sampling(4, 70, VOCABULARY, allowed_token_ids=(5, 6), **penalties)),
    ]
