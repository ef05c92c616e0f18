"""Makes real faults of every kind under load, on this host, and checks every byte.

By default it writes the tests' small model. The ranks get the tests' sabotage on their path.
"""

import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from lockstep import LLM, EngineArgs, FlexibleArgumentParser, LLMEngine, SamplingParams

REPOSITORY = Path(__file__).parents[1]
POISON = 271  # A rank that meets this token exits.
PATIENCE = 300  # seconds, for any one wait

# Those that take long, or several restarts, are made less often.
COMMON = ["kill a rank", "kill a driver", "rank raises", "driver raises", "flip a bit"]
RARE = ["freeze a rank", "freeze a driver", "rank hangs", "driver hangs", "poisoned request"]
RARE += ["kill again while it starts", "kill the raylet", "kill the GCS", "kill the keeper"]
ORDERS = {"raises": "raise", "hangs": "hang", "bit": "flip a bit"}


def family() -> list[psutil.Process]:
    return list(filter(alive, psutil.Process().children(recursive=True)))


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def named(word: str) -> list[psutil.Process]:
    found = []
    for process in family():
        with suppress(psutil.NoSuchProcess):
            found += [process] * (word in process.name())
    return found


def holdings() -> dict[str, int]:
    return {
        "processes": len(family()),
        "descriptors": psutil.Process().num_fds(),
        "threads": threading.active_count(),
        "shared memory": len(list(Path("/dev/shm").iterdir())),
        "folders": len(list(Path(tempfile.gettempdir()).glob("ls-*"))),
    }


class Soak:
    def __init__(self, settings: EngineArgs, orders: Path) -> None:
        self.rng, self.orders = random.Random(settings.seed), orders
        self.jobs = [
            (
                self.rng.choices(range(3, 250), k=self.rng.randint(1, 150)),
                SamplingParams(seed=seed, max_tokens=30, top_p=0.9),
            )
            for seed in range(12)
        ]
        # A drawn poison token would be a fault of its own.
        for _, params in self.jobs:
            params.logit_bias = {POISON: -100.0}
        alone = {"tensor_parallel_size": 1, "data_parallel_size": 1}
        with LLM.from_engine_args(EngineArgs(**vars(settings) | alone)) as calm:
            self.expected = [calm.generate(*job, use_tqdm=False)[0].outputs for job in self.jobs]
        self.outside = holdings()
        self.engine = LLMEngine.from_engine_args(settings)
        self.counts: Counter[str] = Counter()
        self.pending: set[str] = set()
        self.seen: set[psutil.Process] = set()

    def wait(self, condition: Callable[[], object], load: bool) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise SystemExit(f"still waiting after {PATIENCE} s: {self.engine.status()}")
            while load and len(self.pending) < 8:
                self.send(str(number := self.counts["sent"]), *self.jobs[number % len(self.jobs)])
            for result in self.engine.poll(0.05):
                if result.finished:
                    self.pending.remove(name := result.request_id)  # It ends only once.
                    if name == "poison":
                        right = result.error_code == "crashed_ranks"
                    else:
                        right = result.outputs == self.expected[int(name) % len(self.jobs)]
                    self.counts.update(answered=1, changed=not right)

    def send(self, name: str, prompt: list[int], params: SamplingParams) -> None:
        self.engine.add_request(name, prompt, params)
        self.pending.add(name)
        self.counts["sent"] += 1

    def whole(self) -> bool:
        return all(replica.state == "serving" for replica in self.engine.status().replicas)

    def fault(self, kind: str) -> float:
        """Make it mid-generation, and wait until all is well. Returns how soon it was noticed."""
        due = self.counts["answered"] + self.rng.randint(1, 4)
        self.wait(lambda: self.counts["answered"] >= due and self.whole(), load=True)
        self.seen.update(family())
        index = self.rng.randrange(len(before := self.engine.status().replicas))
        replica, began = before[index], time.monotonic()
        assert replica.driver
        pid = (replica.driver if "driver" in kind else self.rng.choice(replica.ranks)).pid
        if order := ORDERS.get(kind.split()[-1]):
            (self.orders / "next").write_text(order)
            (self.orders / "next").rename(self.orders / str(pid))
        elif kind == "poisoned request":
            self.send("poison", [5, POISON], SamplingParams(seed=0))
            self.wait(lambda: not self.whole(), load=False)
        elif kind.startswith("kill the"):
            [server] = named("gcs_server" if "GCS" in kind else "raylet")
            if "keeper" in kind:  # Nothing happens until Ray ends with nobody to clear up.
                server.parents()[1].kill()
            server.kill()
        else:
            os.kill(pid, signal.SIGSTOP if kind.startswith("freeze") else signal.SIGKILL)
        if kind != "poisoned request":
            self.wait(
                lambda: self.engine.status().replicas[index].restarts > replica.restarts, True
            )
        noticed = time.monotonic() - began
        if kind == "kill again while it starts":
            self.wait(lambda: set(named("WorkerActor")) - self.seen, load=False)
            for newcomer in list(set(named("WorkerActor")) - self.seen)[:1]:
                newcomer.kill()
        self.wait(lambda: self.whole() and not self.pending, load=False)
        return noticed

    def settled(self) -> dict[str, int]:
        """Once Ray has had its 5 s to end what was frozen."""
        deadline = time.monotonic() + 8
        self.wait(lambda: time.monotonic() > deadline and self.whole(), load=False)
        self.seen.update(family())
        return holdings()


def main(folder: Path) -> bool:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--only", choices=COMMON + RARE, help="make faults of this kind alone")
    parser.set_defaults(distributed_executor_backend="mp", device="cpu", cpus_per_rank=1.0)
    parser.set_defaults(
        tensor_parallel_size=2, data_parallel_size=2, kv_cache_memory_bytes=64 << 20
    )
    parser.set_defaults(heartbeat_timeout=3.0, step_timeout=3.0)
    args = parser.parse_args()
    if not args.model:
        sys.path.insert(0, str(REPOSITORY))
        from tests.models import write_model

        args.model = str(write_model(folder / "model", "llama"))
    paths = [str(REPOSITORY / "tests/cluster/sabotage"), os.environ.get("PYTHONPATH", "")]
    os.environ.update(SABOTAGE=str(folder), PYTHONPATH=os.pathsep.join(filter(None, paths)))
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)  # Any folder left there is ours.
    logging.getLogger("lockstep").setLevel(logging.ERROR)

    soak = Soak(EngineArgs.from_cli_args(args), folder)
    before, began = soak.settled(), time.monotonic()
    # Every kind comes first, so that even a short run has them all.
    later = (soak.rng.choice(COMMON * 6 + RARE) for _ in itertools.count())
    kinds = itertools.repeat(args.only) if args.only else itertools.chain(COMMON, RARE, later)
    times: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for number, kind in zip(range(args.faults), kinds, strict=False):
        start = time.monotonic()
        times[kind].append((soak.fault(kind), time.monotonic() - start))
        print(f"{number + 1}: {kind}, {times[kind][-1][1]:.1f} s", file=sys.stderr)
    each = (time.monotonic() - began) / max(args.faults, 1)
    after = soak.settled()
    names = Counter(process.name() for process in family())
    restarts = sum(replica.restarts for replica in soak.engine.status().replicas)
    soak.engine.shutdown()
    left, counts = holdings() | {"strays": sum(map(alive, soak.seen))}, soak.counts

    print(f"{'fault':28}{'times':>6}{'slowest notice':>16}{'mean recovery':>15}")
    for kind, taken in times.items():
        notice, mean = max(t[0] for t in taken), sum(t[1] for t in taken) / len(taken)
        print(f"{kind:28}{len(taken):6}{notice:14.2f} s{mean:13.1f} s")
    print(
        f"{args.faults} faults at {each:.1f} s each, {restarts} restarts, {counts['answered']} of "
        f"{counts['sent']} answered, {counts['changed']} changed"
    )
    print(f"held before the faults: {before}\nheld after them: {after}\nafter shutdown: {left}")
    print(f"processes after the faults: {dict(names)}")
    leaked = [name for name in before if after[name] > before[name]]
    # ZMQ's context keeps a few descriptors for the life of the process.
    leaked += [n for n in left if n != "descriptors" and left[n] > soak.outside.get(n, 0)]
    print(f"left behind: {', '.join(leaked) or 'nothing'}")
    return not (counts["changed"] or counts["answered"] != counts["sent"] or leaked)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        raise SystemExit(not main(Path(name)))
