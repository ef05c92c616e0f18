"""`lockstep doctor --full`"""

import argparse
import signal
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.api.cli.common import engine_args, positive, print_table
from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.llm import LLM
from lockstep.cluster.errors import ClusterError

if TYPE_CHECKING:
    from lockstep.cluster.doctor.full.report import CaseReport, Report

USUAL_STEPS = ("job", "binaries", "families", "shards", "grids", "fallback")
EXTRA_STEPS = ("speed", "sanitize")
ARCHITECTURES = (80, 89, 90, 100)

_FLAGS: dict[str, dict[str, Any]] = {
    "out": {"type": Path, "metavar": "DIR", "help": "Write report.json and output.log here."},
    "speed": {"action": "store_true", "help": "Also time kernels and steps."},
    "sanitize": {"action": "store_true", "help": "Also run compute-sanitizer, if installed."},
    "only": {"nargs": "+", "choices": USUAL_STEPS + EXTRA_STEPS, "help": "Run just these steps."},
    "rehearse": {"action": "store_true", "help": "Without a GPU, at small sizes."},
    "compile_for": {
        "type": int,
        "choices": ARCHITECTURES,
        "help": "Without a GPU, only compile what the steps need on this architecture.",
    },
    "case_timeout": {
        "type": positive,
        "metavar": "SECONDS",
        "help": "How long a case may go without a result. Default: 120, or 600 without a GPU.",
    },
    "batches": {"type": positive, "nargs": "+", "help": "For --speed. Default: 1 16 64."},
    "context": {"type": positive, "help": "For --speed, a prompt's tokens. Default: 2048."},
    "steps": {"type": positive, "help": "For --speed, decode steps a batch. Default: 64."},
    "float32": {"action": "store_true", "help": "For --speed, without the tensor cores."},
    "one_tile": {"action": "store_true", "help": "The same as --float32."},
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_full_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the full check of a GPU")
    group.add_argument("--full", action="store_true", help="Test every claim about GPUs.")
    for name, options in _FLAGS.items():
        group.add_argument(_flag(name), **options)


def refuse_full_flags(args: argparse.Namespace) -> None:
    if given := [name for name in _FLAGS if getattr(args, name)]:
        raise ValueError(f"{_flag(given[0])} needs --full")


def _model(args: argparse.Namespace) -> str | None:
    settings = engine_args(args)
    usual = vars(EngineArgs(settings.model or None, device="cuda"))
    for name, value in vars(settings).items():
        if value != usual[name] and (name, value) != ("device", "auto"):
            raise ValueError(f"--full takes only a model, and chooses {name} for itself")
    if args.rehearse and args.compile_for:
        raise ValueError("give only one of --rehearse and --compile-for")
    return settings.model or None


def _show(case: "CaseReport") -> None:
    state = "FAILED" if case.state == "failed" else case.state
    print(f"{case.step}: {case.name}: {state}, {case.seconds:.0f} s", *case.notes, sep="\n  ")
    print_table([("", "ok" if f.passed else "FAILED", f.name, f.detail) for f in case.findings])
    print_table(
        [
            ("", m.name, f"{m.seconds * 1e6:9.1f} us", f"{m.share:4.0%} of {m.beside}")
            for m in case.measurements
        ]
    )
    if case.state == "failed":
        print(textwrap.indent("\n".join([case.output[-4000:], *case.errors]).strip(), "  "))
    sys.stdout.flush()


def _sum_up(report: "Report") -> None:
    counts = Counter(case.state for case in report.cases)
    what = {"gpu": "The check", "rehearsal": "The rehearsal", "dry": "Compilation"}[report.mode]
    states = ", ".join(f"{count} {state}" for state, count in counts.items())
    verdict = "passed" if report.verdict == "passed" else "FAILED"
    print(f"\n{what} {verdict} in {report.seconds:.0f} s. Cases: {states}.")
    for case in report.cases:
        if case.state == "failed":
            print(f"  failed: {case.step}: {case.name}")
    if report.left_out:
        print(f"Not asked for: {', '.join(report.left_out)}.")
    if report.mode != "gpu":
        print("No GPU was used, so this says nothing about one.")


def run_full(args: argparse.Namespace) -> int:
    model = _model(args)
    try:
        from lockstep.cluster.doctor.full.case import Context, SpeedOptions
        from lockstep.cluster.doctor.full.run import FullCheck
        from lockstep.cluster.doctor.full.steps import STEPS
    except ModuleNotFoundError as error:
        raise ClusterError(f"the full check needs the package {error.name}") from None

    wanted = {*(args.only or USUAL_STEPS), *(step for step in EXTRA_STEPS if getattr(args, step))}
    steps = {name: cases for name, cases in STEPS.items() if name in wanted}
    given = {name: getattr(args, name) for name in ("context", "steps")}
    given["float32"] = args.float32 or args.one_tile
    given["batches"] = tuple(args.batches or ())
    speed = SpeedOptions(**{name: value for name, value in given.items() if value})
    mode: Any = "rehearsal" if args.rehearse else "dry" if args.compile_for else "gpu"
    patience = args.case_timeout or (120 if mode == "gpu" else 600)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `timeout` leaves nothing.
    with tempfile.TemporaryDirectory(prefix="lockstep-doctor-") as folder:
        out, context = args.out or Path(folder), Context(mode, Path(folder), LLM, model, speed)
        try:
            out.mkdir(parents=True, exist_ok=True)
            check = FullCheck(steps, [s for s in STEPS if s not in wanted], context, out, patience)
        except OSError as error:
            raise ValueError(f"cannot write the report to {str(out)!r}: {error.strerror}") from None
        print(*check.report.versions, sep="\n", flush=True)
        try:
            check.run(_show, args.compile_for)
        finally:
            _sum_up(check.report)
    return 0 if check.report.verdict == "passed" else 1
