"""Real models' widths, where slices, shards and memory have their real sizes."""

import subprocess
import sys

import pytest

from lockstep.scheduler.messages import Sampling
from tests.models import write_wide_model
from tests.threaded import ThreadedRanks

pytestmark = pytest.mark.slow

# Anonymous pages are the private ones: the mapped checkpoint is the host's page cache.
LOAD = """
import re, sys, threading, time
from pathlib import Path

peak = 0
def watch():
    global peak
    while True:
        status = Path("/proc/self/status").read_text()
        peak = max(peak, 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", status)[1]))
        time.sleep(0.001)
threading.Thread(target=watch, daemon=True).start()

from lockstep.workers import collectives, worker
from lockstep.workers.loading import source
from lockstep.workers.model import families, sharding

found = source.ModelSource.find(sys.argv[1])
spec, length = families.read_config(found.json("config.json"))
group = collectives.Alone()
group.size = int(sys.argv[2])
whole = "-ep" in sys.argv
arithmetic = 2 if spec.mixture else 1
setup = worker.WorkerSetup(found, spec, length, arithmetic=arithmetic, expert_parallel=whole)
rank = worker.Worker(setup, group, worker.Seat(2))
rank.allocate(rank.readiness.pages)
time.sleep(0.02)
print(peak, sharding.Shard(spec, 0, group.size, None, whole).weight_bytes)
"""


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = write_wide_model(tmp_path_factory.mktemp("wide"), layers=3)
    yield folder
    (folder / "model.safetensors").unlink()


def test_the_same_bits_at_tp_1_and_4(wide):
    jobs = [(list(range(5, 25)), Sampling(1, 4, 32002)), ([32001], Sampling(2, 4, 32002))]
    assert ThreadedRanks(wide, 4).digests(jobs) == ThreadedRanks(wide, threads=2).digests(
        jobs, budget=7
    )


@pytest.fixture(scope="module")
def wide_experts(tmp_path_factory):
    """A layer of gpt-oss with 12 experts. Of all layouts, its is the furthest from what is used."""
    sizes = {"num_local_experts": 12, "vocab_size": 2000}
    folder = write_wide_model(tmp_path_factory.mktemp("experts"), 1, "gpt_oss", **sizes)
    yield folder
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("model", "options"),
    [("wide", "1"), ("wide", "4"), ("wide_experts", "2"), ("wide_experts", "2 -ep")],
)
def test_loading_takes_little_more_than_the_shard(request, model, options):
    command = [sys.executable, "-c", LOAD, request.getfixturevalue(model), *options.split()]
    output = subprocess.check_output(command, text=True)
    peak, shard = map(int, output.split())
    print(f"peak {peak >> 20} MiB, shard {shard >> 20} MiB")
    # The shard is counted as bf16, and held in 12 bits.
    assert 0.75 * shard < peak < 0.85 * shard + (100 << 20)
