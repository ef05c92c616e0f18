"""Pinned fingerprints and seeds. Those of arithmetic 1 are as the first release wrote them."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import LLM, SamplingParams
from lockstep.kernels import bf16
from lockstep.workers.loading import identity
from tests.golden import GOLDEN
from tests.models import FAMILIES, VOCABULARY
from tests.threaded import ThreadedRanks

TYPES = ("bfloat16", "float16", "float32")
IN_ARITHMETIC_2 = {
    "llama": "ls2-any-27539bfa1c3aaafba55aca3c",
    "llama-biased": "ls2-any-0118b55f10f136a468f4c203",
    "llama3": "ls2-any-617430bbffc0adc40e1dd3a4",
    "llama-yarn": "ls2-any-01f5ef64396a917459a5ffb3",
    "mistral": "ls2-any-740ef1904026e14b211033ab",
    "qwen2": "ls2-any-5a6b73608c7d3b089cbaa8f5",
    "qwen3": "ls2-any-13b2041df9d14280c8fd09f7",
    "gemma": "ls2-any-dc3bf8a44b037286c2db57d6",
    "gemma2": "ls2-any-8e675d6115f665e1e5758d87",
    "gemma3": "ls2-any-836867bf06ba813af485ad67",
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def fingerprint(folder, arithmetic):
    [worker] = ThreadedRanks(folder, blocks=1, arithmetic=arithmetic).workers
    return worker.readiness.identity.fingerprint(VOCABULARY)


def save(tensors, folder):
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def fingerprints(model, scratch, arithmetic=1):
    folder, found = shutil.copytree(model, scratch / "model"), {}
    tensors = load_file(model / "model.safetensors")
    for kind in TYPES:
        save({name: tensor.to(getattr(torch, kind)) for name, tensor in tensors.items()}, folder)
        found[kind] = fingerprint(folder, arithmetic)
    return found


def seeds(model):
    with LLM(model, device="cpu", seed=7) as llm:
        prompts, params = ["a", "b", "a"], SamplingParams(max_tokens=1)
        return [r.seed for _ in range(2) for r in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_fingerprints(family_model, family, tmp_path):
    assert fingerprints(family_model(family), tmp_path) == GOLDEN["fingerprints"][family]


@pytest.mark.parametrize("family", FAMILIES)
def test_in_arithmetic_2_a_family_has_one_for_all_types(family_model, family, tmp_path):
    found = fingerprints(family_model(family), tmp_path, arithmetic=2)
    assert found == dict.fromkeys(TYPES, IN_ARITHMETIC_2[family])


def test_arithmetic_2_digests_what_rounding_leaves(family_model, tmp_path):
    folder = shutil.copytree(family_model("llama3"), tmp_path / "model")  # Its head is tied.
    tensors = load_file(folder / "model.safetensors")

    def starting_with(values, kind, head=None):
        embedding = tensors[EMBEDDING].to(kind, copy=True)
        embedding[0, : len(values)] = torch.tensor(values)
        spare = {HEAD: embedding.to(head)} if head else {}
        save(tensors | {EMBEDDING: embedding} | spare, folder)
        return fingerprint(folder, 2)

    plain = starting_with([0.0, 0.0, 1.0, np.nan], torch.bfloat16)
    odd = [-0.0, 2.0**-51, 1 + 2.0**-8, -np.nan]
    for kind in (torch.bfloat16, torch.float16, torch.float32):
        assert starting_with(odd, kind) == plain
    assert starting_with(odd, torch.float32, head=torch.bfloat16) == plain
    assert starting_with([0.0, 2.0**-50, 1.0, np.nan], torch.bfloat16) != plain
    assert starting_with([0.0, 0.0, 1 + 2.0**-8 + 2.0**-20, np.nan], torch.float32) != plain


@pytest.mark.parametrize("piece", [64, 1000])
def test_every_bf16_is_digested_as_the_kernels_round_it(monkeypatch, piece):
    monkeypatch.setattr(identity, "_PIECE", piece)
    every = np.arange(1 << 16).astype(np.uint16).reshape(256, 256)
    rounded = identity.hash_tensors({"w": bf16.narrow(every)}, 1)
    assert identity.hash_tensors({"w": every}, 2) == rounded
    assert identity.hash_tensors({"w": bf16.widen(every)}, 2) == rounded
    assert identity.hash_tensors({"w": every}, 1) != rounded


def test_a_large_tensor_is_rounded_in_little_memory():
    tensor = np.zeros((2, 4 << 20), np.float32)
    tracemalloc.start()
    identity.hash_tensors({"w": tensor}, 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0 < peak < tensor.nbytes / 4


def test_a_host_keeps_the_digest_of_each_arithmetic(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_CLOCK_TICK", -1)
    folder = shutil.copytree(tiny, tmp_path / "model")
    save({n: t.float() for n, t in load_file(tiny / "model.safetensors").items()}, folder)
    expected = [GOLDEN["fingerprints"]["llama"]["float32"], IN_ARITHMETIC_2["llama"]]
    assert [fingerprint(folder, 1), fingerprint(folder, 2)] == expected
    monkeypatch.delattr(identity, "hash_tensors")
    assert [fingerprint(folder, 1), fingerprint(folder, 2)] == expected


def test_unseeded_requests_keep_their_seeds(tiny):
    assert seeds(tiny) == GOLDEN["seeds"]
