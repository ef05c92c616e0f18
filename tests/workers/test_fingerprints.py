"""Fingerprints and unseeded requests' seeds are those of the first release, which wrote these."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import LLM, SamplingParams
from tests.golden import GOLDEN
from tests.models import FAMILIES, VOCABULARY
from tests.threaded import ThreadedRanks

TYPES = ("bfloat16", "float16", "float32")


def fingerprints(model, scratch):
    folder, found = shutil.copytree(model, scratch / "model"), {}
    tensors = load_file(model / "model.safetensors")
    for kind in TYPES:
        (folder / "model.safetensors").unlink()
        stored = {name: tensor.to(getattr(torch, kind)) for name, tensor in tensors.items()}
        save_file(stored, folder / "model.safetensors")
        [worker] = ThreadedRanks(folder, blocks=1).workers
        found[kind] = worker.readiness.identity.fingerprint(VOCABULARY)
    return found


def seeds(model):
    with LLM(model, device="cpu", seed=7) as llm:
        prompts, params = ["a", "b", "a"], SamplingParams(max_tokens=1)
        return [r.seed for _ in range(2) for r in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_fingerprints(family_model, family, tmp_path):
    assert fingerprints(family_model(family), tmp_path) == GOLDEN["fingerprints"][family]


def test_unseeded_requests_keep_their_seeds(tiny):
    assert seeds(tiny) == GOLDEN["seeds"]
