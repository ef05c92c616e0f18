"""One hash for each prompt of a real model, however it is computed."""

import random

import pytest

from lockstep.kernels.cpu.backend import instruction_sets
from lockstep.scheduler.drafts import Speculation
from tests.golden import GOLDEN, golden, smol_jobs
from tests.models import SMOL
from tests.threaded import ThreadedRanks


@pytest.fixture(scope="module")
def one_rank():
    return ThreadedRanks(SMOL, threads=2)


def test_the_hashes_tell_the_prompts_apart():
    assert len(set(GOLDEN["smol"][:16])) == len(set(GOLDEN["smol"][16:])) == 16


def test_alone(one_rank):
    assert [one_rank.digests([job])[0] for job in smol_jobs()] == GOLDEN["smol"]


@pytest.mark.parametrize("budget", [1, 7, 512])
def test_any_order_and_budget(one_rank, budget):
    pairs = list(zip(smol_jobs(), GOLDEN["smol"], strict=True))
    random.Random(budget).shuffle(pairs)
    jobs, expected = map(list, zip(*pairs, strict=True))
    speculation = Speculation(prompt_lookup_min=1)
    assert one_rank.digests(jobs, budget=budget, speculation=speculation) == expected
    assert max(sum(chunk.count for chunk in step.chunks) for step in one_rank.steps) <= budget


@pytest.mark.parametrize(("ranks", "threads"), [(1, 1), (2, 2), (3, 1), (4, 1), (9, 1)])
def test_any_ranks_and_threads(ranks, threads):
    group = ThreadedRanks(SMOL, ranks, threads)
    assert group.digests(smol_jobs()) == GOLDEN["smol"]
    fingerprints = {worker.readiness.identity.fingerprint(49152) for worker in group.workers}
    assert fingerprints == {GOLDEN["smol_fingerprint"]}


@pytest.mark.parametrize(("ranks", "budget"), [(1, 7), (5, 512)])
def test_arithmetic_2(ranks, budget):
    group = ThreadedRanks(SMOL, ranks, arithmetic=2)
    assert group.digests(smol_jobs(), budget=budget) == golden("smol", 2)


@pytest.mark.parametrize(
    ("arithmetic", "isa"),
    [(version, isa) for version in (1, 2) for isa in instruction_sets(version)],
)
@pytest.mark.slow
def test_any_instruction_set(monkeypatch, arithmetic, isa):
    monkeypatch.setenv("LOCKSTEP_ISA", isa)
    group = ThreadedRanks(SMOL, threads=2, arithmetic=arithmetic)
    assert group.workers[0].decoder.backend.isa == isa
    every = 7 if isa == "portable" else 1  # It is many times slower.
    assert group.digests(smol_jobs()[::every]) == golden("smol", arithmetic)[::every]
