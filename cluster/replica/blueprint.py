"""What it takes to start a replica, and what is known of one that has started."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from lockstep.cluster.settings import Settings
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.scheduler import Limits
from lockstep.workers.identity import Identity
from lockstep.workers.worker import Readiness, WorkerSetup

_CPU_SHARE = 16  # Past about so many rows, a CPU's step takes longer with each.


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
    settings: Settings
    setup: WorkerSetup
    pinned: Identity | None = None
    refused_nodes: frozenset[str] = frozenset()


class Profile(Struct, frozen=True):
    identity: Identity
    limits: Limits
    rounded_types: list[str]


def profile_of(ranks: Sequence[Readiness], blueprint: Blueprint) -> Profile:
    settings, first = blueprint.settings, ranks[0]
    # The smallest rank decides, and there is no use for more than every request at full length.
    blocks = min(rank.blocks for rank in ranks)
    blocks = min(
        blocks, max(settings.max_num_seqs, 16) * -(-blueprint.setup.max_length // first.block_size)
    )
    speculation = settings.speculative_config
    if speculation is None and blueprint.setup.device == "cpu":
        speculation = Speculation()
    half_a_step = -(-settings.max_num_batched_tokens // 2)
    limits = Limits(
        blocks,
        first.block_size,
        settings.max_num_seqs,
        settings.max_num_batched_tokens,
        settings.enable_chunked_prefill,
        settings.enable_prefix_caching,
        speculation if speculation and speculation.num_speculative_tokens else None,
        settings.max_step_share or (_CPU_SHARE if blueprint.setup.device == "cpu" else half_a_step),
    )
    return Profile(first.identity, limits, first.rounded_types)


class Endpoint(Struct, frozen=True):
    address: str
    key: bytes = b""  # CURVE's, for TCP. It is a secret, which only Ray hands out.

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"


class Launched(Struct, frozen=True):
    id: str
    endpoint: Endpoint
    profile: Profile
    driver: Host
    ranks: list[Host]


class Diagnosis(Struct, frozen=True):
    unreachable: list[str] = []  # hosts
    died: bool = False  # whether a process ended, rather than fell silent


class Launcher(Protocol):
    """Starts and ends replicas on a Ray cluster. Any thread may call it."""

    def start(self, blueprint: Blueprint, least_ranks: int, wait: float) -> Launched:
        """With as many ranks as fit, up to the configured number. `wait` is for room."""

    def stop(self, replica: str, diagnose: bool) -> Diagnosis: ...

    def has_room(self, blueprint: Blueprint, ranks: int) -> bool: ...

    def publish(self, status: bytes) -> None:
        """Offer the deployment's state to `lockstep status`."""

    def close(self) -> None: ...
