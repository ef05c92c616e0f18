"""Measures how busy the host keeps a stand-in GPU that takes 5 ms a step and no CPU.

The engine, the driver and the rank are the real ones. Requests are sampled and detokenised.
"""

import argparse
import os
import random
import statistics
import tempfile
from pathlib import Path

import timed_gpu

from lockstep import LLM, SamplingParams

TOKENS, SETTLING = 300, 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--ray", action="store_true", help="The driver and the rank are actors.")
parser.add_argument("--no-async-scheduling", action="store_true")
args = parser.parse_args()


def busy_share(llm: LLM, log: Path, batch: int) -> float:
    """While the whole batch decodes."""
    log.write_text("")
    prompts = [{"prompt_token_ids": random.choices(range(3, 999), k=2)} for _ in range(batch)]
    params = SamplingParams(temperature=0.8, top_p=0.9, max_tokens=TOKENS, ignore_eos=True)
    llm.generate(prompts, params, use_tqdm=False)
    steps = [line.split() for line in log.read_text().splitlines()]
    ends = [float(end) for rows, end in steps if int(rows) == batch][SETTLING:]
    return (timed_gpu.FORWARD + timed_gpu.SAMPLER) * (len(ends) - 1) / (ends[-1] - ends[0])


with tempfile.NamedTemporaryFile() as file:
    os.environ |= {"TIMED_GPU_LOG": file.name, "PYTHONPATH": str(Path(__file__).parent)}
    kept = timed_gpu.install(log := Path(file.name))
    with LLM(
        args.model,
        device="cuda",
        kv_cache_memory_bytes=4 << 30,
        async_scheduling=not args.no_async_scheduling,
        distributed_executor_backend="ray" if args.ray else None,
    ) as llm:
        for batch in args.batches:
            shares = [busy_share(llm, log, batch) for _ in range(args.runs)]
            print(f"batch {batch}: busy {statistics.median(shares):.1%}", flush=True)
