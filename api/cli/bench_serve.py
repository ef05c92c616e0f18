"""`lockstep bench serve`"""

import argparse
import asyncio
import json
import math
import random
from typing import Any

from lockstep.api.cli.common import Commands, add_command, positive, print_table
from lockstep.api.cli.remote_flags import add_count, add_remote_flags


def add_serve(kinds: Commands) -> None:
    summary = "Time a running server on distinct random prompts: streamed, greedy, with no EOS."
    parser = add_command(kinds, "serve", run, summary, "--base-url URL [options]")
    add_remote_flags(parser)
    add_count(parser, "--num-prompts", 32, "Requests to send.")
    add_count(parser, "--input-len", 128, "Tokens in each prompt.")
    add_count(parser, "--output-len", 128, "Tokens in each answer.")
    add_count(parser, "--vocab-size", 256, "The prompts' token ids are below this.")
    parser.add_argument(
        "--request-rate",
        type=float,
        default=math.inf,
        metavar="X",
        help="The mean number of requests a second. By default all are sent at once.",
    )
    parser.add_argument(
        "--max-concurrency", type=positive, metavar="N", help="The most requests in flight."
    )
    parser.add_argument(
        "--seed", type=int, metavar="X", help="By default the prompts are new, so none is cached."
    )


async def _measure(args: argparse.Namespace) -> dict[str, Any]:
    from lockstep.api.client.load import measure
    from lockstep.api.client.remote import connect

    generator, tokens = random.Random(args.seed), range(args.vocab_size)
    prompts = [generator.choices(tokens, k=args.input_len) for _ in range(args.num_prompts + 1)]
    async with connect(args.base_url, args.api_key, args.timeout) as remote:
        model = args.model or await remote.first_model()
        rate, concurrency = args.request_rate, args.max_concurrency
        return await measure(remote, model, prompts, args.output_len, rate, concurrency)


def run(args: argparse.Namespace) -> int:
    if not args.request_rate > 0:
        raise ValueError(f"--request-rate must be above 0, not {args.request_rate}")
    figures = asyncio.run(_measure(args))
    if args.json:
        print(json.dumps(figures))
        return int(figures["failed"] > 0)
    latencies = {name: row for name, row in figures.pop("milliseconds").items() if row}
    for name, value in figures.items():
        if value is not None:
            print(f"{name.replace('_', ' ')}: {round(value, 2) if type(value) is float else value}")
    if latencies:
        print_table(
            [("milliseconds", *latencies["first_token"])]
            + [
                (name.replace("_", " "), *(f"{value:.1f}" for value in row.values()))
                for name, row in latencies.items()
            ]
        )
    return int(figures["failed"] > 0)
