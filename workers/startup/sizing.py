"""What a model takes on each rank, and whether that fits."""

from dataclasses import dataclass

from msgspec.structs import replace

from lockstep.kernels.grid import BLOCK
from lockstep.scheduler.cache.kinds import Kind, pages_for, positions_in
from lockstep.workers.model.blocks.attention import AttentionShard
from lockstep.workers.model.cache.plan import CachePlan, kinds_of_cache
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
    kv_bytes_per_token: int  # while it is within every window
    wire_bytes_per_token: int
    page_bytes: int
    kinds: tuple[Kind, ...]

    def cache_bytes(self, positions: int, chunk: int | None = 1) -> int:
        """What a request of that length needs, in steps of `chunk` rows."""
        return self.page_bytes * pages_for(self.kinds, BLOCK, positions, chunk)

    def positions_in(self, cache_bytes: int, chunk: int | None = 1) -> int:
        return positions_in(self.kinds, BLOCK, cache_bytes // max(self.page_bytes, 1), chunk)


def footprint(
    spec: ModelSpec,
    ranks: int,
    arithmetic: int,
    layers: range | None = None,
    expert_parallel: bool = False,
    device: str = "cpu",
    max_length: int = 1 << 31,
) -> Footprint:
    """Of the stage with these `layers`, or of the whole model."""
    if device == "cuda" and spec.schemes:  # A GPU holds an act-order matrix as bf16.
        kept = {key: own for key, own in spec.schemes.items() if not own.format.ordered}
        spec = replace(spec, schemes=kept)
    shards = [Shard(spec, rank, ranks, layers, expert_parallel) for rank in range(ranks)]
    attention = [AttentionShard(spec, rank, ranks) for rank in range(ranks)]
    kinds = kinds_of_cache(spec, ranks, max_length)
    plans = [CachePlan(spec, own.rank, ranks, own.layers, max_length, kinds) for own in shards]
    return Footprint(
        ranks,
        max(len(shard.heads) for shard in attention),
        max(len(shard.kv_heads) for shard in attention),
        max(shard.weight_bytes for shard in shards),
        max(shard.kv_bytes_per_token(arithmetic) for shard in shards),
        max(shard.wire_bytes_per_token for shard in shards),
        max(plan.page_bytes(arithmetic) for plan in plans),
        kinds,
    )


def cache_pages(
    needs: Footprint,
    free: int,
    asked_bytes: int | None,
    share: float,
    least_room: tuple[int, int] = (1, 1),
    working: int = WORKING_MEMORY,
) -> int:
    """How many pages a rank with `free` bytes holds: as asked, or a share of what is left.

    There are always enough for a request of `least_room`: its length, and its longest chunk.
    """
    kinds, page, (positions, chunk) = needs.kinds, needs.page_bytes, least_room
    least = pages_for(kinds, BLOCK, positions, chunk)
    if asked_bytes is not None:
        state = kinds[0].recurrent
        block = needs.cache_bytes(1) if state else needs.kv_bytes_per_token * BLOCK
        if asked_bytes < block:
            raise ModelError(
                f"kv_cache_memory_bytes is {asked_bytes}, less than one block of {BLOCK} tokens"
                f"{' with its recurrent states' * state}, which takes {block}"
            )
        if not state:  # The pages' unused ends must not shorten the longest request.
            least = max(least, pages_for(kinds, BLOCK, asked_bytes // block * BLOCK, chunk))
    left = free - needs.weight_bytes - working
    pages = max(least, int(asked_bytes or left * share) // page)
    if pages * page > left:
        raise DoesNotFitError(
            f"the model does not fit: at tensor_parallel_size={needs.ranks} a rank needs "
            f"{in_units(needs.weight_bytes)} of weights, {in_units(working)} to work in and "
            f"a KV cache of {in_units(pages * page)}, and it has {in_units(free)} free. "
            "`lockstep plan` lists other sizes"
        )
    return pages
