"""Runs an agent of the OpenAI Agents SDK twice among other traffic, and kills a rank in one run.

The agent sends no seed. Fails unless it calls both tools and the two transcripts are the same.
It needs `pip install openai-agents`.
"""

import asyncio
import json
import random
import re
import urllib.request
from collections.abc import Callable
from typing import Any

import psutil
from agents import (
    Agent,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from launch import arguments, serving
from openai import AsyncOpenAI

TASK = "What is the weather in Oslo and in Lima?"


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city"""
    return "7 C, rain" if "Oslo" in city else "24 C, sun"


async def traffic(client: AsyncOpenAI) -> None:
    while True:
        prompt = "Once upon a time " * random.randint(1, 20)
        await client.responses.create(model="m", input=prompt, max_output_tokens=20)


async def transcript(client: AsyncOpenAI, midway: Callable[[], None]) -> list[Any]:
    model, settings = OpenAIResponsesModel("m", client), ModelSettings(temperature=0.3)
    agent = Agent("forecaster", tools=[get_weather], model=model, model_settings=settings)
    run, pieces = Runner.run_streamed(agent, TASK), 0
    async for event in run.stream_events():
        if event.type == "raw_response_event" and event.data.type.endswith("output_text.delta"):
            pieces += 1
            if pieces == 3:
                midway()
    return [{k: v for k, v in item.items() if k != "id"} for item in run.to_input_list()]


async def compare(url: str, pid: int) -> None:
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def kill_a_rank() -> None:
        processes = psutil.Process(pid).children(recursive=True)
        next(each for each in processes if "WorkerAc" in each.name()).kill()

    others = [asyncio.create_task(traffic(client)) for _ in range(2)]
    first, second = await transcript(client, lambda: None), await transcript(client, kill_a_rank)
    for task in others:
        assert task.cancel(), task.exception()
    print(*map(json.dumps, first), sep="\n")
    assert sum(item.get("type") == "function_call_output" for item in first) == 2
    assert first == second, second
    with urllib.request.urlopen(f"{url}/metrics") as metrics:
        assert re.search(rb"\nlockstep:restarts_total\S* 1", metrics.read())
    print("the second run, in which a rank was killed, has the same transcript")


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(model="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tool-call-parser", default="granite")
    args = parser.parse_args()
    set_tracing_disabled(True)
    flags = ["--enable-auto-tool-choice", f"--tool-call-parser={args.tool_call_parser}"]
    flags += ["--served-model-name=m", "--max-model-len=4096", "--chat-template-date=2026-01-31"]
    with serving(args.model, *flags, "--derive-seed", "--tensor-parallel-size=2") as (url, pid):
        asyncio.run(compare(url, pid))


if __name__ == "__main__":
    main()
