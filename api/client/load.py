"""Times streamed completions that arrive at a given rate."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep.api.client.remote import Remote, RemoteError, expecting

PERCENTILES = (50, 90, 99)


@dataclass
class _Timing:
    sent: float
    chunks: list[float] = field(default_factory=list)  # when each came
    prompt_tokens: int = 0
    generated_tokens: int = 0


async def _time_one(remote: Remote, body: dict[str, Any]) -> _Timing:
    timing = _Timing(time.perf_counter())
    async for chunk in remote.stream("/completions", body):
        with expecting("a completion"):
            if chunk["choices"]:
                timing.chunks.append(time.perf_counter())
            if usage := chunk.get("usage"):
                timing.prompt_tokens = int(usage["prompt_tokens"])
                timing.generated_tokens = int(usage["completion_tokens"])
    if not (timing.chunks and timing.generated_tokens):
        raise RemoteError("the stream had no tokens, or no usage")
    return timing


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in PERCENTILES if seconds}


async def measure(
    remote: Remote,
    model: str,
    prompts: Sequence[list[int]],
    output_length: int,
    rate: float,
    concurrency: int | None,
) -> dict[str, Any]:
    """Arrivals are a Poisson process. The first prompt only warms the server up."""
    body = {"model": model, "temperature": 0, "ignore_eos": True, "max_tokens": output_length}
    body["stream_options"] = {"include_usage": True}
    await _time_one(remote, body | {"prompt": prompts[0], "max_tokens": min(4, output_length)})
    places, generator = asyncio.Semaphore(concurrency or len(prompts)), random.Random(0)
    timings: list[_Timing] = []
    errors: list[str] = []

    async def send(prompt: list[int]) -> None:
        async with places:
            try:
                timings.append(await _time_one(remote, body | {"prompt": prompt}))
            except RemoteError as error:
                errors.append(str(error))

    start = due = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for prompt in prompts[1:]:
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(send(prompt))
            due += 0 if rate == math.inf else generator.expovariate(rate)
    seconds = time.perf_counter() - start

    latencies = {
        "first_token": [t.chunks[0] - t.sent for t in timings],
        "per_token": [
            (t.chunks[-1] - t.chunks[0]) / (t.generated_tokens - 1)
            for t in timings
            if t.generated_tokens > 1
        ],
        "between_chunks": [b - a for t in timings for a, b in itertools.pairwise(t.chunks)],
        "whole_request": [t.chunks[-1] - t.sent for t in timings],
    }
    return {
        "completed": len(timings),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "requests_per_second": len(timings) / seconds,
        "prompt_tokens_per_second": sum(t.prompt_tokens for t in timings) / seconds,
        "generated_tokens_per_second": sum(t.generated_tokens for t in timings) / seconds,
        "milliseconds": {name: _percentiles(values) for name, values in latencies.items()},
    }
