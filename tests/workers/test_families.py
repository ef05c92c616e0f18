"""Each family against float32 transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from lockstep import ModelError
from lockstep.kernels.rotary import Rope
from lockstep.scheduler.messages import Sampling
from lockstep.workers.model import families, weights
from lockstep.workers.model.families import read_config
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import ModelSpec
from tests import models
from tests.threaded import ThreadedRanks

PROMPT = np.random.default_rng(0).integers(3, 259, 150).tolist()  # Far past every window.
TOLERANCE = 0.025  # Of the mean error. Rounding to bf16 gives up to 0.016.


def theirs(folder, kind=transformers.AutoModelForCausalLM):
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        logprobs = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]].numpy()


def error(folder, expected, spec=None, arithmetic=1):
    job = PROMPT, Sampling(0, 1, models.VOCABULARY, prompt_logprobs=0)
    [updates] = ThreadedRanks(folder, spec=spec, arithmetic=arithmetic).updates([job])
    ours = [score.logprob for update in updates for score in update.prompt_scores]
    return np.abs(ours - expected).mean()


def spec_of(folder, **changes):
    return read_config(json.loads((folder / "config.json").read_text()) | changes)[0]


def without_each_feature(spec):
    def layers(change):
        return replace(spec, layers=tuple(map(change, spec.layers)))

    def ropes(**fields):
        return layers(lambda layer: replace(layer, rope=replace(layer.rope, **fields)))

    plain = {"activation": "silu", "norm_offset": 0.0, "embedding_scale": 1.0}
    plain |= {"score_cap": 0.0, "logit_cap": 0.0, "score_scale": 1 / np.sqrt(spec.head_dim).item()}
    variants = {name: replace(spec, **{name: value}) for name, value in plain.items()} | {
        "window": layers(lambda layer: replace(layer, window=0)),
        "exact window": layers(
            lambda layer: replace(layer, window=layer.window and layer.window + 1)
        ),
        "alternation": layers(lambda layer: replace(layer, window=spec.layers[0].window)),
        "two tables": layers(lambda layer: replace(layer, rope=spec.layers[0].rope)),
        "rope scaling": layers(lambda layer: replace(layer, rope=Rope(layer.rope.theta))),
        "rope amplitude": ropes(amplitude=1.0),
    }
    if spec.layers[0].rope.kind in ("llama3", "yarn"):
        variants["rope blend"] = ropes(kind="linear")
    return {name: variant for name, variant in variants.items() if variant != spec}


@pytest.mark.parametrize("family", models.FAMILIES)
def test_logprobs_agree_and_every_feature_matters(family_model, family, monkeypatch):
    folder = family_model(family)
    expected, spec = theirs(folder), spec_of(folder)
    assert error(folder, expected) < TOLERANCE
    assert error(folder, expected, arithmetic=2) < TOLERANCE
    for name, variant in without_each_feature(spec).items():
        assert error(folder, expected, variant) > TOLERANCE, name

    # Features that have weights: the loader would refuse the spec, so drop them behind its back.
    load = weights.load_weights
    for name in ("qkv_bias", "output_bias", "mlp_bias", "qk_norm", "post_norms"):
        if getattr(spec, name):

            def without(checkpoint, shard, backend, name=name):
                return load(checkpoint, Shard(replace(shard.spec, **{name: False})), backend)

            monkeypatch.setattr("lockstep.workers.worker.load_weights", without)
            assert error(folder, expected) > TOLERANCE, name


def test_gemma_3s_multimodal_checkpoint_loads_its_text_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=models.SHAPE
        | models.FAMILIES["gemma3"][1]
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        vision_config=vision | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    kind = transformers.Gemma3ForConditionalGeneration
    expected = None
    for original in (True, False):  # Both ways in which transformers has named the tensors.
        folder = tmp_path / str(original)
        models.randomise(kind(config), True).save_pretrained(folder, save_original_format=original)
        expected = theirs(folder, kind) if expected is None else expected
        assert error(folder, expected) < TOLERANCE


@pytest.mark.parametrize("kind", families.FAMILIES)
def test_defaults_are_those_of_transformers(kind):
    given = {"head_dim": 128} if kind == "glm4_moe" else {}  # By default, half a head is odd.
    written = transformers.AutoConfig.for_model(kind, **given).to_dict()
    assert read_config({"model_type": kind} | given) == read_config(written)


LLAMA = {"model_type": "llama"}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "old",
    [
        LLAMA
        | {"rope_theta": 5e5, "rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 99}},
        LLAMA | {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"model_type": "qwen2", "sliding_window": 99, "use_sliding_window": False},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "gemma", "hidden_act": "gelu"},
        {"model_type": "gemma3_text", "rope_local_base_freq": 777.0, "sliding_window_pattern": 3}
        | {"rope_theta": 8e5, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ],
    ids=lambda config: config["model_type"],
)
def test_configs_of_transformers_4_and_5_mean_the_same(old):
    new = transformers.AutoConfig.for_model(**json.loads(json.dumps(old))).to_dict()
    assert "rope_parameters" in new and "rope_scaling" not in new
    assert read_config(old) == read_config(new)
    assert isinstance(read_config(old)[0], ModelSpec)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "type is 'gpt2'. Lockstep runs .*Llama, Mistral, Qwen.*Gemma 3"),
        ({"quantization_config": {"bits": 4}}, "quant_method is None; Lockstep reads fp8"),
        ({"num_local_experts": 8}, "sets num_local_experts, but Llama has no experts"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not LlamaForCausalLM"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_scaling": {"type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"num_key_value_heads": 5}, "32 attention heads cannot share 5"),
        ({"hidden_size": "4096"}, "hidden_size must be an integer"),
        ({"intermediate_size": 1001}, "even size"),
    ],
)
def test_what_would_give_wrong_results_is_refused(changes, cause):
    with pytest.raises(ModelError, match=cause):
        read_config(LLAMA | changes)
