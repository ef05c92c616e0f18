"""What checking an answer finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

Status: TypeAlias = Literal["verified", "wrong", "not_checkable", "skipped"]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """It is true only if the answer verified. `skipped` is for an error, which has no answer."""

    status: Status
    record: int  # its line in a file, from 1, or its index in a list
    choice: int = 0
    id: str | None = None  # a row's custom_id, or a response's id
    position: int | None = None  # of the first token that is wrong, from 0
    reason: str | None = None
    differs: tuple[str, ...] = ()  # the parts of its identity that this engine has otherwise
    model: str | None = None  # that it was checked with
    named_model: str | None = None  # what the response calls its model, which no receipt covers

    def __bool__(self) -> bool:
        return self.status == "verified"


class Finding(Exception):
    """Ends the checking of one answer."""

    def __init__(self, status: Status, reason: str, position: int | None = None) -> None:
        super().__init__(reason)
        self.status, self.position = status, position


def first_difference(one: Sequence[object], other: Sequence[object]) -> int | None:
    """If one is the start of the other, they differ where it ends."""
    unequal = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unequal, None if len(one) == len(other) else min(len(one), len(other)))
