"""`lockstep doctor`"""

import argparse

from lockstep.api.cli.common import (
    Commands,
    add_command,
    add_model_argument,
    engine_args,
    print_table,
)
from lockstep.api.cli.doctor_full import add_full_flags, refuse_full_flags, run_full


def register(commands: Commands) -> None:
    summary = "Check this host's kernels, the promise and a collective, and time each kernel."
    parser = add_command(
        commands, "doctor", run, summary, "[--model MODEL] [-tp N | --full] [options]"
    )
    parser.add_argument("--skip-speed", action="store_true", help="Do not time the kernels.")
    add_full_flags(parser)
    add_model_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.full:
        return run_full(args)
    refuse_full_flags(args)
    from lockstep.cluster.doctor.quick import diagnose

    results = []
    for section in diagnose(engine_args(args), not args.skip_speed):
        print(section.title, *section.notes, sep="\n  ")
        results += [finding.passed for finding in section.findings]
        print_table(
            [("", "ok" if f.passed else "FAILED", f.name, f.detail) for f in section.findings]
        )
        print_table(
            [
                (
                    "",
                    t.kernel,
                    t.shape,
                    f"{t.seconds * 1e6:9.0f} us",
                    f"{t.share:4.0%} of {t.limit}",
                )
                for t in section.timings
            ]
        )
        print(flush=True)
    failed = results.count(False)
    print(
        f"{failed} of {len(results)} checks FAILED" if failed else f"{len(results)} checks passed"
    )
    return 1 if failed else 0
