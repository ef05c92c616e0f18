"""`hf_overrides` means the same whichever version of transformers saved the config."""

import json

import pytest

from lockstep import ModelError
from lockstep.api.config.engine_args import EngineArgs
from lockstep.cluster.model import find_model

YARN = {"rope_type": "yarn", "factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def found(tmp_path):
    def find(config, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return find_model(EngineArgs(str(tmp_path), hf_overrides=overrides))

    return find


def saved(version, scaling):
    if version == 4:
        return {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": scaling}
    table = (scaling or {"rope_type": "default"}) | {"rope_theta": 1e6}
    return {"model_type": "qwen2", "rope_parameters": table}


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(
    ("scaling", "overrides", "expected"),
    [
        (None, {"rope_parameters": YARN}, (1e6, "yarn", 4)),
        (None, {"rope_scaling": YARN}, (1e6, "yarn", 4)),
        (None, {"rope_scaling": {"type": "yarn", "factor": 4}}, (1e6, "yarn", 4)),
        (None, {"rope_theta": 5e6}, (5e6, "default", 1)),
        (None, {"rope_theta": 5e6, "rope_parameters": YARN}, (5e6, "yarn", 4)),
        (None, {"rope_parameters": YARN | {"rope_theta": 7e6}}, (7e6, "yarn", 4)),
        (LLAMA_3, {"rope_parameters": YARN}, (1e6, "yarn", 4)),
        (LLAMA_3, {"rope_parameters": {"rope_theta": 5e6}}, (5e6, "llama3", 8)),
        (LLAMA_3, {"rope_parameters": {"factor": 32}}, (1e6, "llama3", 32)),
        (LLAMA_3, {"rope_scaling": {"factor": 32}}, (1e6, "llama3", 32)),
        (LLAMA_3, {"rope_theta": 5e6}, (5e6, "llama3", 8)),
        (LLAMA_3, {"rope_scaling": None}, (1e6, "default", 1)),
        (LLAMA_3, {"rope_parameters": {}}, (1e6, "llama3", 8)),
    ],
)
def test_rotary_overrides_are_merged(found, version, scaling, overrides, expected):
    [rope] = {layer.rope for layer in found(saved(version, scaling), overrides).spec.layers}
    assert (rope.theta, rope.kind, rope.factor) == expected


GEMMA = {
    4: {"rope_theta": 8e5, "rope_local_base_freq": 777.0, "rope_scaling": LINEAR},
    5: {
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 8e5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 777.0},
        }
    },
}


@pytest.mark.parametrize("version", GEMMA)
@pytest.mark.parametrize("place", ["text model", "text_config", "beside text_config"])
@pytest.mark.parametrize(
    ("overrides", "windowed", "full"),
    [
        ({"rope_theta": 5e6}, (777, "default"), (5e6, "linear")),
        ({"rope_local_base_freq": 55}, (55, "default"), (8e5, "linear")),
        ({"rope_parameters": YARN}, (777, "default"), (8e5, "yarn")),
        ({"rope_parameters": {"sliding_attention": YARN}}, (777, "yarn"), (8e5, "linear")),
    ],
)
def test_gemmas_two_tables_are_kept_apart(found, version, place, overrides, windowed, full):
    config = GEMMA[version] | {"model_type": "gemma3_text"}
    if place != "text model":
        config = {"model_type": "gemma3", "text_config": config}
    model = found(config, {place: overrides} if place == "text_config" else overrides)
    ropes = {bool(layer.window): (layer.rope.theta, layer.rope.kind) for layer in model.spec.layers}
    assert ropes == {True: windowed, False: full}


def test_an_override_of_the_wrong_type_is_named(found):
    with pytest.raises(ModelError, match="rope_parameters must be an object, not 'yarn'"):
        found(saved(5, None), {"rope_parameters": "yarn"})
