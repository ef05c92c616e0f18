"""Each family keeps its bits across batch, chunking, prefix hits, drafts and ranks."""

import pytest

from lockstep.kernels.cpu.backend import instruction_sets
from lockstep.kernels.reference.backend import ReferenceBackend
from lockstep.scheduler.drafts import Speculation
from lockstep.workers import worker
from tests.golden import family_jobs, golden
from tests.models import FAMILIES, HYBRID_FAMILIES, LATER_FAMILIES
from tests.threaded import ThreadedRanks

IN_ARITHMETIC = {1: FAMILIES, 2: FAMILIES | LATER_FAMILIES | HYBRID_FAMILIES}
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.parametrize(
    ("arithmetic", "isa", "family"),
    [
        (version, isa, family)
        for version, families in IN_ARITHMETIC.items()
        for isa in instruction_sets(version)
        for family in families
    ],
)
def test_instruction_sets(family_model, family, arithmetic, isa, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_ISA", isa)
    # Whatever the measurement would say, prefill takes the multiplier and decode the tiles.
    monkeypatch.setattr("lockstep.kernels.cpu.backend.crossover", lambda *_: 8)
    group = ThreadedRanks(family_model(family), threads=2, arithmetic=arithmetic)
    assert group.workers[0].decoder.backend.isa == isa
    assert group.digests(family_jobs()) == golden("families", arithmetic)[family]


@pytest.mark.parametrize("family", IN_ARITHMETIC[2])
def test_the_reference_gives_the_hashes(family_model, family, monkeypatch):
    monkeypatch.setattr(worker, "open_backend", lambda *_: ReferenceBackend())
    group = ThreadedRanks(family_model(family), eager=True, arithmetic=2)
    assert group.digests(family_jobs()) == golden("families", 2)[family]


@each_family
@pytest.mark.parametrize(
    ("arithmetic", "ranks"), [(1, 1), (1, 2), (1, 3), *((2, ranks) for ranks in range(1, 6))]
)
def test_any_schedule(family_model, family, arithmetic, ranks):
    group = ThreadedRanks(family_model(family), ranks, arithmetic=arithmetic)
    expected = golden("families", arithmetic)[family]
    for rank in group.workers:
        for cache in rank.decoder.caches[::2]:
            cache[...] = 0xFFFF  # Slots that were never written hold NaN.
    assert [group.digests([job])[0] for job in family_jobs()] == expected

    driver = group.driver(budget=23, speculation=Speculation(prompt_lookup_min=1))
    assert group.digests(family_jobs()[::-1], driver=driver) == expected[::-1]
    assert any(chunk.drafts for step in group.steps for chunk in step.chunks)
    group.steps.clear()
    assert group.digests(family_jobs(), driver=driver) == expected
    assert group.steps[0].chunks[0].start == 512  # A prefix hit.


def test_gloo_in_place_of_shared_memory(family_model):
    group = ThreadedRanks(family_model("gemma2"), 3, gloo=True)
    assert group.digests(family_jobs()) == golden("families", 1)["gemma2"]
