"""Keeps an engine fed with answers to check, and gives the verdicts in order."""

import itertools
from collections import deque
from collections.abc import Iterator

from msgspec import UNSET, structs

from lockstep.api.engine import LLMEngine
from lockstep.api.outputs import RequestOutput
from lockstep.api.verify import replay
from lockstep.api.verify.answers import Answer
from lockstep.api.verify.job_input import JobInput
from lockstep.api.verify.response import Shown
from lockstep.api.verify.verdict import Finding, Verdict
from lockstep.cluster.kinds import requests_per_step


class _Check:
    def __init__(self, answer: Answer, engine: LLMEngine, job: JobInput | None) -> None:
        self._job = job
        self.answer, self._claim, self._engine = answer, answer.claim, engine
        self.verdict: Verdict | None = None
        self.name = ""
        self._differences: dict[str, str] = {}
        try:
            self._start()
        except Finding as finding:
            self._end(finding)

    def _start(self) -> None:
        if isinstance(receipt := self.answer.receipt, Finding):
            raise receipt
        self._receipt = receipt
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
        if self._job:
            self._job.tie(self._claim, receipt, self._engine)
        self.name = f"verify-{id(self)}"
        self._engine.add_prepared(self.name, self._request)

    def take(self, result: RequestOutput) -> None:
        try:
            result = replay.as_claimed(self._receipt, result)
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
        self.verdict = self.answer.verdict(
            finding, self._differences, self._engine.model_config.model
        )


def check(
    engine: LLMEngine | Finding, answers: Iterator[Answer], job: JobInput | None = None
) -> Iterator[tuple[int, Verdict]]:
    """Each answer's place and verdict. In place of an engine, there may be why there is none."""
    if isinstance(engine, Finding):
        for answer in answers:
            own = answer.receipt
            yield answer.place, answer.verdict(own if isinstance(own, Finding) else engine)
        return
    window = 2 * requests_per_step(engine.args)
    checks: deque[_Check] = deque()
    running: dict[str, _Check] = {}
    try:
        while True:
            for answer in itertools.islice(answers, window - len(checks)):
                checks.append(begun := _Check(answer, engine, job))
                if begun.verdict is None:
                    running[begun.name] = begun
            if not checks:
                return
            for result in engine.step() if running else ():
                if result.request_id in running:
                    running.pop(result.request_id).take(result)
            while checks and (verdict := checks[0].verdict) is not None:
                yield checks.popleft().answer.place, verdict
    finally:
        if running:
            engine.abort_request(running)
