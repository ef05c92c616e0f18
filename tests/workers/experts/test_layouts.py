"""Experts as their makers publish them, as transformers 5 saves them, and damaged."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lockstep import ModelError
from lockstep.workers.loading import identity
from lockstep.workers.loading.checkpoint import Checkpoint
from tests import models
from tests.golden import family_jobs
from tests.threaded import ThreadedRanks
from tests.workers.experts.test_bits import FINGERPRINTS, HASHES
from tests.workers.test_checkpoints import as_bin, rewrite
from tests.workers.test_families import spec_of

CORRECTION = "model.layers.1.mlp.gate.e_score_correction_bias"
FUSED = "model.layers.1.mlp.experts.gate_up_proj"
GRANITES = "model.layers.1.block_sparse_moe.input_linear.weight"
MIXTRALS = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
SINKS = "model.layers.1.self_attn.sinks"
PUBLISHED = {"granitemoe": GRANITES, "mixtral": MIXTRALS, "gpt_oss": FUSED}


@pytest.fixture
def changed(family_model, tmp_path):
    def make(family, change):
        rewrite(folder := shutil.copytree(family_model(family), tmp_path / "model"), change)
        return folder

    return make


def opened(folder):
    return Checkpoint([folder / "model.safetensors"], spec_of(folder))


def assert_is(family, folder):
    group = ThreadedRanks(folder, 2, arithmetic=2)
    readiness = group.workers[0].readiness
    assert readiness.identity.fingerprint(models.VOCABULARY) == FINGERPRINTS[family]
    assert group.digests(family_jobs()) == HASHES[family]
    return readiness


@pytest.mark.parametrize("family", models.EXPERT_FAMILIES)
def test_both_layouts_have_one_fingerprint_and_one_answer(family_model, family, tmp_path):
    published = PUBLISHED.get(family, "model.layers.1.mlp.experts.3.up_proj.weight")
    layer = ".2." if family == "qwen2_moe" else ".1."  # Its layer 1 is dense.
    assert published.replace(".1.", layer) in load_file(family_model(family) / "model.safetensors")
    fused = models.write_model(tmp_path, family, save={"save_original_format": False})
    assert any(name.endswith("gate_up_proj") for name in load_file(fused / "model.safetensors"))
    assert assert_is(family, fused).rounded_types == []
    assert not any(t.flags.writeable for t in opened(fused).tensors.values())  # Views of the file.


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_float32_in_a_pickle(changed, family):
    as_bin(folder := changed(family, lambda ts: {name: t.float() for name, t in ts.items()}))
    assert assert_is(family, folder).rounded_types == ["float32"]


def test_a_view_with_gaps_has_the_digest_of_its_copy(monkeypatch):
    monkeypatch.setattr(identity, "_PIECE", 1000)
    view = np.arange(1 << 16).astype(np.uint16).reshape(256, 256).T[1::2]
    assert identity.hash_tensors({"w": view}, 2) == identity.hash_tensors({"w": view.copy()}, 2)


def test_glms_correction_is_digested_as_float32(changed, family_model):
    def one_bit(tensors):
        tensors[CORRECTION].view(torch.int32)[0] ^= 1
        return tensors

    folders = family_model("glm4_moe"), changed("glm4_moe", one_bit)
    assert len({identity.weights_digest(opened(folder), 2) for folder in folders}) == 2


def with_third_layer(*others):
    def change(tensors):
        last = {n.replace(".1.", ".2.", 1): t.clone() for n, t in tensors.items() if "s.1.mlp" in n}
        return tensors | last | {f"model.layers.2.{n}.weight": torch.ones(48, 96) for n in others}

    return change


def test_glms_layer_that_drafts_is_skipped(changed):
    drafting = with_third_layer("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.head")
    assert assert_is("glm4_moe", changed("glm4_moe", drafting)).rounded_types == []


def without(name):
    return lambda tensors: {own: tensor for own, tensor in tensors.items() if own != name}


def edited(name, edit):
    return lambda tensors: tensors | {name: edit(tensors[name]).contiguous()}


def first_is(name, value):
    return edited(name, lambda tensor: tensor.index_fill(0, torch.tensor(0), value))


def added(name, *shape):
    return lambda tensors: tensors | {name: torch.ones(shape)}


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("mixtral", without(MIXTRALS), f"^{MIXTRALS} is missing from .*safetensors$"),
        ("granitemoe", without(GRANITES), f"^{GRANITES} is missing from .*safetensors$"),
        ("gpt_oss", without(f"{FUSED}_bias"), f"^{FUSED}_bias is missing"),
        ("mixtral", edited(MIXTRALS, lambda t: t.T), rf"{MIXTRALS} has shape \[48, 300\]"),
        ("granitemoe", edited(GRANITES, lambda t: t[:5]), rf"{GRANITES} has .*\[6, 600, 48\]"),
        ("gpt_oss", edited(FUSED, lambda t: t.mT), rf"{FUSED} has .*\[6, 48, 600\]"),
        ("mixtral", added(MIXTRALS.replace(".3.", ".5."), 300, 48), "5.w3.weight, which config"),
        ("mixtral", added(FUSED, 5, 600, 48), "which the checkpoint already has"),
        ("glm4_moe", added(FUSED.replace(".1.", ".0."), 12, 560, 48), "gate_up_proj, which conf"),
        ("glm4_moe", with_third_layer(), r"layers\.2\..*, which config.json does not call for"),
        ("glm4_moe", first_is(CORRECTION, torch.nan), f"{CORRECTION} has a value that is not fin"),
        ("gpt_oss", first_is(SINKS, -torch.inf), f"{SINKS} has a value that is not finite"),
        ("gpt_oss", first_is(SINKS, 3e38), f"{SINKS} has a value that is .*huge"),
    ],
)
def test_damage_is_named_as_it_is_stored(changed, family, change, message):
    with pytest.raises(ModelError, match=message):
        opened(changed(family, change))
