"""Qwen 3.5, Qwen3-Next and Gemma 4 against float32 transformers."""

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from lockstep.kernels import bf16
from lockstep.workers.loading import versions
from lockstep.workers.loading.checkpoint import Checkpoint
from tests import models
from tests.workers.experts.test_agreement import TOLERANCE, error
from tests.workers.test_families import spec_of

PROMPT = np.random.default_rng(0).integers(3, 259, 301).tolist()


def theirs(folder):
    kind = transformers.AutoModelForImageTextToText
    if "text_config" not in (folder / "config.json").read_text():
        kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        logprobs = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]].numpy()


def other_specs(spec):
    def layers(change):
        return replace(spec, layers=tuple(map(change, spec.layers)))

    variants = {
        "value norm": replace(spec, value_norm=False),
        "layer scalars": replace(spec, layer_scalars=False),
        "norm offset": replace(spec, norm_offset=1 - spec.norm_offset),
        "whole rotary": layers(
            lambda own: replace(own, rope=replace(own.rope, unturned=0, still=0))
        ),
        "exact window": layers(lambda own: replace(own, window=own.window and own.window + 1)),
    }
    return {name: variant for name, variant in variants.items() if variant != spec}


@pytest.mark.parametrize("family", models.HYBRID_FAMILIES)
def test_logprobs_agree_and_every_feature_matters(family_model, family, monkeypatch):
    folder = family_model(family)
    expected, spec = theirs(folder), spec_of(folder)
    assert error(folder, expected, PROMPT) < TOLERANCE

    checkpoint = Checkpoint([folder / "model.safetensors"], spec)
    monkeypatch.setattr(versions, "Checkpoint", lambda *_: checkpoint)
    errors, tensors = {}, checkpoint.tensors
    for name, checkpoint.spec in other_specs(spec).items():
        errors[name] = error(folder, expected, PROMPT)
    checkpoint.spec = spec
    small = ["A_log", "dt_bias", "linear_attn.norm.weight", "router.scale", "per_expert_scale"]
    for end in (*small, "layernorm_1.weight", "layernorm_2.weight", "projection_norm.weight"):
        if names := [name for name in tensors if name.endswith(end)]:
            checkpoint.tensors = tensors | {
                n: bf16.as_float32(tensors[n])[::-1].copy() for n in names
            }
            errors[end] = error(folder, expected, PROMPT)
    assert {name: found for name, found in errors.items() if found <= TOLERANCE} == {}
