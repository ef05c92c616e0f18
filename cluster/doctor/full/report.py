"""The record of a full check. It is rewritten at every result, so a run that is cut off has one."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lockstep.cluster.doctor.full.case import Measurement, Result
from lockstep.kernels.checks.findings import Finding


@dataclass
class CaseReport:
    step: str
    name: str
    state: Literal["not run", "running", "passed", "failed", "cannot run here"] = "not run"
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # whole tracebacks
    output: str = ""  # the end of what its process printed

    def add(self, result: Result) -> None:
        match result:
            case Finding():
                self.findings.append(result)
            case Measurement():
                self.measurements.append(result)
            case _:
                self.notes.append(result)

    def judge(self) -> None:
        """A case that has shown nothing has not passed."""
        shown = bool(self.findings or self.measurements)
        sound = not self.errors and all(finding.passed for finding in self.findings)
        self.state = "passed" if shown and sound else "failed"


@dataclass
class Report:
    mode: str
    started: str
    versions: list[str]
    left_out: list[str]  # steps that were not asked for
    cases: list[CaseReport]
    seconds: float = 0.0

    @property
    def verdict(self) -> Literal["passed", "failed", "unfinished"]:
        states = {case.state for case in self.cases}
        if "failed" in states:
            return "failed"
        return "unfinished" if states & {"not run", "running"} else "passed"

    def write(self, path: Path) -> None:
        content = {"format": 1, "verdict": self.verdict} | dataclasses.asdict(self)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(content, indent=1) + "\n")
        draft.replace(path)
