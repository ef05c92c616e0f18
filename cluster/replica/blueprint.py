"""What the groups of a kind of replica are built from, and what is known of one that has loaded."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from lockstep.cluster.kinds import shapes
from lockstep.cluster.settings import Settings
from lockstep.scheduler.cache.kinds import pages_for, pages_of_state
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Chunk
from lockstep.workers.loading.identity import Identity
from lockstep.workers.model.sharding import Shard, stage_layers
from lockstep.workers.worker import Readiness, WorkerSetup

_CPU_SHARE = 12  # Each row lengthens a CPU's step: by 2 ms for the costliest sampling.
_SNAPSHOTS = 4  # that a request leaves of its recurrent state
_FULL_ROWS = {"cpu": 8, "cuda": 128}
# Far below any real device, so only a step that hangs is late.
_SLOWEST_FLOPS = {"cpu": 2e8, "cuda": 1e12}
_SLOWEST_LOAD = 5e6  # bytes a second


class Host(Struct, frozen=True):
    """Where a process of a replica runs."""

    node: str
    name: str
    address: str
    pid: int
    cores: int
    version: str

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


class Blueprint(Struct, frozen=True):
    kinds: list[Settings]  # all of the deployment's, with no device left to "auto"
    kind: int  # which of them it is for
    setup: WorkerSetup
    pinned: Identity | None = None

    @property
    def settings(self) -> Settings:
        return self.kinds[self.kind]

    def for_ranks(self, ranks: int) -> "Blueprint":
        """With the stages that a group of that many has."""
        kind, stages = self.settings, shapes(self.settings)[ranks]
        asked = kind.pipeline_layers if stages == kind.pipeline_parallel_size else None
        counts = tuple(map(len, stage_layers(self.setup.spec, stages, asked)))
        return replace(self, setup=replace(self.setup, stage_layers=counts if stages > 1 else None))

    @property
    def speeds_may_differ(self) -> bool:
        """Replicas of one kind may yet be on different models of GPU."""
        several_gpus = self.settings.device == "cuda" and self.settings.data_parallel_size > 1
        return len(self.kinds) > 1 or several_gpus


class Profile(Struct, frozen=True):
    identity: Identity
    limits: Limits
    rounded_types: list[str]
    faster_in_2: bool = False


def profile_of(ranks: Sequence[Readiness], blueprint: Blueprint, ahead: bool = True) -> Profile:
    """`ahead` is the default of `async_scheduling`."""
    settings, first = blueprint.settings, ranks[0]
    # The smallest rank decides, and there is no use for more than every request at full length.
    whole = pages_for(first.kinds, first.block_size, blueprint.setup.max_length)
    snapshots = _SNAPSHOTS * pages_of_state(first.kinds)
    pages = min(rank.pages for rank in ranks)
    pages = min(pages, max(settings.max_num_seqs, 16) * (whole + snapshots))
    speculation = settings.speculative_config
    if speculation is None and blueprint.setup.device == "cpu":
        speculation = Speculation()
    half_a_step = -(-settings.max_num_batched_tokens // 2)
    limits = Limits(
        pages,
        first.block_size,
        settings.max_num_seqs,
        settings.max_num_batched_tokens,
        settings.enable_chunked_prefill,
        settings.enable_prefix_caching,
        speculation if speculation and speculation.num_speculative_tokens else None,
        settings.max_step_share or (_CPU_SHARE if blueprint.setup.device == "cpu" else half_a_step),
        len(blueprint.setup.stage_layers or [0]),
        ahead if settings.async_scheduling is None else settings.async_scheduling,
        _FULL_ROWS[blueprint.setup.device],
        first.kinds,
    )
    faster_in_2 = all(rank.faster_in_2 for rank in ranks)  # The slowest rank sets the pace.
    return Profile(first.identity, limits, first.rounded_types, faster_in_2)


class Allowance:
    """Seconds that chunks may take beyond `step_timeout`."""

    def __init__(self, setup: WorkerSetup, ranks: int) -> None:
        spec, rate = setup.spec, _SLOWEST_FLOPS[setup.device] * ranks
        # A weight takes two operations for each token, however few bits it has.
        self._per_token = 2 * Shard(spec).active_weights / rate
        self.for_loading = Shard(spec).weight_bytes / _SLOWEST_LOAD
        self._per_pair = 4 * len(spec.layers) * spec.heads * spec.head_dim / rate

    def __call__(self, chunks: Sequence[Chunk]) -> float:
        seconds = (
            c.count * (self._per_token + (c.start + c.count) * self._per_pair) for c in chunks
        )
        return min(sum(seconds), 1e6)


class Endpoint(Struct, frozen=True):
    address: str
    key: bytes = b""  # CURVE's, for TCP. It is a secret, which only Ray hands out.

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"
