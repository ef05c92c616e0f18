"""Kills and freezes ranks and drivers at random under load, on this host, and checks every byte."""

import logging
import os
import random
import signal
import time
from pathlib import Path
from typing import Any

import psutil

from lockstep import LLM, EngineArgs, FlexibleArgumentParser, LLMEngine, SamplingParams

parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
parser.add_argument("--faults", type=int, default=50)
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", distributed_executor_backend="mp")
parser.set_defaults(tensor_parallel_size=2, data_parallel_size=2, heartbeat_timeout=3.0)
args = parser.parse_args()
settings, rng = EngineArgs.from_cli_args(args), random.Random(args.seed)
logging.getLogger("lockstep").setLevel(logging.ERROR)

jobs = [
    (
        rng.choices(range(3, 250), k=rng.randint(1, 150)),
        SamplingParams(seed=i, max_tokens=60, top_p=0.9),
    )
    for i in range(12)
]
with LLM.from_engine_args(
    EngineArgs(**vars(settings) | {"tensor_parallel_size": 1, "data_parallel_size": 1})
) as calm:
    expected = [calm.generate(*job, use_tqdm=False)[0].outputs[0] for job in jobs]


def holdings() -> dict[str, Any]:
    me = psutil.Process()
    children = [child for child in me.children(True) if child.status() != psutil.STATUS_ZOMBIE]
    return {
        "processes": len(children),
        "descriptors": me.num_fds(),
        "shm": len(list(Path("/dev/shm").iterdir())),
    }


def settled() -> dict[str, Any]:
    """Once every replica serves, and Ray has had its 5 s to end what was frozen."""
    deadline = time.monotonic() + 8
    while time.monotonic() < deadline or any(
        r.state != "serving" for r in engine.status().replicas
    ):
        engine.poll(0.2)
    return holdings()


outside = holdings()
engine = LLMEngine.from_engine_args(settings)
before = settled()
sent = answered = changed = faults = 0
harmed: set[int] = set()
killed: dict[int, float] = {}  # when, by the replica's driver
notices = [0.0]
due = 20  # requests answered, at which the next fault falls
while faults < args.faults or engine.has_unfinished_requests():
    while faults < args.faults and engine.get_num_unfinished_requests() < 8:
        engine.add_request(str(sent), *jobs[sent % len(jobs)])
        sent += 1
    for result in engine.poll(0.02):
        answered += result.finished
        changed += (
            result.finished and result.outputs[0] != expected[int(result.request_id) % len(jobs)]
        )
    whole = [r for r in engine.status().replicas if r.driver and r.driver.pid not in harmed]
    serving = {r.driver.pid for r in engine.status().replicas if r.driver}
    notices += [time.monotonic() - killed.pop(pid) for pid in killed.keys() - serving]
    if whole and answered >= due and faults < args.faults:
        replica = rng.choice(whole)
        assert replica.driver
        harmed.add(replica.driver.pid)
        victim = rng.choice([replica.driver, *replica.ranks])
        os.kill(victim.pid, how := rng.choice([signal.SIGKILL] * 3 + [signal.SIGSTOP]))
        if how == signal.SIGKILL:
            killed[replica.driver.pid] = time.monotonic()
        faults, due = faults + 1, answered + rng.randint(1, 8)

after = settled()
restarts = sum(replica.restarts for replica in engine.status().replicas)
engine.shutdown()
left = holdings()
print(f"{faults} faults, {restarts} restarts, {answered} of {sent} answered, {changed} changed")
print(f"the slowest of {len(notices) - 1} kills was noticed in {max(notices):.2f} s")
print(f"held before the faults: {before}\nheld after them: {after}\nafter shutdown: {left}")
leaked = (
    any(after[name] > before[name] for name in before) or left["processes"] > outside["processes"]
)
raise SystemExit(bool(changed or answered != sent or leaked or left["shm"] > outside["shm"]))
