"""Lockstep reads what the makers' code wrote as that code does, and computes with it closely."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lockstep.kernels.quantised import Quantised, dequantised
from lockstep.scheduler.messages import Sampling
from lockstep.workers.loading import identity
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.loading.layouts import Layouts
from lockstep.workers.model.blocks.block import Reader
from tests import models
from tests.threaded import ThreadedRanks
from tests.workers.formats import checkpoints
from tests.workers.formats.checkpoints import FAMILY_OF, PUBLISHED, notes_of, opened, save
from tests.workers.test_checkpoints import as_bin
from tests.workers.test_families import PROMPT


@pytest.mark.parametrize("name", PUBLISHED)
def test_weights_are_what_the_maker_reads_back(format_model, name):
    checkpoint, notes = opened(format_model(name)), notes_of(name)
    weights = {own: checkpoints.multiplied_out(checkpoint, own) for own in notes["replaces"]}
    assert checkpoints.digest_of(name, weights) == notes["digest"]
    stay = [own for own in notes["replaces"] if not own.endswith(".gate.weight")]
    count = sum(isinstance(tensor, Quantised) for tensor in checkpoint.tensors.values())
    assert count == (9 if name == "mxfp4" else len(stay))


@pytest.mark.parametrize("name", PUBLISHED)
def test_any_part_is_that_part_of_the_whole(format_model, name):
    for matrix in opened(format_model(name)).tensors.values():
        if isinstance(matrix, Quantised):
            whole = dequantised(matrix)
            for index in (np.s_[3:21, 16:32], np.s_[9::2, 5:], np.s_[-1:, :7], np.s_[999:, :]):
                assert np.array_equal(dequantised(matrix[index]), whole[index])


def our_logits(group):
    decoder, pieces = group.workers[0].decoder, []
    logits = decoder.logits
    decoder.logits = lambda hidden: pieces.append(logits(hidden).copy()) or pieces[-1]
    group.updates([(PROMPT, Sampling(0, 1, models.VOCABULARY, prompt_logprobs=0))])
    return torch.tensor(np.vstack(pieces))


def write_multiplied_out(folder, name, quantised_folder, spec):
    tensors = load_file(checkpoints.write_plain(folder, FAMILY_OF[name]) / "model.safetensors")
    if name in PUBLISHED:
        checkpoint, replaced = opened(quantised_folder), notes_of(name)["replaces"]
        models.edit_json(folder / "config.json", tie_word_embeddings=spec.tied_embeddings)
    else:
        checkpoint = Checkpoint([quantised_folder / "model.safetensors"], spec)
        reader, layouts = Reader(checkpoint.tensors, {}, None, spec), Layouts(spec, [])
        modules = {own: layouts.split(own)[0] for own in tensors}
        replaced = [own for own in tensors if spec.scheme_of(modules[own])]
        checkpoint.tensors = {
            f"{modules[o]}.weight": reader.whole_weight(modules[o]) for o in replaced
        }
        assert len(replaced) >= 7 and all(type(t) is Quantised for t in checkpoint.tensors.values())
    save(tensors | {own: checkpoints.multiplied_out(checkpoint, own) for own in replaced}, folder)


@pytest.mark.parametrize("name", FAMILY_OF)
def test_it_is_closer_to_float32_transformers_than_bf16_is(format_model, name, tmp_path):
    group = ThreadedRanks(format_model(name), **checkpoints.options_of(name))
    write_multiplied_out(tmp_path, name, format_model(name), group.workers[0].decoder.spec)

    def theirs(dtype):
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=dtype, attn_implementation="eager"
        )
        with torch.no_grad():
            return model(torch.tensor([PROMPT])).logits[0]

    def divergence(logits):
        """The median, since rounding flips a choice between two experts that nearly tie."""
        return (exact.exp() * (exact - logits.double().log_softmax(-1))).sum(-1).median().item()

    exact = theirs(torch.float32).double().log_softmax(-1)
    ours, bf16 = divergence(our_logits(group)), divergence(theirs(torch.bfloat16))
    print(f"KL {name}: {ours:.1e}, and {bf16:.1e} for bf16 transformers")
    assert ours < bf16


@pytest.fixture
def copy_of(format_model, tmp_path):
    return lambda name: shutil.copytree(format_model(name), tmp_path / name)


def digest(folder):
    return identity.weights_digest(opened(folder), 2)


def test_fused_experts_have_the_digest_of_separate_ones(format_model, copy_of):
    folder, experts = copy_of("fp8-block"), "model.layers.0.mlp.experts"
    tensors = load_file(folder / "model.safetensors")
    for fused, names in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])):
        for last in ("", "_scale_inv"):
            each = [
                [tensors.pop(f"{experts}.{n}.{o}.weight{last}") for o in names] for n in range(3)
            ]
            tensors[f"{experts}.{fused}{last}"] = torch.stack(list(map(torch.cat, each)))
    save(tensors, folder)
    assert digest(folder) == digest(format_model("fp8-block"))


@pytest.mark.parametrize("name", ["fp8-tensor", "gptq"])
def test_a_pickle_has_the_same_digest(format_model, copy_of, name):
    as_bin(folder := copy_of(name))
    assert digest(folder) == digest(format_model(name))


def test_a_multimodal_checkpoints_text_model(tmp_path):
    names = (
        "language_model.model.layers.0.mlp.down_proj",
        "model.language_model.layers.0.mlp.down_proj",
    )
    for name in names:
        config = {"quant_method": "fp8", "ignored_layers": [name]}
        spec, _ = checkpoints.read_config({"model_type": "gemma3", "quantization_config": config})
        assert [bool(spec.scheme_of(f"model.layers.{n}.mlp.down_proj")) for n in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("name", "last"),
    [("gptq-v2", last) for last in ("qweight", "qzeros", "scales", "g_idx")]
    + [("modelopt-nvfp4", "weight_scale_2")],
)
def test_one_bit_of_any_tensor_changes_the_digest(format_model, copy_of, name, last):
    tensors = load_file((folder := copy_of(name)) / "model.safetensors")
    tensors[f"model.layers.0.self_attn.o_proj.{last}"].view(-1).view(torch.uint8)[0] ^= 1
    save(tensors, folder)
    assert digest(folder) != digest(format_model(name))


def test_a_kept_digest_is_not_used_for_another_reading_of_the_file(copy_of, monkeypatch):
    monkeypatch.setattr(identity, "_CLOCK_TICK", -1)
    before = digest(folder := copy_of("gptq-v2"))
    config = notes_of("gptq-v2")["config"] | {"checkpoint_format": "gptq"}
    models.edit_json(folder / "config.json", quantization_config=config)
    assert digest(folder) != before


def test_gptqs_first_version_borrows_for_a_zero_of_0(copy_of):
    tensors = load_file((folder := copy_of("gptq-v2")) / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.qzeros"] &= ~0xF0
    save(tensors, folder)
    expected = digest(folder)
    # As GPTQModel converts them when it saves.
    save({n: t - 0x11111111 if n.endswith("qzeros") else t for n, t in tensors.items()}, folder)
    config = notes_of("gptq-v2")["config"] | {"checkpoint_format": "gptq"}
    models.edit_json(folder / "config.json", quantization_config=config)
    assert digest(folder) == expected


def test_a_g_idx_in_the_usual_order_is_not_act_order(format_model, copy_of):
    config = notes_of("gptq")["config"] | {"desc_act": True}
    models.edit_json((folder := copy_of("gptq")) / "config.json", quantization_config=config)
    assert not any(scheme.format.ordered for scheme in opened(folder).spec.schemes.values())
    assert digest(folder) == digest(format_model("gptq"))


def test_a_plain_module_that_the_config_does_not_list_is_taken_as_it_is(format_model, copy_of):
    folder = copy_of("fp8-tensor")
    models.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert digest(folder) == digest(format_model("fp8-tensor"))
    assert opened(folder).spec == opened(format_model("fp8-tensor")).spec
