"""Published configs, what is refused, and what ranks and stages hold."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers

from lockstep import LLM, EngineArgs, ModelError
from lockstep.api.cli.main import main
from lockstep.cluster.declaration import SettingError
from lockstep.cluster.interface import _setup
from lockstep.cluster.kinds import kinds_of
from lockstep.cluster.model import find_model
from lockstep.cluster.replica.blueprint import Allowance
from lockstep.scheduler.messages import Chunk
from lockstep.workers.model.families import read_config
from lockstep.workers.model.sharding import Shard, stage_layers
from lockstep.workers.startup.sizing import cache_pages
from lockstep.workers.worker import WorkerSetup
from tests import models
from tests.cluster.test_kinds import cells
from tests.threaded import ThreadedRanks
from tests.workers.test_families import spec_of

QWEN_235B = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "head_dim": 128,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "sliding_window": None,
}
GLM, MIXTRAL = {"model_type": "glm4_moe", "head_dim": 128}, {"model_type": "mixtral"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def folder_of(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return write


@pytest.mark.parametrize(
    "old",
    [
        QWEN_235B | {"rope_scaling": YARN, "shared_expert_intermediate_size": 0},
        MIXTRAL | {"rope_theta": 5e5, "num_local_experts": 4, "sliding_window": 99},
        {"model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 5},
        {"model_type": "olmoe", "num_experts": 12, "clip_qkv": None},
        GLM | {"partial_rotary_factor": 0.25, "rope_scaling": YARN, "n_routed_experts": 160},
        {"model_type": "gpt_oss", "rope_theta": 99, "rope_scaling": YARN, "experts_per_token": 4},
        {"model_type": "granitemoe", "rope_scaling": None, "residual_multiplier": 0.22},
    ],
    ids=lambda config: config["model_type"],
)
def test_configs_of_transformers_4_and_5_mean_the_same(old):
    new = transformers.AutoConfig.for_model(**json.loads(json.dumps(old))).to_dict()
    assert "rope_parameters" in new and "rope_scaling" not in new
    assert read_config(old) == read_config(new)


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        ("deepseek_v2", "kv_lora_rank"),
        ("deepseek_v3", "kv_lora_rank"),
        ("glm4_moe_lite", "kv_lora_rank"),
        ("granitemoehybrid", "mamba_d_state"),
        ("llama4", "interleave_moe_layer_step"),
        ("llama4_text", "interleave_moe_layer_step"),
        ("phimoe", "input_jitter_noise"),
        ("olmo_hybrid", "linear_num_value_heads"),
    ],
)
def test_other_mixtures_are_refused_by_their_field(kind, field):
    config = transformers.AutoConfig.for_model(kind).to_dict()
    config |= {"input_jitter_noise": 0.01} if kind == "phimoe" else {}  # As published.
    with pytest.raises(ModelError, match=f"model_type is '{kind}', and it sets {field}"):
        read_config(config)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GLM | {"kv_lora_rank": 512}, "sets kv_lora_rank, for latent attention"),
        ({"model_type": "granitemoeshared", "shared_intermediate_size": 8}, "shared_intermediate"),
        ({"model_type": "granitemoe", "shared_intermediate_size": 8}, "shared_intermediate_size"),
        ({"model_type": "gpt_oss", "swiglu_limit": None}, "swiglu_limit must be a positive"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "sets clip_qkv"),
        ({"model_type": "granite", "residual_multiplier": 1e-200}, "residual_multiplier must be"),
        (GLM | {"scoring_func": "softmax"}, "scoring_func is 'softmax'.* only be 'sigmoid'"),
        (GLM | {"topk_method": "group_limited_greedy"}, "topk_method is 'group_limited_greedy'"),
        (GLM | {"n_group": 3}, "n_group is 3, which does not divide 128 experts"),
        (GLM | {"n_group": 128}, "n_group is 128, .* groups of at least 2"),
        (GLM | {"n_group": 4, "topk_group": 5}, "topk_group is 5, but n_group is 4"),
        (GLM | {"n_group": 64, "topk_group": 3}, "num_experts_per_tok is 8, .* hold only 6"),
        (GLM | {"n_routed_experts": 2048}, "n_routed_experts is 2048, .* at most 1024"),
        (GLM | {"num_experts_per_tok": 33}, "num_experts_per_tok is 33, .* at most 15"),
        (GLM | {"partial_rotary_factor": 0.4}, "partial_rotary_factor is 0.4, .* even number"),
        (GLM | {"partial_rotary_factor": 2}, "partial_rotary_factor is 2"),
        (MIXTRAL | {"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        (MIXTRAL | {"num_experts_per_tok": 9}, "per_tok is 9, but the number of experts is 8"),
        (MIXTRAL | {"num_local_experts": 0}, "num_local_experts must be an integer of at least 1"),
        (MIXTRAL | {"num_local_experts": 8, "num_experts": 4}, "and num_experts differ"),
        (MIXTRAL | {"norm_topk_prob": False}, "norm_topk_prob is False"),
        (MIXTRAL | {"intermediate_size": 301}, "^intermediate_size is 301"),
        (QWEN_235B | {"n_shared_experts": 1}, "n_shared_experts is 1, .* Qwen3-MoE; leave it out"),
        (QWEN_235B | {"mlp_only_layers": "1"}, "mlp_only_layers must be a list of integers"),
    ],
)
def test_variants_are_refused_by_their_field(config, cause):
    with pytest.raises(ModelError, match=cause):
        read_config(config)


def test_a_family_ignores_fields_of_later_ones():
    llama = {"model_type": "llama"}
    later = {"residual_multiplier": 0.5, "use_qk_norm": True, "first_k_dense_replace": "x"}
    assert read_config(llama | later) == read_config(llama)


@pytest.mark.parametrize("family", models.LATER_FAMILIES)
def test_arithmetic_1_is_refused_before_any_weight_is_needed(folder_of, family):
    folder = folder_of({"model_type": family, "head_dim": 128})
    with pytest.raises(SettingError, match=f"model_type, {family}, has only arithmetic 2"):
        LLM(folder, device="cpu", arithmetic=1)
    with pytest.raises(ModelError, match="needs arithmetic 2"):
        ThreadedRanks(folder, arithmetic=1)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (QWEN_235B, {"tensor_parallel_size": 16}, "12 slices.*With enable_expert_parallel .* 16$"),
        (
            MIXTRAL,
            {"tensor_parallel_size": 9, "enable_expert_parallel": True},
            "8 experts.*Without",
        ),
        ({"model_type": "llama"}, {"enable_expert_parallel": True}, "this model has no experts"),
    ],
)
def test_shardings_that_cannot_be(folder_of, config, settings, message):
    with pytest.raises(ModelError, match=message):
        LLM(folder_of(config), **settings)


def test_replicas_may_differ_in_their_sharding(folder_of):
    wide = {"tensor_parallel_size": 16, "enable_expert_parallel": True}
    model = find_model(args := EngineArgs(folder_of(QWEN_235B), replicas=[{}, wide]))
    assert [_setup(kind, model, 2).expert_parallel for kind in kinds_of(args)] == [False, True]


@pytest.mark.parametrize("whole_experts", [False, True])
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_every_weight_of_an_expert_is_held_once(family_model, family, whole_experts):
    spec = spec_of(family_model(family))
    holders = {n: np.zeros(p.shape, int) for n, p in Shard(spec).parts().items() if "_proj" in n}
    for rank in range(3):
        parts = (shard := Shard(spec, rank, 3, expert_parallel=whole_experts)).parts()
        assert shard.weight_bytes == 2 * sum(part.elements for part in parts.values())
        for name in holders.keys() & parts.keys():
            holders[name][parts[name].index] += 1
    assert {int(n) for name, held in holders.items() if "expert" in name for n in held.flat} == {1}


def test_memory_counts_every_expert_and_work_only_the_chosen():
    spec, _ = read_config(QWEN_235B)
    whole = Shard(spec)
    assert [round(size / 2e9) for size in (whole.weight_bytes, 2 * whole.active_weights)] == [
        235,
        22,
    ]
    few, _ = read_config(QWEN_235B | {"num_experts": 8})
    allowances = (Allowance(WorkerSetup(None, own, 9), 1) for own in (spec, few))
    one, other = (allowance([Chunk(0, 0, 5, 1, [])]) for allowance in allowances)
    assert other < one < 1.01 * other

    # A dense layer is 4 times the work of the chosen experts, and a quarter of all experts' size.
    dense = {"mlp_only_layers": [0, 1], "intermediate_size": 32 * 1536, "num_hidden_layers": 10}
    spec, _ = read_config(QWEN_235B | dense)
    assert [*map(len, stage_layers(spec, 2))] == [4, 6]
    assert [*map(len, stage_layers(spec, 10))] == [1] * 10


def test_plan_shows_both_shardings(folder_of, capsys):
    assert main(["plan", folder_of(QWEN_235B), "--device=cpu", "-ep"]) == 0
    _, [experts], head, *rows = cells(capsys.readouterr().out)
    assert experts.startswith("128 experts, of which a token takes 8")
    assert head[3:5] == ["weights", "with -ep"]
    assert [rows[ranks - 1][3:5] for ranks in (1, 8, 16)] == [
        ["437.9 GiB", "437.9 GiB"],
        ["72.5 GiB", "54.9 GiB"],
        ["-", "27.6 GiB"],
    ]


def test_the_example_fits_gpus_of_80_gb(folder_of):
    path = Path(__file__).parents[3] / "configs/qwen3-235b-two-hosts.yaml"
    model = find_model(args := EngineArgs.from_config(path, model=folder_of(QWEN_235B)))
    needs = model.footprints(2, args)[args.tensor_parallel_size - 1]
    allowed = int(80e9 * args.gpu_memory_utilization)
    assert 64 * cache_pages(needs, allowed, None, 1, working=4 << 30) > 8 * args.max_model_len
