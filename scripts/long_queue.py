"""What a long queue costs: time per step and memory per request, at 10,000 and 100,000 prompts."""

import random
import statistics
import time
import tracemalloc

from lockstep import EngineArgs, FlexibleArgumentParser, LLMEngine, SamplingParams
from lockstep.workers.worker import Worker

COUNTS = 10_000, 100_000

parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_num_seqs=16, device="cpu")
engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(parser.parse_args()))
rng, params, in_model = random.Random(0), SamplingParams(max_tokens=4), [0.0]


def timed(self, step, run=Worker.run):  # type: ignore[no-untyped-def]
    start, reply = time.perf_counter(), run(self, step)
    in_model[0] = time.perf_counter() - start
    return reply


def enqueue(count: int) -> list[str]:
    prompts = (rng.choices(range(3, 250), k=8) for _ in range(count))
    return [engine.add_request(str(nth), prompt, params) for nth, prompt in enumerate(prompts)]


Worker.run = timed  # type: ignore[method-assign]
for count in COUNTS:
    names, times = enqueue(count), []
    for _ in range(400):
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start - in_model[0])
    engine.abort_request(names)
    print(f"{count} queued: {statistics.mean(times) * 1e6:.0f} µs a step outside the model")

huge, start = "many words " * 4_600_000, time.perf_counter()
try:
    engine.add_request("huge", huge, params)
except ValueError as error:
    print(f"a prompt of 50 MB was refused in {time.perf_counter() - start:.3f} s: {error}")

for count in COUNTS:  # Last, since tracing leaves the allocator work that would land in a step.
    tracemalloc.start()
    names = enqueue(count)
    print(f"{count} queued: {tracemalloc.get_traced_memory()[0] / count:.0f} bytes a request")
    tracemalloc.stop()
    engine.abort_request(names)
