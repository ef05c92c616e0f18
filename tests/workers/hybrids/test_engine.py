"""The families that mix kinds of layer, as users meet them: memory, plans, receipts and faults."""

import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import LLM, ModelError, SamplingParams
from lockstep.api.cli.main import main
from lockstep.api.server.metrics import Metrics
from lockstep.workers.model.families import read_config
from lockstep.workers.model.sharding import stage_layers
from lockstep.workers.startup.sizing import footprint
from tests import models
from tests.bits import bits
from tests.golden import family_jobs, golden
from tests.threaded import ThreadedRanks

GEMMA_3_27B = {"model_type": "gemma3_text", "hidden_size": 5376, "num_hidden_layers": 62}
GEMMA_3_27B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
GEMMA_3_27B |= {"intermediate_size": 21504, "sliding_window": 1024}
TEXT = [3 + (i * i * 7 + i // 3) % 250 for i in range(2100)]
PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)


def engine(folder, **settings):
    return LLM(folder, device="cpu", cpus_per_rank=1, **settings)


def test_a_long_request_at_gemma_3_27bs_shape_holds_under_a_quarter():
    needs = footprint(read_config(GEMMA_3_27B)[0], 1, 2)
    every_layer_whole = 32_000 * needs.kv_bytes_per_token
    assert needs.cache_bytes(32_000) < every_layer_whole / 5
    assert needs.cache_bytes(30_720, chunk=2048) < every_layer_whole / 4  # Its fullest step.


def test_the_pool_admits_that_many_more_requests(tmp_path):
    """As there, five layers in six have a window of a 32nd of a request."""
    types = [*["sliding_attention"] * 5, "full_attention"]
    shape = {"num_hidden_layers": 6, "layer_types": types, "sliding_window": 128}
    folder = models.write_model(tmp_path, "gemma3", max_position_embeddings=4200, **shape)
    prompts = [[nth + 3, *TEXT, *TEXT][:4000] for nth in range(5)]
    one_whole = 4096 * 6 * 2 * 64  # tokens, layers, heads and bytes
    params = SamplingParams(seed=1, max_tokens=90, ignore_eos=True)
    with engine(folder, kv_cache_memory_bytes=one_whole, max_num_batched_tokens=256) as llm:
        for nth, prompt in enumerate(prompts):
            llm.llm_engine.add_request(str(nth), prompt, params)
        most = 0
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
            most = max(most, llm.llm_engine.status().replicas[0].running)
        assert most >= 4 and llm.llm_engine.status().preemptions == 0


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_small", "mistral"])
def test_a_second_turn_and_its_receipt(tmp_path, family):
    with engine(models.write_model(tmp_path, family, max_position_embeddings=2200)) as llm:
        params = SamplingParams(seed=1, max_tokens=400, ignore_eos=True)
        [first] = llm.generate([TEXT[:1600]], params, use_tqdm=False)
        turn = TEXT[:1600] + first.outputs[0].token_ids + TEXT[:40]
        [second] = llm.generate([turn], PARAMS, use_tqdm=False)
        assert 2000 - second.num_cached_tokens <= 256
        llm.reset_prefix_cache()
        assert bits(llm.generate([turn], PARAMS, use_tqdm=False)[0]) == bits(second)
        assert [verdict.status for verdict in llm.verify([first, second])] == ["verified"] * 2
        second.outputs[0].token_ids[9] ^= 1
        assert llm.verify([second])[0].status == "wrong"


def test_the_metrics_tell_the_kinds_apart(family_model):
    with engine(family_model("qwen3_5")) as llm:
        (own := llm.llm_engine).add_request("one", TEXT[:200], PARAMS)
        own.step()
        registry = Metrics("m", own.status).registry
        shares = [
            registry.get_sample_value(
                "lockstep:cache_usage_perc", {"model_name": "m", "kind": kind}
            )
            for kind in ("recurrent", "full")
        ]
        assert shares[0] / shares[1] == pytest.approx(3 / 4)


def test_plan_says_what_each_layer_keeps(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_3_27B))
    assert main(["plan", str(tmp_path), "--max-model-len=32000", "--device=cpu"]) == 0
    _, kinds, _, first, *_ = capsys.readouterr().out.splitlines()
    assert kinds == "Layers that keep the last 1024 tokens: 52; every token: 10"
    assert first.endswith("2.9 GiB")


def test_a_cache_without_room_for_a_state_is_refused(family_model):
    with pytest.raises(ModelError, match="one block of 64 tokens with its recurrent states"):
        engine(family_model("qwen3_5"), kv_cache_memory_bytes=20_000)


def test_a_cache_that_held_a_request_without_windows_still_does(tmp_path):
    types = [*["sliding_attention"] * 7, *["full_attention"] * 2]
    folder = models.write_model(tmp_path, "gemma3", num_hidden_layers=9, layer_types=types)
    with engine(folder, kv_cache_memory_bytes=128 * 9 * 2 * 64) as llm:
        llm.generate([TEXT[:99]], PARAMS, use_tqdm=False, on_error="raise")


def test_no_stage_starts_among_layers_that_share_keys():
    config = {"model_type": "gemma4_text", "num_hidden_layers": 12, "num_kv_shared_layers": 6}
    spec, _ = read_config(config)
    assert [own.start for own in stage_layers(spec, 3)] == [0, 3, 4]
    with pytest.raises(ModelError, match="the last 8 layers share keys and values"):
        stage_layers(spec, 2, [5, 7])
    with pytest.raises(ModelError, match="allows 1 to 5"):
        stage_layers(spec, 6)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("qwen3_5_text", {"attn_output_gate": False}, "sets attn_output_gate to false"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type must be silu"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "24 linear value heads cannot share 16"),
        ("qwen3_5_text", {"linear_key_head_dim": 512}, "linear_key_head_dim is 512"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 32}, "no layer with full_att"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 27}, "no earlier full_attention layer"),
        ("gemma4_text", {"per_layer_config": {"5": {"skip": []}}}, "5 sets skip"),
        ("gemma4_text", {"per_layer_config": {"99": {}}}, "'99', which is not a layer"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "must be its vocab_size"),
        ("gemma4_text", {"enable_moe_block": True}, "num_experts must be an integer"),
    ],
)
def test_what_would_give_wrong_results_is_refused(kind, changes, cause):
    with pytest.raises(ModelError, match=cause):
        read_config({"model_type": kind} | changes)


@pytest.mark.parametrize(
    ("family", "unused"),
    [
        ("qwen3_5_moe", "mtp.layers.0.mlp.gate.weight"),
        ("gemma4_small", "model.language_model.layers.4.self_attn.k_proj.weight"),
        ("gemma4_small", "model.audio_tower.layers.0.weight"),
    ],
)
@pytest.mark.parametrize("original", [True, False])
def test_both_layouts_load_and_what_is_unused_is_skipped(tmp_path, family, unused, original):
    folder = models.write_model(tmp_path, family, {"save_original_format": original})
    path = folder / "model.safetensors"
    save_file(load_file(path) | {unused: torch.zeros(3)}, path)
    group = ThreadedRanks(folder, arithmetic=2)
    assert group.digests(family_jobs()[1:2]) == golden("families", 2)[family][1:2]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "gemma4_moe", "gemma4_small"])
def test_quantised_at_load_they_keep_one_answer(tmp_path, family):
    folder = models.write_model(tmp_path, family, intermediate_size=256, moe_intermediate_size=256)
    one, two = (ThreadedRanks(folder, n, arithmetic=2, quantization="int8") for n in (1, 2))
    assert len(one.spec.schemes) > 12
    assert one.digests(family_jobs()[1:3]) == two.digests(family_jobs()[1:3], budget=9)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_small"])
def test_an_update_gives_the_checkpoints_answers(tmp_path, family_model, family):
    folder = models.write_model(tmp_path, family)
    tensors = {name: t * 1.25 for name, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")
    with engine(family_model(family)) as updated, engine(folder) as loaded:
        updated.generate([TEXT[:200]], PARAMS, use_tqdm=False)
        updated.update_weights(tensors.items())
        got, wanted = (
            e.generate([TEXT[:200]], PARAMS, use_tqdm=False)[0] for e in (updated, loaded)
        )
    assert (bits(got), got.fingerprint) == (bits(wanted), wanted.fingerprint)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_small"])
def test_a_killed_rank_changes_no_bit(family_model, family):
    params = SamplingParams(seed=1, max_tokens=600, ignore_eos=True)
    with engine(family_model(family)) as llm:
        [wanted] = llm.generate([TEXT[:200]], params, use_tqdm=False)
    with engine(family_model(family), tensor_parallel_size=2) as llm:
        (own := llm.llm_engine).add_request("one", TEXT[:200], params)
        while not (results := own.step()):
            pass
        os.kill(own.status().replicas[0].ranks[1].pid, signal.SIGKILL)
        while own.has_unfinished_requests():
            results = own.step() or results
        assert bits(results[0]) == bits(wanted) and own.status().replicas[0].restarts == 1
