"""Each family keeps its bits across batch, chunking, prefix hits, drafts and ranks."""

import pytest

from lockstep.kernels.cpu.backend import instruction_sets
from lockstep.scheduler.drafts import Speculation
from tests.golden import GOLDEN, family_jobs
from tests.models import FAMILIES
from tests.threaded import ThreadedRanks

each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
@pytest.mark.parametrize("isa", instruction_sets())
def test_instruction_sets(family_model, family, isa, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_ISA", isa)
    group = ThreadedRanks(family_model(family), threads=2)
    assert group.digests(family_jobs()) == GOLDEN["families"][family]


@each_family
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_schedule(family_model, family, ranks):
    group, expected = ThreadedRanks(family_model(family), ranks), GOLDEN["families"][family]
    for worker in group.workers:
        for cache in worker.decoder.caches[::2]:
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
    assert group.digests(family_jobs()) == GOLDEN["families"]["gemma2"]
