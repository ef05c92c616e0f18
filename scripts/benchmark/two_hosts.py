"""W2 on one host of one core, and on two behind a slow link, at PP 2 and at TP 2.

The hosts are network namespaces, each pinned to a core, so it needs root. Ray's head, the engine
and the process that shapes the link take their time from any core.
"""

import argparse
import dataclasses
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from workloads import WORKLOADS, Workload

from lockstep import LLM, SamplingParams

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bits import digests
from tests.cluster import hosts

SHAPES: dict[str, dict[str, object]] = {
    "one host": {"resources_per_rank": {"near": 1}},
    "PP 2": {"pipeline_parallel_size": 2},
    "TP 2": {"tensor_parallel_size": 2},
}


def measure(args: argparse.Namespace, workload: Workload) -> None:
    """On the head. It prints each run's rate, the ranks' hosts and the answers' hashes."""
    settings = SHAPES[args.on_head] | {
        "device": "cpu",
        "ray_address": "auto",
        "arithmetic": args.arithmetic,
        "cpus_per_rank": 1,
        "kv_cache_memory_bytes": "512M",
        "speculative_config": {"num_speculative_tokens": 0},
    }
    rng, rates, hashes = random.Random(0), [], []
    with LLM(args.model, **settings) as llm:
        for tokens in (2, *[workload.generated] * args.runs):  # The first warms up.
            prompts = workload.prompts(rng, llm.model_config.get_vocab_size())
            params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            began = time.perf_counter()
            results = llm.generate(prompts, params, use_tqdm=False)
            rates.append(workload.counted / (time.perf_counter() - began))
            hashes.append(digests(results))
        ranks = [rank.name for rank in llm.llm_engine.status().replicas[0].ranks]
    print("RESULT", json.dumps([rates[1:], ranks, hashes]))


def compare(cluster: hosts.Cluster, shapes: list[str]) -> None:
    alone, expected = 0.0, None
    for shape in dict.fromkeys(["one host", *shapes]):
        command = "python", Path(__file__).resolve(), *sys.argv[1:], "--on-head", shape
        code, output = cluster.run(*command)
        if code:
            sys.exit(output)
        rates, ranks, hashes = json.loads(output.partition("RESULT ")[2].splitlines()[0])
        rate = statistics.median(rates)
        alone, expected = alone or rate, expected or hashes
        if hashes != expected:
            sys.exit(f"{shape} gave other bits than one host")
        print(
            f"{shape:9} {rate:7.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f}), "
            f"{rate / alone:.2f} of one host, on {' and '.join(ranks)}",
            flush=True,
        )


def main() -> None:
    w2, parser = WORKLOADS["W2"], argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Cached.")
    parser.add_argument("--arithmetic", type=int, choices=(1, 2))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--runs", type=int, default=3)
    for size in ("requests", "prompt", "generated"):
        parser.add_argument(f"--{size}", type=int, default=getattr(w2, size))
    parser.add_argument("--gbits", type=float, default=1.0, help="The link's rate, each way.")
    parser.add_argument("--ms", type=float, default=0.5, help="Its delay, each way.")
    parser.add_argument("--on-head", choices=SHAPES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    sizes = {size: getattr(args, size) for size in ("requests", "prompt", "generated")}
    if args.on_head:
        return measure(args, dataclasses.replace(w2, **sizes))
    cores = sorted(os.sched_getaffinity(0))
    if reason := hosts.why_not() or (len(cores) < 2 and "it needs two cores"):
        sys.exit(reason)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        os.environ.setdefault("LOCKSTEP_CACHE", f"{name}/cache")
        cluster = hosts.Cluster(
            Path(name), hosts.make_environment(Path(name, "venv"), as_here=True)
        )
        try:
            cluster.add("head", 0)
            cluster.add("b", 1, resources={"near": 1}, core=cores[0])
            cluster.add("c", 1, core=cores[-1])
            cluster.shape("c", args.gbits * 1e9, args.ms / 1000)
            compare(cluster, args.shapes)
        finally:
            cluster.end()


if __name__ == "__main__":
    main()
