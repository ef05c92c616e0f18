"""`lockstep check`"""

import argparse
import asyncio
import dataclasses
import json
from typing import TYPE_CHECKING

from lockstep.api.cli.common import Commands, add_command, print_table
from lockstep.api.cli.remote_flags import add_count, add_remote_flags

if TYPE_CHECKING:
    from lockstep.api.client.drift import Report


def register(commands: Commands) -> None:
    summary = "Find out whether an OpenAI-compatible server's answers drift. Exits 1 if they do."
    parser = add_command(commands, "check", run, summary, "--base-url URL [options]")
    add_remote_flags(parser)
    parser.add_argument(
        "--route", choices=("chat", "completions"), default="chat", help="Default: chat."
    )
    add_count(parser, "--probes", 8, "Requests to compare, in turn greedy and seeded.")
    add_count(parser, "--max-tokens", 64, "Tokens in each answer.")
    add_count(parser, "--concurrency", 16, "Other requests in flight under load.")
    add_count(parser, "--rounds", 2, "Times that each probe is sent under load.")


async def _check(args: argparse.Namespace) -> "Report":
    from lockstep.api.client.drift import check
    from lockstep.api.client.remote import connect

    async with connect(args.base_url, args.api_key, args.timeout) as remote:
        return await check(
            remote,
            args.model or await remote.first_model(),
            chat=args.route == "chat",
            count=args.probes,
            max_tokens=args.max_tokens,
            concurrency=args.concurrency,
            rounds=args.rounds,
        )


def _print(report: "Report") -> None:
    rows: list[tuple[object, ...]] = [("", "answers", "texts changed", "logprobs changed")]
    for phase in report.phases:
        logprobs = phase.logprobs_changed if report.has_logprobs else "not given"
        rows.append((phase.name, phase.answers, phase.texts_changed, logprobs))
    print_table(rows)
    for phase in report.phases:
        for what, first in (("text", phase.first_token), ("logprob", phase.first_logprob)):
            if first:
                print(
                    f"{phase.name}: a {what} first differs at {first.unit} {first.position} "
                    f"of probe {first.probe}: {first.before} became {first.after}"
                )
    if len(report.fingerprints) > 1:
        print(f"answers had {len(report.fingerprints)} fingerprints: {report.fingerprints}")
    verdict = "no drift found" + ("" if report.has_logprobs else " in the texts")
    print(f"{report.model!r}: {'DRIFTS' if report.drifts else verdict}")


def run(args: argparse.Namespace) -> int:
    report = asyncio.run(_check(args))
    if args.json:
        print(json.dumps(dataclasses.asdict(report) | {"drifts": report.drifts}))
    else:
        _print(report)
    return int(report.drifts)
