"""The kinds of block, each in a file of its own, under the names that a `LayerSpec` uses."""

from lockstep.workers.model.blocks.attention import AttentionShard
from lockstep.workers.model.blocks.block import BlockShard
from lockstep.workers.model.blocks.experts import ExpertsShard, WholeExpertsShard
from lockstep.workers.model.blocks.gated_mlp import GatedMlpShard

KINDS: dict[str, type[BlockShard]] = {
    "attention": AttentionShard,
    "gated_mlp": GatedMlpShard,
    "experts": ExpertsShard,
}

EXPERT_PARALLEL_KINDS = KINDS | {"experts": WholeExpertsShard}
