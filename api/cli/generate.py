"""`lockstep generate`"""

import argparse
import dataclasses
import json
import sys
from typing import Any

from lockstep.api.cli.common import Commands, add_command, engine_args
from lockstep.api.cli.sampling_flags import add_sampling_flags, sampling_fields
from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.llm import LLM
from lockstep.scheduler.sampling_params import SamplingParams

_SOME_PROMPTS_FAILED = 3


def register(commands: Commands) -> None:
    parser = add_command(
        commands, "generate", run, "Answer prompts.", "--model MODEL [options] PROMPT..."
    )
    parser.add_argument("prompts", nargs="+", metavar="PROMPT", help="Text, or - to read it in.")
    parser.add_argument("--chat", action="store_true", help="Send each as a user's message.")
    parser.add_argument("--json", action="store_true", help="Print each whole result on a line.")
    add_sampling_flags(parser)
    parser.add_argument(
        "--sampling-seed", type=int, metavar="X", help="Every prompt's seed, to replay an answer."
    )
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace) -> int:
    fields: dict[str, Any] = sampling_fields(args) | {"seed": args.sampling_seed}
    SamplingParams.from_optional(
        **{"max_tokens": None, **fields}
    )  # Refuse a wrong one before the model loads.
    prompts = [sys.stdin.read() if prompt == "-" else prompt for prompt in args.prompts]
    with LLM.from_engine_args(engine_args(args)) as llm:
        defaults: dict[str, Any] = {"max_tokens": 256} | llm.model_config.get_diff_sampling_param()
        params, bar = SamplingParams(**defaults | fields), sys.stderr.isatty()
        if args.chat:
            results = llm.chat([[{"role": "user", "content": p}] for p in prompts], params, bar)
        else:
            results = llm.generate(prompts, params, use_tqdm=bar)
    for index, result in enumerate(results):
        if args.json:
            print(json.dumps(dataclasses.asdict(dataclasses.replace(result, origin=None))))
            continue
        for output in result.outputs:
            print(f"[prompt {index}, seed {output.seed}, {output.finish_reason}]", file=sys.stderr)
            print(output.text, flush=True)
    return _SOME_PROMPTS_FAILED if any(result.error for result in results) else 0
