"""A job's throughput and memory against `LLM.generate`, on many rows of which the first is slow.

Run it from the repository's root. Without --model it makes the tests' tiny one. Both sides use one
engine, are timed from when it is ready, and must give the same texts.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import psutil

from lockstep import LLM, EngineArgs, FlexibleArgumentParser, SamplingParams
from lockstep.api.batch.job import Job, run_job

parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
parser.add_argument("--rows", type=int, default=100_000)
parser.add_argument("--tokens", type=int, default=16, help="in each answer but the first")
parser.add_argument("--slow-tokens", type=int, default=3000, help="in the first")
parser.set_defaults(data_parallel_size=2, cpus_per_rank=1, device="cpu")
args = parser.parse_args()

WRITE_MODEL = (
    "import sys; from tests.models import write_model; "
    "write_model(sys.argv[1], max_position_embeddings=int(sys.argv[2]))"
)


def rows() -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    for number in range(args.rows):
        tokens = args.tokens if number else args.slow_tokens
        prompt = chance.randbytes(16).hex()
        yield {"prompt": prompt, "seed": number, "max_tokens": tokens, "ignore_eos": True}


class Meter:
    """Times a block, and samples this process's memory through it."""

    def __init__(self, name: str) -> None:
        self._name, self._over = name, threading.Event()
        self._sizes = [psutil.Process().memory_info().rss >> 20]

    def _watch(self) -> None:
        while not self._over.wait(0.2):
            self._sizes.append(psutil.Process().memory_info().rss >> 20)

    def __enter__(self) -> "Meter":
        threading.Thread(target=self._watch).start()
        self._start, self._cpu = time.perf_counter(), time.process_time()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds, cpu = time.perf_counter() - self._start, time.process_time() - self._cpu
        self._over.set()
        sizes = self._sizes
        peaks = [max(sizes[: 1 + len(sizes) * fifth // 5]) for fifth in range(6)]
        print(f"{self._name}: {self.seconds:.1f} s, {args.rows / self.seconds:.0f} rows/s")
        print(f"  this process: {cpu:.1f} s of CPU; peak MiB after each fifth {peaks}", flush=True)


with tempfile.TemporaryDirectory() as name:
    input, output = Path(name, "in.jsonl"), Path(name, "out.jsonl")
    if not args.model:
        args.model = str(Path(name, "model"))
        command = [sys.executable, "-c", WRITE_MODEL, args.model, str(args.slow_tokens + 64)]
        subprocess.run(command, check=True, capture_output=True)
    with input.open("w") as file:
        for number, row in enumerate(rows()):
            print(json.dumps({"id": f"row-{number}"} | row), file=file)

    with LLM.from_engine_args(EngineArgs.from_cli_args(args)) as llm:
        llm.generate([os.urandom(16).hex() for _ in range(2000)], use_tqdm=False)  # Warm up.
        with Meter("run-batch") as batch:
            job = Job(input=str(input), output=str(output))
            run_job(job, lambda: nullcontext(llm.llm_engine))
        llm.reset_prefix_cache()
        fields = list(rows())
        prompts = [row.pop("prompt") for row in fields]
        params = [SamplingParams(**row) for row in fields]
        with Meter("generate") as offline:
            results = llm.generate(prompts, params, use_tqdm=False)

    with output.open() as file:
        texts = [json.loads(line)["response"]["body"]["choices"][0]["text"] for line in file]
if texts != [result.outputs[0].text for result in results]:
    raise SystemExit("the job's texts are not those of generate")
print(
    f"the texts are equal, and the job has {offline.seconds / batch.seconds:.0%} of the throughput"
)
