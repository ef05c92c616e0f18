"""`lockstep verify`"""

import argparse
import dataclasses
import json
import sys
from collections import Counter
from contextlib import closing
from typing import TYPE_CHECKING

from lockstep.api.cli.common import Commands, add_command, engine_args
from lockstep.api.config.engine_args import EngineArgs

if TYPE_CHECKING:
    from lockstep.api.verify import Verdict

_SOME_WRONG, _SOME_UNCHECKED = 3, 4


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "verify",
        run,
        "Check saved answers against their receipts. Exits 0 if all verify, 3 if one is wrong, "
        "and 4 if one cannot be checked here or there are none.",
        "FILE --model MODEL [options]",
    )
    parser.add_argument(
        "file", metavar="FILE", help="Responses, a job's output or receipts: a path, a URL or -."
    )
    parser.add_argument("--json", action="store_true", help="Print each verdict as JSON.")
    parser.add_argument("--quiet", action="store_true", help="Leave out the answers that verify.")
    EngineArgs.add_cli_args(parser)


def _describe(verdict: "Verdict") -> str:
    where = f"line {verdict.record}"
    where += f", choice {verdict.choice}" if verdict.choice else ""
    where += f" ({verdict.id!r:.80})" if verdict.id is not None else ""
    status = verdict.status.replace("not_checkable", "not checkable here")
    status += f" at position {verdict.position}" if verdict.position is not None else ""
    text = ": ".join(filter(None, [where, status, verdict.reason]))
    return text if text.isprintable() else ascii(text)


def run(args: argparse.Namespace) -> int:
    from lockstep.api.batch.storage import StorageError
    from lockstep.api.verify import verify

    counts: Counter[str] = Counter()
    differing: set[str] = set()
    file = "/dev/stdin" if args.file == "-" else args.file
    try:
        with closing(verify(file, engine_args(args))) as verdicts:
            for verdict in verdicts:
                counts[verdict.status] += 1
                differing.update(verdict.differs if verdict else ())
                if not (verdict and args.quiet):
                    fields = dataclasses.asdict(verdict)
                    print(json.dumps(fields) if args.json else _describe(verdict), flush=True)
    except StorageError as error:
        print(f"lockstep: {error}", file=sys.stderr)
        return 1
    if differing:
        print(
            f"lockstep: answers verified that differ from this engine in "
            f"{', '.join(sorted(differing))}; their receipts have what came of those",
            file=sys.stderr,
        )
    print(
        f"{counts['verified']} verified, {counts['wrong']} wrong, "
        f"{counts['not_checkable']} not checkable here, {counts['skipped']} error rows skipped",
        file=sys.stderr if args.json else sys.stdout,
    )
    if counts["wrong"]:
        return _SOME_WRONG
    return _SOME_UNCHECKED if counts["not_checkable"] or not counts["verified"] else 0
