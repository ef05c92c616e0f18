"""What a long queue costs: time per step and memory per request, at 10,000 and 100,000 prompts."""

import gc
import random
import statistics
import time
import tracemalloc

from lockstep import EngineArgs, FlexibleArgumentParser, LLMEngine, SamplingParams
from lockstep.workers.worker import Worker

parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_num_seqs=16, device="cpu")
engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(parser.parse_args()))
rng, params, in_model = random.Random(0), SamplingParams(max_tokens=4), [0.0]


def timed(self, step, run=Worker.run):  # type: ignore[no-untyped-def]
    start, reply = time.perf_counter(), run(self, step)
    in_model[0] = time.perf_counter() - start
    return reply


Worker.run = timed  # type: ignore[method-assign]
for count in (10_000, 100_000):
    names = [str(number) for number in range(count)]
    tracemalloc.start()
    for name in names:
        engine.add_request(name, rng.choices(range(3, 250), k=8), params)
    memory = tracemalloc.get_traced_memory()[0] / count
    tracemalloc.stop()
    gc.collect()  # The adding may have made a full collection due, which is not a step's cost.
    times = []
    for _ in range(400):
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start - in_model[0])
    engine.abort_request(names)
    micros = statistics.mean(times) * 1e6
    print(f"{count} queued: {micros:.0f} µs a step outside the model, {memory:.0f} bytes a request")

huge, start = "many words " * 4_600_000, time.perf_counter()
try:
    engine.add_request("huge", huge, params)
except ValueError as error:
    print(f"a prompt of 50 MB was refused in {time.perf_counter() - start:.3f} s: {error}")
