"""Sends a server many requests of every kind, and fails if its memory grows.

A fifth each are plain, streamed, structured with a schema of their own, refused, and dropped
mid-stream. Memory is compared between the end of the first fifth of the run and its end.
"""

import asyncio
import sys
import uuid
from typing import Any

import aiohttp
import psutil
from launch import arguments, serving

CONCURRENCY, READINGS, MOST_GROWTH = 64, 10, 8 << 20
KINDS: list[dict[str, Any]] = [
    {"logprobs": 2},
    {"stream": True, "n": 2},
    {"structured_outputs": None},
    {"temperature": -1},
    {"stream": True, "max_tokens": 500, "ignore_eos": True},
]


async def send(session: aiohttp.ClientSession, number: int) -> None:
    kind, name = KINDS[number % len(KINDS)], uuid.uuid4().hex
    prompt = " ".join(name[:16])  # New each time, but of few words: tokenizers cache those.
    body = {"prompt": prompt, "max_tokens": 4, name: "an unknown field"} | kind
    if "structured_outputs" in kind:
        body["structured_outputs"] = {"json": {"type": "object", "required": [name]}}
    async with session.post("/v1/completions", json=body) as reply:
        if reply.status != (400 if "temperature" in kind else 200):
            sys.exit(f"request {number} got {reply.status}: {await reply.text()}")
        if "ignore_eos" in kind:
            await reply.content.readline()
            reply.close()
        elif not (text := await reply.text()).endswith("[DONE]\n\n" if "n" in kind else "}"):
            sys.exit(f"request {number} was cut short: {text}")


async def soak(url: str, pid: int, requests: int) -> list[int]:
    readings, share = [], requests // READINGS
    async with aiohttp.ClientSession(url) as session:
        for done in range(share, requests + 1, share):
            numbers = iter(range(share))

            async def work(numbers: Any = numbers) -> None:
                for number in numbers:
                    await send(session, number)

            await asyncio.gather(*(work() for _ in range(CONCURRENCY)))
            readings.append(psutil.Process(pid).memory_info().rss)
            print(f"{done} requests: {readings[-1] / 2**20:.1f} MiB", flush=True)
    return readings


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kv", default="64M", help="Small, so that it is soon all touched.")
    args, flags = parser.parse_known_args()
    with serving(args.model, f"--kv-cache-memory-bytes={args.kv}", *flags) as (url, pid):
        readings = asyncio.run(soak(url, pid, args.requests))
    growth = readings[-1] - readings[READINGS // 5 - 1]
    print(f"growth: {growth / 2**20:.1f} MiB")
    sys.exit(growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
