"""`lockstep verify`"""

import argparse
import dataclasses
import json
import sys
from collections import Counter
from contextlib import closing
from datetime import datetime
from typing import TYPE_CHECKING

from lockstep.api.cli.common import Commands, add_command, engine_args
from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.config.flags import add_flags
from lockstep.api.config.server_settings import RequestSettings
from lockstep.cluster.declaration import declared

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
    parser.add_argument(
        "--input",
        metavar="IN",
        help="The job's input. Each answer must be to its own row, and each row must have one. "
        "Give the job's --seed too, and what its chat template was given.",
    )
    parser.add_argument("--date", metavar="YYYY-MM-DD", help="With --input: the job's date.")
    add_flags(parser, RequestSettings, "requests, with --input")
    EngineArgs.add_cli_args(parser)


def _describe(verdict: "Verdict") -> str:
    where = f"line {verdict.record}"
    where += f", choice {verdict.choice}" if verdict.choice else ""
    where += f" ({verdict.id!r:.80})" if verdict.id is not None else ""
    status = verdict.status.replace("not_checkable", "not checkable here")
    if verdict and verdict.named_model not in (None, verdict.model):
        status += f" with {verdict.model!r}, though it names the model {verdict.named_model!r:.80}"
    status += f" at position {verdict.position}" if verdict.position is not None else ""
    text = ": ".join(filter(None, [where, status, verdict.reason]))
    return text if text.isprintable() else ascii(text)


def run(args: argparse.Namespace) -> int:
    from lockstep.api.batch.storage import StorageError
    from lockstep.api.openai import Options
    from lockstep.api.verify import JobInput, verify

    counts: Counter[str] = Counter()
    differing: set[str] = set()
    file = "/dev/stdin" if args.file == "-" else args.file
    settings, job = engine_args(args), None
    try:
        if args.input:
            given = {name: getattr(args, name) for name in declared(RequestSettings)}
            date = datetime.fromisoformat(args.date) if args.date else None
            job = JobInput(args.input, settings.seed, Options(date=date, **given))
        with closing(verify(file, settings, job=job)) as verdicts:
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
