"""Granite and the mixtures of experts against float32 transformers."""

import numpy as np
import pytest
from msgspec.structs import replace

from lockstep.kernels import bf16
from lockstep.scheduler.messages import Sampling
from lockstep.workers.loading import versions
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.model.blocks.experts import CORRECTION
from tests import models
from tests.threaded import ThreadedRanks
from tests.workers.test_families import PROMPT, spec_of, theirs, without_each_feature

TOLERANCE = 0.015


def error(folder, expected, prompt=PROMPT):
    """The mean over the best nine tenths of the positions, in units of the logprobs' spread.

    Where two experts nearly tie, rounding flips the choice, and that position's logprob jumps.
    """
    job = prompt, Sampling(0, 1, models.VOCABULARY, prompt_logprobs=0)
    [updates] = ThreadedRanks(folder, arithmetic=2).updates([job])
    ours = [score.logprob for update in updates for score in update.prompt_scores]
    return np.sort(np.abs(ours - expected))[: len(ours) * 9 // 10].mean() / expected.std()


def other_specs(spec):
    plain = dict.fromkeys(["qkv_bias", "output_bias", "mlp_bias", "qk_norm", "wide_qk_norm"], False)
    plain |= {"sinks": False, "logit_divisor": 0.0}
    variants = {name: replace(spec, **{name: value}) for name, value in plain.items()}
    whole = tuple(replace(layer, rope=replace(layer.rope, unturned=0)) for layer in spec.layers)
    variants["partial rotary"] = replace(spec, layers=whole)
    if spec.logit_divisor:
        variants["epsilon"] = replace(spec, norm_eps=models.GRANITE["rms_norm_eps"])
    if mixture := spec.mixture:
        router = mixture.router
        changes = [{"chosen": router.chosen - 1}, {"renormalised": not router.renormalised}]
        changes += [{"scale": 1.0}, {"groups": 1, "kept_groups": 1}]
        changes += [{"scoring": "softmax", "groups": 1, "kept_groups": 1}]
        changes += [{"shared": "plain"}] if router.shared == "gated" else []
        mixtures = {str(c): replace(mixture, router=replace(router, **c)) for c in changes}
        mixtures["shared"] = replace(mixture, router=replace(router, shared="none"), shared_size=0)
        if clamp := mixture.clamp:
            mixtures["limit"] = replace(mixture, clamp=replace(clamp, limit=1e9))
            mixtures["alpha"] = replace(mixture, clamp=replace(clamp, alpha=1.0))
        variants |= {name: replace(spec, mixture=other) for name, other in mixtures.items()}
    return without_each_feature(spec) | {n: v for n, v in variants.items() if v != spec}


@pytest.mark.parametrize("family", models.LATER_FAMILIES)
def test_logprobs_agree_and_every_feature_matters(family_model, family, monkeypatch):
    folder = family_model(family)
    expected, spec = theirs(folder), spec_of(folder)
    assert error(folder, expected) < TOLERANCE

    checkpoint = Checkpoint([folder / "model.safetensors"], spec)
    monkeypatch.setattr(versions, "Checkpoint", lambda *_: checkpoint)
    errors = {}
    for name, checkpoint.spec in other_specs(spec).items():
        errors[name] = error(folder, expected)
    checkpoint.spec = spec
    for name in checkpoint.tensors:
        if name.endswith(CORRECTION):
            checkpoint.tensors[name] = bf16.rounded(checkpoint.tensors[name])
            errors["float32 correction"] = error(folder, expected)
    assert {name: found for name, found in errors.items() if found <= TOLERANCE} == {}
