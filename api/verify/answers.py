"""The saved answers in order, each with its receipt read, or with why it needs no model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from lockstep.api.batch.records import FileError
from lockstep.api.batch.storage import Location
from lockstep.api.config.stored import MadeWith
from lockstep.api.receipts import LaterReceiptError, Receipt, ReceiptError, read_receipt
from lockstep.api.verify.claims import Claim, claims_in
from lockstep.api.verify.job_input import JobInput
from lockstep.api.verify.verdict import Finding, Verdict


@dataclass(frozen=True)
class Answer:
    place: int  # among all the answers, from 0
    record: int
    claim: Claim
    receipt: Receipt | Finding

    def verdict(
        self, finding: Finding | None, differs: Iterable[str] = (), model: str | None = None
    ) -> Verdict:
        named = self.claim.response.get("model")
        return Verdict(
            status=finding.status if finding else "verified",
            record=self.record,
            choice=self.claim.index,
            id=self.claim.id,
            position=finding.position if finding else None,
            reason=str(finding) if finding else None,
            differs=tuple(differs),
            model=model,
            named_model=None if named is None else str(named),
        )


def made_with_of(receipt: Receipt) -> MadeWith:
    return MadeWith(receipt.model.arithmetic, receipt.model.device_class, receipt.version)


def _read(claim: Claim) -> Receipt | Finding:
    if claim.finding:
        return claim.finding
    try:
        receipt = read_receipt(claim.receipt)
    except LaterReceiptError as error:
        return Finding("not_checkable", str(error))
    except ReceiptError as error:
        return Finding("wrong", str(error))
    obstacle = made_with_of(receipt).obstacle("check")
    return Finding("not_checkable", f"it was made with {obstacle}") if obstacle else receipt


class Saved:
    """A file's answers, which are read as they are needed, a list's, or the one that is given."""

    def __init__(self, saved: object, job: JobInput | None = None) -> None:
        self._saved, self._job = saved, job
        self._file = Location.of(saved) if isinstance(saved, str | PathLike) else None
        self._put_off: dict[int, Answer | None] = {}

    def _records(self) -> Iterator[tuple[int, Any]]:
        if self._file:
            return ((record.line, record) for record in self._file.records())
        saved = self._saved
        one = isinstance(saved, Mapping | bytes) or hasattr(saved, "model_dump")
        return enumerate(saved if isinstance(saved, Iterable) and not one else [saved])

    def _claims(self) -> Iterator[tuple[int, tuple[int, Claim]]]:
        return enumerate((n, claim) for n, saved in self._records() for claim in claims_in(saved))

    def answers(self) -> Iterator[Answer]:
        place = None
        for place, (record, claim) in self._claims():
            fault = self._job and self._job.note(record, claim)
            yield Answer(place, record, claim, fault or _read(claim))
        if self._file and place is None:  # No verdict must not pass for all true.
            raise FileError(f"{self._file} has nothing to verify")

    def put_off(self, answer: Answer) -> None:
        """Of a file only the place is kept, since its answers may not fit in memory."""
        self._put_off[answer.place] = None if self._file else answer

    def those_put_off(self) -> Iterator[Answer]:
        """What has been put off since the last call."""
        left, self._put_off = self._put_off, {}
        yield from filter(None, left.values())
        if self._file and left:
            for place, (record, claim) in self._claims():
                if place in left:
                    del left[place]
                    yield Answer(place, record, claim, _read(claim))
            if left:
                raise FileError(f"{self._file} was cut short while it was being verified")
