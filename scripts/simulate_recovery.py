"""Puts the recovery logic through simulated faults, and checks every request of every run."""

import argparse
import itertools
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.cluster.simulator.faults import CONSEQUENCES, simulate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=100_000, help="Stop after this many.")
parser.add_argument("--first", type=int, default=0, help="The first run's seed.")
parser.add_argument("--seed", type=int, help="Replay only this run.")
args = parser.parse_args()

counts: Counter[str] = Counter()
endings: Counter[str] = Counter()
runs = faults = 0
for seed in itertools.count(args.first) if args.seed is None else [args.seed]:
    met, ended = simulate(seed)
    counts, endings, runs = counts + met, endings + ended, runs + 1
    faults = sum(count for kind, count in counts.items() if kind not in CONSEQUENCES)
    if faults >= args.faults:
        break

print(f"{faults} faults in {runs} runs and {time.process_time():.0f} s of CPU, with no failure")
for kind, count in sorted(counts.items(), key=lambda item: (item[0] in CONSEQUENCES, item[0])):
    print(f"{count:9} {kind}{' (not counted above)' * (kind in CONSEQUENCES)}")
print(", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in endings.items()))
