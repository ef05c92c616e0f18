"""What a model takes on each rank, and whether that fits."""

from dataclasses import dataclass

from msgspec.structs import replace

from lockstep.workers.model.blocks.attention import AttentionShard
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import ModelError, ModelSpec

WORKING_MEMORY = 256 << 20
"""Set aside on each rank for activations and logits."""


class DoesNotFitError(ModelError):
    """A rank has too little memory."""


def in_units(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


@dataclass(frozen=True)
class Footprint:
    """The most that any rank of a group holds or sends."""

    ranks: int
    heads: int
    kv_heads: int
    weight_bytes: int
    kv_bytes_per_token: int
    wire_bytes_per_token: int


def footprint(
    spec: ModelSpec,
    ranks: int,
    arithmetic: int,
    layers: range | None = None,
    expert_parallel: bool = False,
    device: str = "cpu",
) -> Footprint:
    """Of the stage with these `layers`, or of the whole model."""
    if device == "cuda" and spec.schemes:  # A GPU holds an act-order matrix as bf16.
        kept = {key: own for key, own in spec.schemes.items() if not own.format.ordered}
        spec = replace(spec, schemes=kept)
    shards = [Shard(spec, rank, ranks, layers, expert_parallel) for rank in range(ranks)]
    attention = [AttentionShard(spec, rank, ranks) for rank in range(ranks)]
    return Footprint(
        ranks,
        max(len(shard.heads) for shard in attention),
        max(len(shard.kv_heads) for shard in attention),
        max(shard.weight_bytes for shard in shards),
        max(shard.kv_bytes_per_token(arithmetic) for shard in shards),
        max(shard.wire_bytes_per_token for shard in shards),
    )


def cache_blocks(
    needs: Footprint,
    block_size: int,
    free: int,
    asked_bytes: int | None,
    share: float,
    least: int,
    working: int = WORKING_MEMORY,
) -> int:
    """How many blocks a rank with `free` bytes holds: as asked, or a share of what is left."""
    block_bytes = needs.kv_bytes_per_token * block_size
    if asked_bytes is not None and asked_bytes < block_bytes:
        raise ModelError(
            f"kv_cache_memory_bytes is {asked_bytes}, less than one block of {block_size} tokens, "
            f"which takes {block_bytes}"
        )
    left = free - needs.weight_bytes - working
    blocks = max(least, int(asked_bytes or left * share) // block_bytes)
    if blocks * block_bytes > left:
        raise DoesNotFitError(
            f"the model does not fit: at tensor_parallel_size={needs.ranks} a rank needs "
            f"{in_units(needs.weight_bytes)} of weights, {in_units(working)} to work in and "
            f"a KV cache of {blocks * block_size} tokens at {in_units(needs.kv_bytes_per_token)} "
            f"each, and it has {in_units(free)} free. `lockstep plan` lists other sizes"
        )
    return blocks
