"""Takes the cases in order, and goes on after a failure."""

import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from lockstep.cluster.doctor.cpu import cpu_name
from lockstep.cluster.doctor.full.case import CannotRunError, Case, Context, Result
from lockstep.cluster.doctor.full.child import CaseError, Child
from lockstep.cluster.doctor.full.compiling import Compiler
from lockstep.cluster.doctor.full.report import CaseReport, Report
from lockstep.cluster.doctor.quick import versions
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.simulated.dry_run import CHIPS, Chip

_MOST_OUTPUT = 64 << 10  # bytes of a case's output in the report; the log has all


def _open_gpu(context: Context) -> Iterator[Any]:
    if not (count := torch.cuda.device_count()):
        detail = f"PyTorch {torch.__version__} sees none; --rehearse runs the check without one"
        yield Finding("GPU", False, detail)
        return
    gpu = Gpu(0)
    yield Finding("GPU", True, f"{count} x {gpu.describe()}")
    yield f"answers are compared with {cpu_name()}"
    yield count, Chip(gpu.architecture, gpu.processors, gpu.shared_memory)


class FullCheck:
    def __init__(
        self,
        steps: Mapping[str, Sequence[Case]],
        left_out: list[str],
        context: Context,
        out: Path,
        patience: float,
    ) -> None:
        """In the mode "dry", it only compiles."""
        self._context, self._out, self._patience = context, out, patience
        self._cases = [case for cases in steps.values() for case in cases]
        self._start, self._log = time.monotonic(), out / "output.log"
        self._child = Child(self._log, patience)
        self._compiler: Compiler | None = None
        self._chip: Chip | None = None
        reports = [CaseReport(step, case.name) for step, cases in steps.items() for case in cases]
        if context.mode != "dry":
            reports.insert(0, CaseReport("host", "this host"))
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.report = Report(context.mode, now, versions(), left_out, reports)
        self._log.write_bytes(b"")
        self._save()

    def run(self, show: Callable[[CaseReport], None], architecture: int | None = None) -> None:
        """`show` gets each case's report as it ends. A dry run is for the given architecture."""
        os.environ["LOCKSTEP_CACHE"] = str(self._context.folder)  # for made-up weights' digests
        reports = iter(self.report.cases)
        try:
            if architecture:
                self._chip = CHIPS[architecture]
            else:
                show(self._take(next(reports), Case("this host", _open_gpu)))
            if self._chip is None:
                return
            if self._context.mode != "rehearsal":
                self._compiler = Compiler(self._chip, self._cases, self._context)
            for report, case in zip(reports, self._cases, strict=True):
                show(self._take(report, case))
        finally:
            self._child.end()
            if self._compiler:
                self._compiler.end()

    def _save(self) -> None:
        self.report.seconds = round(time.monotonic() - self._start, 1)
        self.report.write(self._out / "report.json")

    def _collect(self, report: CaseReport, results: Iterator[Result]) -> None:
        try:
            for result in results:
                if isinstance(result, tuple):
                    gpus, self._chip = result
                    self._context = replace(self._context, gpus=gpus)
                    continue
                report.add(result)
                self._save()
        except CannotRunError as error:
            report.notes.append(str(error))
            report.state = "running" if report.errors else "cannot run here"
        except CaseError as error:
            report.errors.append(str(error))
        except Exception:
            report.errors.append(traceback.format_exc())

    def _take(self, report: CaseReport, case: Case) -> CaseReport:
        report.state, start = "running", time.monotonic()
        self._save()
        with self._log.open("a+b", buffering=0) as log:
            log.write(f"== {report.step}: {case.name}\n".encode())
            begin = log.tell()
            if self._compiler:
                # After a failure here the case still runs, and compiles for itself.
                self._collect(report, self._compiler.wait(case, self._patience))
            if self._context.mode != "dry":
                self._collect(report, self._child.run(case, self._context))
            elif not report.findings and not report.errors:
                report.state = "cannot run here"
            log.seek(max(begin, self._log.stat().st_size - _MOST_OUTPUT))
            report.output = log.read().decode(errors="replace")
            log.write("".join(f"{error}\n" for error in report.errors).encode())
        if report.state == "running":
            report.judge()
        report.seconds = round(time.monotonic() - start, 1)
        self._save()
        return report
