"""Measures Lockstep beside its peers, and writes the table and chart of docs/performance.md."""

import argparse
import json
import random
import shlex
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil
import report
from engines import Engine, LlamaCpp, PythonEngine, Tokens, vllm_environment
from workloads import WORKLOADS, Costs, Machine, Workload

from lockstep.api.tokenizer import get_tokenizer
from lockstep.kernels import cpu, host

NO_DRAFTS = {"speculative_config": {"num_speculative_tokens": 0}}
SAMPLING = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}
PASSAGE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()[500:620])
PARTS = ("peers", "drift", "ranks", "sampling", "drafts", "long")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--label", help="The model's name in the table.")
    parser.add_argument("--transformers", action="store_true", help="Run it, from this Python.")
    parser.add_argument("--vllm", metavar="PYTHON", help="A Python that has vLLM.")
    parser.add_argument("--llama-cpp", metavar="FOLDER", type=Path, help="Its built programs.")
    parser.add_argument("--gguf", type=Path, help="The model in bf16, for llama.cpp.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="Replace this model's rows in docs/.")
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")
    return args


class Bench:
    def __init__(self, args: argparse.Namespace, log: IO[str], stack: ExitStack) -> None:
        self.args, self.log, self.stack = args, log, stack
        self.costs, self.machine = Costs(args.model), Machine(host.cores())
        self.rng, self.rows = random.Random(0), dict[str, Any]()
        self.starts: dict[str, float] = {}
        self.ours = self.lockstep("Lockstep", **NO_DRAFTS)
        self.peers = self.start_peers()

    def record(self, name: str, **cells: Any) -> None:
        self.rows[name] = cells
        print(name, json.dumps(cells), flush=True)

    def python_engine(self, label: str, name: str, options: dict[str, Any], *where: Any) -> Engine:
        engine = PythonEngine(name, self.args.model, options, self.log, *where)
        self.stack.enter_context(closing(engine))
        self.starts[label] = min(engine.first_token(), self.starts.get(label, 1e9))
        return engine

    def lockstep(self, label: str, **options: Any) -> Engine:
        options |= {"device": "cpu", "kv_cache_memory_bytes": 2 << 30}
        return self.python_engine(label, "Lockstep", options)

    def start_peers(self) -> list[list[Engine]]:
        args, cores, peers = self.args, self.machine.cores, []
        types = [{"dtype": dtype} for dtype in ("float32", "bfloat16")]
        if args.llama_cpp:
            peers.append(
                [LlamaCpp(args.llama_cpp, args.gguf, f, cores, self.log) for f in ("on", "off")]
            )
        if args.vllm:
            where = args.vllm, vllm_environment(args.vllm, cores)
            fixed = {"enforce_eager": True, "enable_prefix_caching": False, "max_model_len": 2048}
            peers.append([self.python_engine("vLLM", "vLLM", t | fixed, *where) for t in types])
        if args.transformers:
            peers.append([self.python_engine("transformers", "transformers", t) for t in types])
        return peers

    def rate(self, engine: Engine, workload: Workload, sampling: Any = None) -> float:
        prompts = workload.prompts(self.rng, self.costs.spec.vocab_size)
        return workload.counted / engine.run(prompts, workload.generated, sampling or {})[0]

    def interleaved(self, jobs: dict[str, Callable[[], float]]) -> dict[str, float]:
        rounds = []
        for _ in range(self.args.runs):
            self.machine.measure()
            rounds.append({name: job() for name, job in jobs.items()})
        self.ceilings = self.machine.ceilings(len(rounds))
        return {name: statistics.median(figures[name] for figures in rounds) for name in jobs}

    def best(self, choices: list[Engine], workload: Workload) -> Engine:
        """The faster settings on a small form of the workload, which also warms them up."""
        sizes = min(workload.requests, 8), workload.prompt // 16, workload.generated // 16 + 2
        small = Workload("", *sizes)
        return max(choices, key=lambda engine: self.rate(engine, small))

    def workload(self, workload: Workload) -> None:
        parts, ours = self.args.parts, self.ours
        peers = [self.best(choices, workload) for choices in self.peers if "peers" in parts]
        jobs = {
            e.name: partial(self.rate, e, workload) for e in (self.best([ours], workload), *peers)
        }
        variants = {name: e for name, e in self.variants.items() if workload.generated > 1}
        jobs |= {
            name: partial(self.rate, self.best([e], workload), workload)
            for name, e in variants.items()
        }
        if "sampling" in parts and workload.requests > 1:
            jobs["top_p and a penalty"] = partial(self.rate, ours, workload, SAMPLING)
        rates = self.interleaved(jobs)
        own, ceiling = rates.pop("Lockstep"), self.costs.ceiling(workload, self.ceilings)
        theirs = {peer.name: rates.pop(peer.name) for peer in peers}
        settings = {peer.name: peer.settings for peer in peers}
        self.record(workload.name, ours=own, peers=theirs, ceiling=ceiling, settings=settings)
        for name, rate in rates.items():
            self.record(f"{workload.name}, {name}", ours=rate, plain=own)

    def repeated(self, engine: Engine, prompt: list[int]) -> Callable[[], float]:
        """Decoding alone: after the first run, the prompt is in the prefix cache."""
        engine.run([prompt], 1, {})
        return lambda: 128 / engine.run([prompt], 128, {})[0]

    def drift(self, tokenizer: Any) -> None:
        words = PASSAGE.split()
        prompts = [tokenizer.encode(" ".join(words[6 * i : 6 * i + 4 + i])) for i in range(16)]
        batches: list[Tokens] = [[prompt] for prompt in prompts] + [prompts]
        changed = {}
        for engine in [self.ours, *(self.best(choices, WORKLOADS["W1"]) for choices in self.peers)]:
            if isinstance(engine, LlamaCpp):
                made = engine.texts(batches, 32)
            else:
                made = [tokens for batch in batches for tokens in engine.run(batch, 32, {})[1]]
            changed[engine.name] = sum(a != b for a, b in zip(made[:16], made[16:], strict=True))
        self.record(
            "texts of 16 that change in a batch", ours=changed.pop("Lockstep"), peers=changed
        )

    def run(self) -> None:
        parts, tokenizer, self.variants = self.args.parts, get_tokenizer(self.args.model), {}
        if "ranks" in parts:
            self.variants["TP 2"] = self.lockstep("TP 2", tensor_parallel_size=2, **NO_DRAFTS)
        if "drafts" in parts:
            self.variants["with drafts"] = self.lockstep("Lockstep")
        for name in self.args.workloads:
            self.workload(WORKLOADS[name])
        if "drafts" in parts:
            prompt = tokenizer.encode(f"{PASSAGE}\n\nAgain, word for word:\n\n{PASSAGE[:60]}")
            engines = {"plain": self.ours, "ours": self.variants["with drafts"]}
            rates = self.interleaved({k: self.repeated(e, prompt) for k, e in engines.items()})
            self.record("copying the prompt, with drafts", **rates)
        if "long" in parts:
            [prompt] = Workload("", 1, 4097, 0).prompts(self.rng, self.costs.spec.vocab_size)
            rates = self.interleaved({"ours": self.repeated(self.ours, prompt)})
            read = self.costs.read_bytes + (4096 + 64) * self.costs.kv_bytes
            self.record(
                "decode at a context of 4,096", **rates, ceiling=self.ceilings.read_rate / read
            )
        if "drift" in parts:
            self.drift(tokenizer)
        if "ranks" in parts:
            family = psutil.Process(self.variants["TP 2"].process.pid).children(recursive=True)
            largest = max(p.memory_info().rss for p in family if "WorkerActor" in p.name())
            self.record("a rank's MiB at TP 2, after the above", ours=largest / 2**20)
            self.record("seconds to first token, TP 2", ours=self.starts.pop("TP 2"))
        self.record("seconds to first token", ours=self.starts.pop("Lockstep"), peers=self.starts)


def main() -> None:
    args = arguments()
    with tempfile.NamedTemporaryFile("w", suffix=".log", delete=False) as log, ExitStack() as stack:
        print(f"the engines' log is {log.name}", file=sys.stderr)
        bench = Bench(args, log, stack)
        bench.run()
    machine, engines = bench.machine, [bench.ours, *(choices[0] for choices in bench.peers)]
    ceilings = machine.ceilings()
    flags = ["--parts", *args.parts] if args.parts != PARTS else []
    flags += ["--workloads", *args.workloads] if args.workloads != list(WORKLOADS) else []
    flags += ["--transformers"] * args.transformers + ["--vllm", "PYTHON"] * bool(args.vllm)
    flags += ["--llama-cpp", "FOLDER", "--gguf", "FILE"] * bool(args.gguf)
    model = "FOLDER" if Path(args.model).is_dir() else args.model
    result = {
        "rows": bench.rows,
        "machine": f"{machine.cores} cores of {machine.processor}, {cpu.chosen_instruction_set()}, "
        f"{ceilings.flops / 1e9:.0f} GFLOP/s, {ceilings.read_rate / 1e9:.1f} GB/s",
        "versions": ", ".join(f"{engine.name} {engine.version}" for engine in engines),
        "command": shlex.join(
            ["scripts/bench", "--model", model, *flags, "--runs", str(args.runs)]
        ),
    }
    label = args.label or Path(args.model).name
    print(report.markdown({label: result}))
    if args.write:
        report.write(label, result)


if __name__ == "__main__":
    main()
