"""Starts each engine, and gives it jobs."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from pathlib import Path
from typing import IO, Any

import psutil

Tokens = list[list[int]]


class Engine:
    """An engine with one choice of settings. It is idle between jobs."""

    version = ""

    def __init__(self, name: str, settings: str) -> None:
        self.name, self.settings, self.started = name, settings, time.perf_counter()

    def run(self, prompts: Tokens, tokens: int, sampling: dict[str, Any]) -> tuple[float, Tokens]:
        raise NotImplementedError

    def first_token(self) -> float:
        """Seconds since the process started."""
        self.run([[5, 6]], 1, {})  # One token alone ends vLLM on a recurrent model.
        return time.perf_counter() - self.started


class PythonEngine(Engine):
    def __init__(
        self,
        name: str,
        model: str,
        options: dict[str, Any],
        log: IO[str],
        python: str = sys.executable,
        environment: dict[str, str] | None = None,
    ) -> None:
        super().__init__(name, options.get("dtype", "") + ", eager" * ("enforce_eager" in options))
        contestant = str(Path(__file__).with_name("contestant.py"))
        self.process = subprocess.Popen(
            [python, contestant, name.lower(), model, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | (environment or {}),
            text=True,
        )

    def run(self, prompts: Tokens, tokens: int, sampling: dict[str, Any]) -> tuple[float, Tokens]:
        assert self.process.stdout
        print(json.dumps([prompts, tokens, sampling]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} has ended; see the log")
        seconds, made, self.version = json.loads(line)
        return seconds, made

    def close(self) -> None:
        """The end of its input lets it end the processes that it started."""
        try:
            self.process.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def rank_peak_bytes(self) -> int:
        """The most memory that any of Lockstep's ranks has held."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        ranks = [Path(f"/proc/{p.pid}/status") for p in family if "WorkerActor" in p.name()]
        return max(int(r.read_text().partition("VmHWM:")[2].split()[0]) for r in ranks) << 10


def vllm_environment(python: str, cores: int, ranks: int) -> dict[str, str]:
    """Every core, its own OpenMP, the system's tcmalloc, and no reports or look-ups."""
    root, each = Path(python).parents[1], cores // ranks
    libraries = [next(root.rglob("libiomp5.so"), None), find_library("tcmalloc_minimal")]
    return {
        "LD_PRELOAD": ":".join(str(library) for library in libraries if library),
        "PATH": f"{root / 'bin'}:{os.environ['PATH']}",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "|".join(
            f"{r * each}-{(r + 1) * each - 1}" for r in range(ranks)
        ),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }


class LlamaCpp(Engine):
    """Timed by llama-batched-bench, with no sampler or HTTP to slow it. Its server makes text."""

    def __init__(
        self, folder: Path, gguf: Path, kind: str, flash: str, cores: int, log: IO[str]
    ) -> None:
        super().__init__("llama.cpp", f"{kind}, flash attention {flash}")
        self._folder, self._log = folder, log
        self._common = ["-m", str(gguf), "-t", str(cores), "-fa", flash]
        said = subprocess.run(
            [folder / "llama-server", "--version"], capture_output=True, text=True
        )
        self.version = said.stderr.partition("version: ")[2].partition("\n")[0]

    def run(self, prompts: Tokens, tokens: int, sampling: dict[str, Any]) -> tuple[float, Tokens]:
        # The prompt's last position gives the first token.
        sizes = {"-npp": len(prompts[0]), "-ntg": tokens - 1, "-npl": len(prompts)}
        sizes["-c"] = len(prompts) * -(-(len(prompts[0]) + tokens) // 256) * 256
        command = [self._folder / "llama-batched-bench", *self._common, "--output-format", "jsonl"]
        command += [str(word) for pair in sizes.items() for word in pair]
        output = subprocess.check_output(command, stderr=self._log, text=True)
        [line] = [line for line in output.splitlines() if line.startswith("{")]
        return float(line.partition('"t": ')[2].partition(",")[0]), []

    def texts(self, batches: list[list[tuple[list[int], int]]], logprobs: bool = False) -> Tokens:
        """Each request is a prompt and how many tokens to make. Their logprobs can follow them."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [self._folder / "llama-server", *self._common, "--port", str(port), "-np", "16"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def complete(request: tuple[list[int], int]) -> list[int]:
            body = {"prompt": request[0], "n_predict": request[1], "n_probs": int(logprobs)}
            body |= {
                "temperature": 0,
                "ignore_eos": True,
                "cache_prompt": False,
                "return_tokens": True,
            }
            data = json.dumps(body).encode()
            for _ in range(300):
                try:
                    with opener.open(f"http://127.0.0.1:{port}/completion", data) as answer:
                        made = json.load(answer)
                    return [
                        *made["tokens"],
                        *(at["logprob"] for at in made.get("completion_probabilities", ())),
                    ]
                except OSError:  # It is still starting.
                    time.sleep(0.1)
            raise SystemExit("llama-server does not answer; see the log")

        server = subprocess.Popen([*command, "-c", "4096"], stdout=self._log, stderr=self._log)
        try:
            with ThreadPoolExecutor(16) as pool:
                return [made for batch in batches for made in list(pool.map(complete, batch))]
        finally:
            server.kill()
            server.wait()
