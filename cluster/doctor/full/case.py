"""What a step of the full check is made of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from lockstep.kernels.checks.findings import Finding

T = TypeVar("T")


@dataclass(frozen=True)
class SpeedOptions:
    batches: tuple[int, ...] = (1, 16, 64)
    context: int = 2048
    steps: int = 64
    float32: bool = False


@dataclass(frozen=True)
class Context:
    """What every case is given."""

    # A rehearsal computes under Triton's interpreter. A dry run only finds the binaries to compile.
    mode: Literal["gpu", "rehearsal", "dry"]
    folder: Path  # for checkpoints; it is removed at the end
    llm: Callable[..., Any]  # `lockstep.LLM`, which the cluster's code may not import
    model: str | None = None  # for the main job
    speed: SpeedOptions = field(default_factory=SpeedOptions)
    gpus: int = 1

    def size(self, full: T, rehearsed: T) -> T:
        return rehearsed if self.mode == "rehearsal" else full


@dataclass(frozen=True)
class Measurement:
    name: str
    seconds: float
    share: float  # of the speed of `beside`
    beside: str


Result: TypeAlias = Finding | Measurement | str
"""A string is a note."""


class CannotRunError(Exception):
    """This host lacks the hardware or the tool for a case. It is the only skip that is allowed."""


@dataclass(frozen=True)
class Case:
    name: str
    work: Callable[[Context], Iterator[Result]]  # It goes to another process, so it must pickle.
