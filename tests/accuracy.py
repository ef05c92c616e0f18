"""How far a model's logits are from float32 transformers', and checkpoints that make it hard."""

import argparse
import inspect
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lockstep.scheduler.messages import Sampling
from tests.threaded import ThreadedRanks

SCORED = 192  # positions, at the prompt's end


def prompt_of(model, length=SCORED):
    """Prose, from the middle of the licence. A long one goes on with Python source."""
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()[500:]
    text = " ".join(words) + "\n" + inspect.getsource(argparse)[: 5 * length]
    return AutoTokenizer.from_pretrained(model).encode(text)[:length]


def _ours(model, prompts, arithmetic):
    group, pieces = ThreadedRanks(model, threads=2, arithmetic=arithmetic), []
    decoder = group.workers[0].decoder
    logits = decoder.logits
    decoder.logits = lambda hidden: pieces.append(logits(hidden).copy()) or pieces[-1]
    for prompt in prompts:
        group.updates([(prompt, Sampling(0, 1, group.spec.vocab_size, prompt_logprobs=0))])
        yield torch.tensor(np.vstack(pieces)[-SCORED:])
        pieces.clear()


@torch.no_grad()
def _theirs(model, prompts, dtype):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return [loaded(torch.tensor([prompt]), logits_to_keep=SCORED).logits[0] for prompt in prompts]


def _kl(exact, other):
    exact, other = (logits.double().log_softmax(-1) for logits in (exact, other))
    return (exact.exp() * (exact - other)).sum(-1)


def kls(model, prompts, arithmetics):
    """By prompt and position: of each arithmetic, and then of transformers in bf16."""
    exact = _theirs(model, prompts, torch.float32)
    others = [_ours(model, prompts, arithmetic) for arithmetic in arithmetics]
    others.append(_theirs(model, prompts, torch.bfloat16))
    return [torch.stack(list(map(_kl, exact, other))) for other in others]


def mean_kls(model, prompt):
    """Of arithmetic 1, of arithmetic 2, and of transformers in bf16."""
    return [each.mean().item() for each in kls(model, [prompt], (1, 2))]


def with_unequal_pair(model, folder, pair=20):
    """The same function: in each head, one rotary pair has keys times 64 and queries over 64."""
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    for layer in loaded.model.layers:
        attention = layer.self_attn
        attention.k_proj.weight.data[pair :: attention.head_dim // 2] *= 64
        attention.q_proj.weight.data[pair :: attention.head_dim // 2] /= 64
    loaded.save_pretrained(folder)
    return folder


def with_biased_keys(model, folder, channels=(30, 31)):
    """Two channels of each key head get 100 more. By default they are ones that turn slowly."""
    config = AutoConfig.from_pretrained(model, attention_bias=True)
    loaded = AutoModelForCausalLM.from_pretrained(model, config=config, dtype=torch.bfloat16)
    for layer in loaded.model.layers:
        attention = layer.self_attn
        for name in "qkvo":
            getattr(attention, f"{name}_proj").bias.data.zero_()
        attention.k_proj.bias.data.view(-1, attention.head_dim)[:, channels] = 100
    loaded.save_pretrained(folder)
    return folder
