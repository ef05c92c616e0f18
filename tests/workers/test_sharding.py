import numpy as np
import pytest

from lockstep import ModelError
from lockstep.workers.model.blocks.attention import AttentionShard
from lockstep.workers.model.blocks.gated_mlp import GatedMlpShard
from lockstep.workers.model.families import read_config
from lockstep.workers.model.sharding import Shard
from lockstep.workers.startup.sizing import DoesNotFitError, cache_pages, footprint

FIELDS = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
FIELDS += ("num_attention_heads", "num_key_value_heads")
# Published shapes, and the parameter counts that go with them.
MODELS = {
    "Mistral-7B": (("mistral", 32000, 4096, 14336, 32, 32, 8), 7_241_732_096),
    "Gemma-7B": (("gemma", 256000, 3072, 24576, 28, 16, 16), 8_537_680_896),
    "Qwen2.5-7B": (("qwen2", 152064, 3584, 18944, 28, 28, 4), 7_615_616_512),
    "Qwen2.5-72B": (("qwen2", 152064, 8192, 29568, 80, 64, 8), 72_706_203_648),
    "Llama-3.1-70B": (("llama", 128256, 8192, 28672, 80, 64, 8), 70_553_706_496),
}


def spec_of(name):
    return read_config(dict(zip(FIELDS, MODELS[name][0], strict=True)))[0]


@pytest.mark.parametrize("name", MODELS)
def test_every_weight_is_held_once(name):
    spec = spec_of(name)
    assert Shard(spec).weight_bytes == 2 * MODELS[name][1]
    for ranks in range(1, 9):
        shards = [Shard(spec, rank, ranks) for rank in range(ranks)]
        parts = [shard.parts() for shard in shards]
        for tensor, whole in Shard(spec).parts().items():
            if not whole.index:  # Norms, and biases that are added after the sum.
                assert all(own[tensor] == whole for own in parts)
                continue
            holders = np.zeros(whole.shape[len(whole.index) - 1], int)
            for own in parts:
                holders[own[tensor].index[-1]] += 1
            replicated = "k_proj" in tensor or "v_proj" in tensor
            assert holders.min() >= 1 if replicated else (holders == 1).all(), (tensor, ranks)

        # The slices are the model's, however many ranks there are.
        attention = [AttentionShard(spec, rank, ranks) for rank in range(ranks)]
        heads = {b // spec.head_dim for s in attention for b in s.borders}
        assert sorted(heads) == AttentionShard.slices(spec)
        mlps = [GatedMlpShard(spec, rank, ranks) for rank in range(ranks)]
        assert sorted({b for s in mlps for b in s.borders}) == GatedMlpShard.slices(spec)
        used = [s.kv_heads[at] for s in attention for at in s.head_map]
        assert used == [head * spec.kv_heads // spec.heads for head in range(spec.heads)]


def test_too_many_ranks():
    with pytest.raises(
        ModelError, match="tensor_parallel_size is 17, but this model allows 1 to 16"
    ):
        Shard(spec_of("Mistral-7B"), 0, 17)


def test_a_model_that_does_not_fit_says_so_with_the_plans_numbers():
    needs = footprint(spec_of("Mistral-7B"), 2, 1)
    with pytest.raises(
        DoesNotFitError, match=r"6\.7 GiB of weights.* cache of 4\.0 MiB.* 4\.0 GiB free"
    ):
        cache_pages(needs, 4 << 30, None, 0.5)
    assert cache_pages(needs, 8 << 30, 1 << 30, 0.5) == 256
    assert 120 < cache_pages(needs, 8 << 30, None, 0.5) < 130
