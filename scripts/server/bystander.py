"""Measures what one heavy request costs another client, and fails if it is too much.

Each row has a new server. While the heavy request lasts, a bystander asks again and again for the
same 100 tokens, and for /health. A row passes if the bystander always gets the same answer at most
3 s later than alone, /health always answers within 1 s, and the memory of all the server's
processes grows by less than 500 MiB; or if the request is refused within 1 s, with the limit named.

On a busy machine, go by the CPU time that the server took during the bystander's request.
The default model is a small random one with SmolLM2's tokenizer, so that the figures show what
Lockstep adds, and not the model's arithmetic.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import psutil
from heavy_requests import ON_RAY, ROWS, TEXT, Client, Outcome, odd_biases
from launch import serving

MOST_DELAY, MOST_HEALTH, MOST_REFUSAL, MOST_GROWTH = 3.0, 1.0, 1.0, 500 << 20
KV_BYTES = 64 << 20
BYSTANDER: dict[str, Any] = {"max_tokens": 100, "ignore_eos": True, "seed": 1}
Probe = Callable[[], Awaitable[Any]]


class Usage(threading.Thread):
    """Follows a process and its descendants, and kills them if they grow past the cap."""

    def __init__(self, pid: int, cap: int) -> None:
        super().__init__(daemon=True)
        self._root, self._cap, self.done = psutil.Process(pid), cap, threading.Event()
        self._processes = [self._root, *self._root.children(recursive=True)]
        self._before, self.growth = self._resident(), 0
        self.start()

    def _resident(self) -> int:
        total = 0
        for process in self._processes:
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._processes:
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def run(self) -> None:
        while not self.done.wait(0.1):
            self._processes = [self._root, *self._root.children(recursive=True)]
            self.growth = max(self.growth, self._resident() - self._before)
            if self.growth > self._cap:
                print("the memory cap was passed", file=sys.stderr)
                for process in reversed(self._processes):
                    process.kill()
                return


async def timed(probe: Probe) -> tuple[float, Any]:
    began = time.monotonic()
    answer = await probe()
    return time.monotonic() - began, answer


async def measure(
    heavy: Callable[[], Awaitable[Outcome]],
    begun: asyncio.Event,
    bystander: Probe,
    health: Probe,
    pid: int,
    args: argparse.Namespace,
) -> tuple[str, bool]:
    alone, expected = sorted([await timed(bystander) for _ in range(3)], key=lambda x: x[0])[1]
    usage, running = Usage(pid, args.cap << 20), asyncio.ensure_future(heavy())

    async def slowest(probe: Probe, right: Any) -> tuple[float, float]:
        await begun.wait()
        worst = cpu = 0.0
        while not (worst and running.done()):
            before = usage.cpu_seconds()
            seconds, answer = await timed(probe)
            cpu = max(cpu, usage.cpu_seconds() - before)
            if answer != right:
                print(f"a probe got {answer!s:.200}", file=sys.stderr)
            worst = max(worst, seconds if answer == right else float("inf"))
            await asyncio.wait([running], timeout=0.25)
        return worst, cpu

    probes = asyncio.gather(slowest(bystander, expected), slowest(health, True))
    try:
        outcome = await asyncio.wait_for(running, args.seconds)
    except TimeoutError:
        outcome = Outcome(f"unfinished after {args.seconds} s", sound=False)
    (beside, cpu), (waited, _) = await probes
    usage.done.set()
    bounded = beside - alone <= MOST_DELAY and waited <= MOST_HEALTH and usage.growth < MOST_GROWTH
    refused = outcome.refused_in is not None and outcome.refused_in < MOST_REFUSAL
    figures = f"{alone:.2f} s | {beside - alone:+.2f} s | {cpu:.2f} s | {waited:.2f} s"
    figures += f" | {usage.growth >> 20} MiB"
    return f"{figures} | {outcome.note}", outcome.sound and (bounded or refused)


async def over_http(name: str, url: str, pid: int, args: argparse.Namespace) -> tuple[str, bool]:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:

        async def ask(path: str, body: Any = None) -> Any:
            async with session.request("POST" if body else "GET", path, json=body) as reply:
                return await reply.json()

        async def bystander() -> Any:
            answer = await ask(TEXT, BYSTANDER | {"prompt": "Once upon a time"})
            return answer.get("choices", answer)

        async def health() -> bool:
            return bool(await ask("/health") == {"status": "serving"})

        info, begun = await ask("/tokenizer_info"), asyncio.Event()
        [letter] = (await ask("/tokenize", {"prompt": "a", "add_special_tokens": False}))["tokens"]
        sizes = info["vocab_size"], info["model_max_length"]
        client = Client(session, urlsplit(url).port or 80, *sizes, letter, begun.set)
        return await measure(lambda: ROWS[name](client), begun, bystander, health, pid, args)


async def in_python(args: argparse.Namespace) -> tuple[str, bool]:
    """For values that JSON cannot hold."""
    from lockstep import AsyncLLM, EngineArgs, SamplingParams

    settings = {"distributed_executor_backend": "ray", "kv_cache_memory_bytes": KV_BYTES}
    llm = AsyncLLM(EngineArgs(args.model, device="cpu", cpus_per_rank=1, **settings))

    async def bystander() -> Any:
        results = llm.generate("Once upon a time", SamplingParams(**BYSTANDER), "bystander")
        return [result async for result in results][-1].outputs

    async def health() -> bool:
        await asyncio.sleep(0)
        return llm.status().healthy and not llm.errored

    (begun := asyncio.Event()).set()
    try:
        return await measure(lambda: odd_biases(llm), begun, bystander, health, os.getpid(), args)
    finally:
        llm.shutdown()


def small_model() -> str:
    """Written once, and kept among the temporary files."""
    folder = Path(tempfile.gettempdir(), f"lockstep-bystander-{os.getuid()}")
    if not (folder / "complete.json").exists():
        sys.path.insert(0, str(Path(__file__).parents[2]))
        from lockstep.api.text.tokenizer_files import get_tokenizer
        from tests import models

        tokenizer = get_tokenizer(models.SMOL)
        models.write_model(folder, vocab_size=len(tokenizer), max_position_embeddings=8192)
        tokenizer.save_pretrained(folder)
        (folder / "complete.json").write_text(json.dumps(True))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"Of {', '.join(ROWS)}. By default, all.")
    parser.add_argument("--model", help="Another model.")
    parser.add_argument("--cap", type=int, default=1500, help="MiB of growth that end a server.")
    parser.add_argument("--seconds", type=int, default=900, help="The longest that a row may take.")
    parser.add_argument("--flag", action="append", default=[], help="As in --flag=--max-n=8.")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    args.model, failed = args.model or small_model(), False
    print("| row | alone | bystander | CPU meanwhile | `/health` | memory | the heavy request | |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for name in args.rows or ROWS:
        flags = ["--device=cpu", "--cpus-per-rank=1", f"--kv-cache-memory-bytes={KV_BYTES}"]
        flags += ["--distributed-executor-backend=ray"] * (name in ON_RAY) + args.flag
        try:
            if ROWS[name] is odd_biases:
                figures, passed = asyncio.run(in_python(args))
            else:
                with serving(args.model, *flags) as (url, pid):
                    figures, passed = asyncio.run(over_http(name, url, pid, args))
        except aiohttp.ClientError as error:
            figures, passed = f"| | | | | the connection failed: {error}", False
        print(f"| `{name}` | {figures} | {'passes' if passed else 'FAILS'} |", flush=True)
        failed = failed or not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
