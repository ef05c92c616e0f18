"""The kinds of block, each in a file of its own, under the names that a `LayerSpec` uses."""

from lockstep.workers.model.blocks.attention import (
    AttentionShard,
    KeysAsValuesShard,
    SharedAttentionShard,
)
from lockstep.workers.model.blocks.block import BlockShard
from lockstep.workers.model.blocks.delta import LOG_RATES, DeltaShard
from lockstep.workers.model.blocks.experts import CORRECTION, ExpertsShard, WholeExpertsShard
from lockstep.workers.model.blocks.gated_mlp import GatedMlpShard, SideMlpShard
from lockstep.workers.model.blocks.layer_embedding import LayerEmbeddingShard
from lockstep.workers.model.blocks.side_experts import SideExpertsShard, WholeSideExpertsShard

KINDS: dict[str, type[BlockShard]] = {
    "attention": AttentionShard,
    "keys_as_values": KeysAsValuesShard,
    "shared_attention": SharedAttentionShard,
    "delta": DeltaShard,
    "gated_mlp": GatedMlpShard,
    "experts": ExpertsShard,
    "side_mlp": SideMlpShard,
    "side_experts": SideExpertsShard,
    "layer_embedding": LayerEmbeddingShard,
}

EXPERT_PARALLEL_KINDS = KINDS | {
    "experts": WholeExpertsShard,
    "side_experts": WholeSideExpertsShard,
}

UNROUNDED = CORRECTION, LOG_RATES
"""How the names of the tensors end that are kept in float32."""
