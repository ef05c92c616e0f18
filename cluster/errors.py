"""What can go wrong with a group of ranks."""

from collections.abc import Sequence

from msgspec import Struct

from lockstep.workers.model.spec import ModelError


class ClusterError(RuntimeError):
    """The engine cannot start or go on. No request is at fault."""


class NoCapacityError(ClusterError):
    """The cluster has no room for the ranks."""


class RayEndedError(ClusterError):
    """The Ray cluster itself is gone, so nothing can be restarted on it."""


class RankLostError(ClusterError):
    """A rank or a driver died, froze, failed or was cut off."""


class HostRefusedError(ClusterError):
    """A host cannot take part: it lacks something, or would give other bits."""

    def __init__(self, message: str, node: str = "") -> None:
        super().__init__(message)
        self.node = node


class HostModelError(HostRefusedError, ModelError):
    """A host cannot find or read the model."""


class RankAnswer(Struct, frozen=True):
    rank: int
    host: str
    token: int | None  # None if the step draws no token for the request
    digest: str


class RankMismatchError(ClusterError):
    """The ranks disagree about a request. Nothing from that step was delivered."""

    def __init__(self, step: int, request: str, ranks: Sequence[RankAnswer]) -> None:
        super().__init__(step, request, list(ranks))
        self.step, self.request, self.ranks = step, request, list(ranks)

    def __str__(self) -> str:
        answers = "; ".join(
            f"rank {r.rank} on {r.host} has token {r.token} and digest {r.digest}"
            for r in self.ranks
        )
        return f"the ranks disagree at step {self.step} about request {self.request!r}: {answers}"
