"""`lockstep bench`"""

import argparse
import json
import random
import statistics
import time

from lockstep.api.cli.bench_serve import add_serve
from lockstep.api.cli.common import Commands, add_command, engine_args, positive
from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.llm import LLM
from lockstep.scheduler.sampling_params import SamplingParams


def register(commands: Commands) -> None:
    kinds = commands.add_parser("bench", help="Measure speed.").add_subparsers(required=True)
    summary = "Time LLM.generate on distinct random prompts, greedy, with no EOS and no drafts."
    parser = add_command(kinds, "throughput", throughput, summary, "--model MODEL [options]")
    for flag, default in (("input-len", 32), ("output-len", 128), ("num-prompts", 1), ("runs", 3)):
        parser.add_argument(
            f"--{flag}", type=positive, default=default, metavar="N", help=f"Default: {default}."
        )
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")
    EngineArgs.add_cli_args(parser)
    add_serve(kinds)


def throughput(args: argparse.Namespace) -> int:
    generator, times = random.Random(args.seed), []
    args.speculative_config = args.speculative_config or {"num_speculative_tokens": 0}
    with LLM.from_engine_args(engine_args(args)) as llm:
        vocabulary, longest = llm.model_config.get_vocab_size(), llm.model_config.max_model_len
        if args.input_len + args.output_len > longest:
            raise ValueError(f"{args.input_len} + {args.output_len} tokens exceed {longest}")
        for max_tokens in (min(4, args.output_len), *[args.output_len] * args.runs):
            params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
            prompts = [
                generator.choices(range(vocabulary), k=args.input_len)
                for _ in range(args.num_prompts)
            ]
            llm.reset_prefix_cache()
            start = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False, on_error="raise")
            times.append(time.perf_counter() - start)
    seconds = statistics.median(times[1:])  # The first run only warms up.
    figures = {
        "seconds": seconds,
        "requests_per_second": args.num_prompts / seconds,
        "prompt_tokens_per_second": args.num_prompts * args.input_len / seconds,
        "generated_tokens_per_second": args.num_prompts * args.output_len / seconds,
    }
    lines = [f"{name.replace('_', ' ')}: {value:.2f}" for name, value in figures.items()]
    print(json.dumps(figures) if args.json else "\n".join(lines))
    return 0
