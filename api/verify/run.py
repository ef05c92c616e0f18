"""Keeps an engine fed with answers to check, and gives the verdicts in order."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import UNSET, structs

from lockstep.api.engine import LLMEngine
from lockstep.api.outputs import RequestOutput
from lockstep.api.receipts import LaterReceiptError, ReceiptError, read_receipt
from lockstep.api.verify import replay
from lockstep.api.verify.claims import Claim, claims_in
from lockstep.api.verify.response import Shown
from lockstep.api.verify.verdict import Finding, Verdict


class _Check:
    def __init__(self, record: int, claim: Claim, engine: LLMEngine) -> None:
        self._record, self._claim, self._engine = record, claim, engine
        self.verdict: Verdict | None = None
        self.name = ""
        self._differences: dict[str, str] = {}
        try:
            self._start()
        except LaterReceiptError as error:
            self._end(Finding("not_checkable", str(error)))
        except ReceiptError as error:
            self._end(Finding("wrong", str(error)))
        except Finding as finding:
            self._end(finding)

    def _start(self) -> None:
        if self._claim.finding:
            raise self._claim.finding
        self._receipt = receipt = read_receipt(self._claim.receipt)
        if receipt.identity is not UNSET:
            identity = structs.asdict(receipt.identity)
            if self._claim.response.get("identity") not in (None, identity):
                raise Finding("wrong", "the response's identity does not agree with its receipt")
            self._differences = self._engine.identities.offline().differences(identity)
        self._shown = Shown(self._claim, len(receipt.token_ids)) if self._claim.choice else None
        counts = (
            (self._shown.logprobs, self._shown.prompt_logprobs) if self._shown else (None, None)
        )
        self._request = replay.request_for(receipt, self._engine, *counts)
        if tokenizer := self._differences.get("tokenizer"):
            raise Finding("not_checkable", f"it differs from this engine in {tokenizer}")
        self.name = f"verify-{id(self)}"
        self._engine.add_prepared(self.name, self._request)

    def take(self, result: RequestOutput) -> None:
        try:
            replay.judge(self._receipt, self._request, result, self._engine.text)
            if self._shown:
                self._shown.judge(self._request, result, self._engine.text)
        except Finding as finding:
            # Another version of llguidance may well give the same masks, so it is tried.
            masks = self._receipt.sampling.grammar and self._differences.get("grammar_engine")
            excuse = f"it differs from this engine in {masks}, and here {finding}"
            self._end(Finding("not_checkable", excuse) if masks else finding)
        else:
            self._end(None)

    def _end(self, finding: Finding | None) -> None:
        self.verdict = Verdict(
            status=finding.status if finding else "verified",
            record=self._record,
            choice=self._claim.index,
            id=self._claim.id,
            position=finding.position if finding else None,
            reason=str(finding) if finding else None,
            differs=tuple(self._differences),
        )


def verify(engine: LLMEngine, records: Iterable[tuple[int, Any]]) -> Iterator[Verdict]:
    """A verdict for each answer in the numbered records, which are read as they are needed."""
    window = 2 * engine.args.max_num_seqs * engine.args.data_parallel_size
    claims = ((number, claim) for number, saved in records for claim in claims_in(saved))
    checks: deque[_Check] = deque()
    running: dict[str, _Check] = {}
    try:
        while True:
            for number, claim in itertools.islice(claims, window - len(checks)):
                checks.append(check := _Check(number, claim, engine))
                if check.verdict is None:
                    running[check.name] = check
            if not checks:
                return
            for result in engine.step() if running else ():
                if result.request_id in running:
                    running.pop(result.request_id).take(result)
            while checks and (verdict := checks[0].verdict) is not None:
                checks.popleft()
                yield verdict
    finally:
        if running:
            engine.abort_request(running)
