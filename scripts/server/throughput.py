"""Compares the server's throughput with LLM.generate's, in alternating runs.

The workload is 32 requests at once, each 128 random tokens in and 128 out, greedy, with no drafts.
"""

import json
import random
import statistics
import subprocess
import sys
import time

from launch import arguments, serving

from lockstep import LLM, SamplingParams

REQUESTS, TOKENS, KV_BYTES = 32, 128, 1 << 30
NO_DRAFTS = {"num_speculative_tokens": 0}


def offline(llm: LLM) -> float:
    prompts = [random.choices(range(256), k=TOKENS) for _ in range(REQUESTS)]
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False, on_error="raise")
    return REQUESTS * TOKENS / (time.perf_counter() - start)


def streamed(url: str) -> float:
    sizes = [f"--num-prompts={REQUESTS}", f"--input-len={TOKENS}", f"--output-len={TOKENS}"]
    command = [sys.executable, "-m", "lockstep", "bench", "serve", f"--base-url={url}", "--json"]
    figures = json.loads(subprocess.check_output([*command, *sizes]))
    return float(figures["generated_tokens_per_second"])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    flags = [f"--speculative-config={json.dumps(NO_DRAFTS)}", f"--kv-cache-memory-bytes={KV_BYTES}"]
    with (
        serving(args.model, *flags) as (url, _),
        LLM(args.model, speculative_config=NO_DRAFTS, kv_cache_memory_bytes=KV_BYTES) as llm,
    ):
        llm.generate("Warm up.", use_tqdm=False)
        runs = [(offline(llm), streamed(url)) for _ in range(args.runs)]
    for own, served in runs:
        print(f"offline {own:.0f} tokens/s, streamed {served:.0f}")
    own, served = map(statistics.median, zip(*runs, strict=True))
    print(f"medians: offline {own:.0f}, streamed {served:.0f}, ratio {served / own:.3f}")


if __name__ == "__main__":
    main()
