"""Measures Lockstep beside its peers, and writes the table and chart of docs/performance.md."""

import argparse
import json
import random
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import IO, Any

import report
from engines import Engine, LlamaCpp, PythonEngine, Tokens, vllm_environment
from workloads import WORKLOADS, Costs, Machine, Workload

from lockstep.api.text.tokenizer_files import get_tokenizer
from lockstep.kernels import host
from lockstep.kernels.cpu import backend as cpu
from lockstep.workers.model.sharding import Shard
from lockstep.workers.startup.sizing import footprint

NO_DRAFTS = {"speculative_config": {"num_speculative_tokens": 0}}
SAMPLING = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}
PASSAGE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()[500:620])
PARTS = ("peers", "drift", "ranks", "sampling", "drafts", "arithmetic", "long", "memory", "start")
GGUF_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
EQUAL_REQUESTS, OTHER_REQUESTS, EQUAL_TOKENS = 1000, 300, 8
TWO_RANKS = {"tensor_parallel_size": 2}
NO_BF16 = ("avx2", "avx512")
ROUND_SECONDS = 5
POOL_TOKENS = 9216


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--label", help="The model's name in the table.")
    parser.add_argument("--transformers", action="store_true", help="Run it, from this Python.")
    parser.add_argument("--vllm", metavar="PYTHON", help="A Python that has vLLM.")
    parser.add_argument("--llama-cpp", metavar="FOLDER", type=Path, help="Its built programs.")
    parser.add_argument("--gguf", type=Path, help="The model for llama.cpp: in bf16, or as below.")
    parser.add_argument(
        "--quantization", choices=GGUF_KINDS, help="Against llama.cpp's Q8_0 or Q4_0."
    )
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "equal", "audits"], default=PARTS)
    parser.add_argument("--arithmetic", type=int, choices=(1, 2), default=1, help="Lockstep's.")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="Replace this model's rows in docs/.")
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")
    return args


class Bench:
    def __init__(self, args: argparse.Namespace, log: IO[str], stack: ExitStack) -> None:
        self.args, self.log, self.stack = args, log, stack
        self.costs, self.machine = (
            Costs(args.model, args.arithmetic, args.quantization),
            Machine(host.cores()),
        )
        self.rng, self.rows = random.Random(0), dict[str, Any]()
        self.variants: dict[str, Engine] = {}
        self.versions: dict[str, str] = {}

    def record(self, name: str, **cells: Any) -> None:
        self.rows[name] = cells
        print(name, json.dumps(cells), flush=True)

    def lockstep(self, **options: Any) -> PythonEngine:
        options = {"device": "cpu", "kv_cache_memory_bytes": 2 << 30} | options
        options.setdefault("arithmetic", self.args.arithmetic)
        options["quantization"] = self.args.quantization
        return PythonEngine("Lockstep", self.args.model, options, self.log)

    def warm_lockstep(self, **options: Any) -> PythonEngine:
        """With a KV cache that W2 nearly fills, so that later jobs touch no fresh memory."""
        ranks = options.get("tensor_parallel_size", 1)
        shard = Shard(self.costs.spec, ranks - 1, ranks)
        size = POOL_TOKENS * shard.kv_bytes_per_token(2)  # Arithmetic 1 takes a little less.
        needs = footprint(self.costs.spec, ranks, 2)
        if needs.kinds[0].recurrent:  # Each request has a state, and the last is admitted with two.
            size += (WORKLOADS["W2"].requests + 1) * needs.kinds[0].pages * needs.page_bytes
        return self.lockstep(kv_cache_memory_bytes=size, **options)

    def vllm(self, **options: Any) -> PythonEngine:
        python, ranks = self.args.vllm, options.get("tensor_parallel_size", 1)
        options |= {"enable_prefix_caching": False, "max_model_len": 2048}
        if options.get("dtype") == "bfloat16" and cpu.chosen_instruction_set() in NO_BF16:
            options["enforce_eager"] = True  # Compiling would add a warm-up of many minutes.
        environment = vllm_environment(python, self.machine.cores, ranks)
        return PythonEngine("vLLM", self.args.model, options, self.log, python, environment)

    def transformers(self, **options: Any) -> PythonEngine:
        return PythonEngine("transformers", self.args.model, options, self.log)

    def start_engines(self) -> None:
        """All at once, since vLLM takes minutes to compile. They are idle between jobs."""
        args, started = self.args, list[PythonEngine]()

        def kept(engine: PythonEngine) -> PythonEngine:
            started.append(self.stack.enter_context(closing(engine)))
            return engine

        self.ours, self.peers = kept(self.warm_lockstep(**NO_DRAFTS)), list[list[Engine]]()
        if "ranks" in args.parts:
            self.variants["TP 2"] = kept(self.warm_lockstep(**TWO_RANKS, **NO_DRAFTS))
        if "drafts" in args.parts:
            self.variants["with drafts"] = kept(self.warm_lockstep())
        if "audits" in args.parts:
            self.variants["5% audited"] = kept(self.warm_lockstep(audit_fraction=0.05, **NO_DRAFTS))
        if "arithmetic" in args.parts:
            other = 3 - args.arithmetic
            engine = self.warm_lockstep(arithmetic=other, **NO_DRAFTS)
            self.variants[f"arithmetic {other}"] = kept(engine)
        for engine in started:
            engine.first_token()
        if not {"peers", "drift", "equal"} & set(args.parts):
            return
        if args.llama_cpp:
            llama = partial(
                LlamaCpp, args.llama_cpp, args.gguf, GGUF_KINDS.get(args.quantization, "bf16")
            )
            self.peers.append([llama(f, self.machine.cores, self.log) for f in ("on", "off")])
        types = ("float32", "bfloat16")
        if args.vllm:  # Its recurrent layers refuse float32.
            recurrent = footprint(self.costs.spec, 1, 2).kinds[0].recurrent
            self.peers.append([kept(self.vllm(dtype=t)) for t in types[recurrent:]])
        if args.transformers:
            self.peers.append([kept(self.transformers(dtype=t)) for t in types])
        for engine in started:
            engine.first_token()

    def start_times(self) -> None:
        def seconds(start: Callable[..., PythonEngine], **options: Any) -> float:
            with closing(start(**options)) as engine:
                taken = engine.first_token()
            self.versions[engine.name] = engine.version
            return taken

        spec = self.costs.spec
        for title, options in (("", {}), (", TP 2", TWO_RANKS)):
            jobs = {"Lockstep": partial(seconds, self.lockstep, **options)}
            # vLLM cannot split an odd number of heads. It starts soonest without compiling.
            if self.args.vllm and not (options and spec.heads % 2):
                jobs["vLLM"] = partial(seconds, self.vllm, enforce_eager=True, **options)
            if self.args.transformers and not options:
                jobs["transformers"] = partial(seconds, self.transformers, dtype="bfloat16")
            times = self.interleaved(jobs)
            self.record(f"seconds to first token{title}", ours=times.pop("Lockstep"), peers=times)

    def memory(self) -> None:
        workload, shard = WORKLOADS["W2"], Shard(self.costs.spec, 1, 2)  # The larger of the two.
        with closing(self.lockstep(**TWO_RANKS, **NO_DRAFTS)) as engine:
            self.rate(engine, workload)
            peak = engine.rank_peak_bytes()
        tokens = workload.requests * (workload.prompt + workload.generated)
        held = shard.weight_bytes * self.costs.narrowed + tokens * shard.kv_bytes_per_token(
            self.args.arithmetic
        )
        self.record("a rank's peak MB in W2, TP 2", ours=peak / 1e6, held=held / 1e6)

    def rate(self, engine: Engine, workload: Workload, sampling: Any = None) -> float:
        prompts = workload.prompts(self.rng, self.costs.spec.vocab_size)
        return workload.counted / engine.run(prompts, workload.generated, sampling or {})[0]

    def interleaved(self, jobs: dict[str, Callable[[], float]]) -> dict[str, float]:
        """Each job's median. Within a round, short jobs take several turns."""
        figures: dict[str, list[float]] = {name: [] for name in jobs}
        first = len(self.machine.readings)
        for _ in range(self.args.runs):
            spent = dict.fromkeys(jobs, 0.0)
            while due := [name for name in jobs if spent[name] < ROUND_SECONDS]:
                self.machine.measure()
                for name in due:
                    start = time.perf_counter()
                    figures[name].append(jobs[name]())
                    spent[name] += time.perf_counter() - start
        self.ceilings = self.machine.ceilings(len(self.machine.readings) - first)
        print(json.dumps(figures), file=self.log, flush=True)
        return {name: statistics.median(each) for name, each in figures.items()}

    def best(self, choices: list[Engine], workload: Workload) -> Engine:
        """The faster settings on a small form of the workload, which also warms them up."""
        sizes = min(workload.requests, 8), workload.prompt // 16, workload.generated // 16 + 2
        small = Workload("", *sizes)
        return max(choices, key=lambda engine: max(self.rate(engine, small) for _ in range(2)))

    def workload(self, workload: Workload) -> None:
        parts, ours = self.args.parts, self.ours
        peers = [self.best(choices, workload) for choices in self.peers if "peers" in parts]
        variants = {
            name: engine
            for name, engine in self.variants.items()
            if workload.generated > 1 or name.startswith("arithmetic")
        }
        jobs = {
            name: partial(self.rate, self.best([engine], workload), workload)
            for name, engine in (variants | {"Lockstep": ours}).items()
        }
        if "sampling" in parts and workload.requests > 1:
            jobs["top_p and a penalty"] = partial(self.rate, ours, workload, SAMPLING)
        jobs |= {peer.name: partial(self.rate, peer, workload) for peer in peers}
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
                made = engine.texts([[(prompt, 32) for prompt in batch] for batch in batches])
            else:
                made = [tokens for batch in batches for tokens in engine.run(batch, 32, {})[1]]
            changed[engine.name] = sum(a != b for a, b in zip(made[:16], made[16:], strict=True))
        self.record(
            "texts of 16 that change in a batch", ours=changed.pop("Lockstep"), peers=changed
        )

    def equal_requests(self, tokenizer: Any) -> None:
        """As scripts/thousand_requests.py, but shorter, and all submitted at once."""
        rng, same = self.rng, (tokenizer.encode("Richard Feynman was"), EQUAL_TOKENS)
        shapes = [
            Workload("", 1, rng.randint(1, 16), rng.randint(1, 8)) for _ in range(OTHER_REQUESTS)
        ]
        requests = [(w.prompts(rng, len(tokenizer))[0], w.generated) for w in shapes] + [
            same
        ] * EQUAL_REQUESTS
        rng.shuffle(requests)
        texts, answers = {}, {}
        for engine in [self.ours, *(self.best(choices, WORKLOADS["W2"]) for choices in self.peers)]:
            if isinstance(engine, LlamaCpp):
                made = engine.texts([requests], logprobs=True)
            elif engine.name != "transformers":
                prompts, lengths = map(list, zip(*requests, strict=True))
                made = engine.run(prompts, 0, {"logprobs": 0, "lengths": lengths})[1]
            else:
                continue
            own = {
                tuple(answer)
                for request, answer in zip(requests, made, strict=True)
                if request is same
            }
            assert {len(answer) for answer in own} == {2 * EQUAL_TOKENS}, engine.name
            texts[engine.name], answers[engine.name] = (
                len({a[:EQUAL_TOKENS] for a in own}),
                len(own),
            )
        for name, counts in (("texts", texts), ("answers, with logprobs,", answers)):
            self.record(
                f"{name} of 1,000 equal requests", ours=counts.pop("Lockstep"), peers=counts
            )

    def run(self) -> None:
        parts, tokenizer = self.args.parts, get_tokenizer(self.args.model)
        self.start_engines()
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
        if "equal" in parts:
            self.equal_requests(tokenizer)
        self.versions |= {e.name: e.version for e, *_ in ([self.ours], *self.peers)}
        self.stack.close()
        if "memory" in parts:
            self.memory()
        if "start" in parts:
            self.start_times()


def main() -> None:
    args = arguments()
    with tempfile.NamedTemporaryFile("w", suffix=".log", delete=False) as log, ExitStack() as stack:
        print(f"the engines' log is {log.name}", file=sys.stderr)
        bench = Bench(args, log, stack)
        bench.run()
    machine, ceilings = bench.machine, bench.machine.ceilings()
    flags = ["--parts", *args.parts] if args.parts != PARTS else []
    flags += ["--workloads", *args.workloads] if args.workloads != list(WORKLOADS) else []
    flags += ["--arithmetic", "2"] * (args.arithmetic == 2)
    flags += ["--quantization", args.quantization] if args.quantization else []
    flags += ["--transformers"] * args.transformers + ["--vllm", "PYTHON"] * bool(args.vllm)
    flags += ["--llama-cpp", "FOLDER", "--gguf", "FILE"] * bool(args.gguf)
    model = "FOLDER" if Path(args.model).is_dir() else args.model
    isa = cpu.chosen_instruction_set(args.arithmetic)
    result = {
        "rows": bench.rows,
        "machine": f"{machine.cores} cores of {machine.processor}, {isa}, "
        f"{ceilings.flops / 1e9:.0f} GFLOP/s, {ceilings.read_rate / 1e9:.1f} GB/s",
        "versions": ", ".join(map(" ".join, bench.versions.items())),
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
