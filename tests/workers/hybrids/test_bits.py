"""Each family that mixes kinds of layer has one answer, however it is computed."""

from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from lockstep.cluster.replica.recompute import recompute
from lockstep.cluster.replica.wire import Check
from lockstep.kernels.cpu.backend import CpuBackend
from lockstep.scheduler.cache.kinds import pages_for
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.limits import Limits
from lockstep.scheduler.messages import Admission, Chunk, Sampling
from lockstep.workers.model.spec import UnfitError
from tests.golden import family_jobs, golden
from tests.models import HYBRID_FAMILIES, VOCABULARY
from tests.threaded import ThreadedRanks

HASHES = golden("families", 2)
FINGERPRINTS = golden("later_fingerprints", 2)
DRAFTS = Speculation(prompt_lookup_min=1)
each_family = pytest.mark.parametrize("family", HYBRID_FAMILIES)


def chunks(group):
    return [chunk for step in group.steps for chunk in step.chunks]


@each_family
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_schedule(family_model, family, ranks, monkeypatch):
    new_pool = CpuBackend.pool

    def full_of_nan(*arguments):
        (pool := new_pool(*arguments)).view(np.int32).fill(-1)
        return pool

    monkeypatch.setattr(CpuBackend, "pool", full_of_nan)
    group, expected = ThreadedRanks(family_model(family), ranks, arithmetic=2), HASHES[family]
    for rank in group.workers:
        assert rank.readiness.identity.fingerprint(VOCABULARY) == FINGERPRINTS[family]
    assert [group.digests([job])[0] for job in family_jobs()] == expected

    driver = group.driver(budget=23, speculation=DRAFTS)
    assert group.digests(family_jobs()[::-1], driver=driver) == expected[::-1]
    own = [chunk for chunk in chunks(group) if chunk.request == 0]
    advances = [(b.start - a.start, a) for a, b in pairwise(own) if a.drafts]
    assert any(advance < chunk.count for advance, chunk in advances)  # Drafts were taken back.
    group.steps.clear()
    assert group.digests(family_jobs(), driver=driver) == expected
    assert group.steps[0].chunks[0].start == 512  # A prefix hit.


@each_family
def test_prefill_against_decode_and_preemption(family_model, family):
    group = ThreadedRanks(family_model(family), arithmetic=2)
    assert group.digests(family_jobs(), budget=1, ahead=True) == HASHES[family]

    prompt, sampling = family_jobs()[2]
    jobs = [(prompt[nth:], replace(sampling, max_tokens=260)) for nth in range(4)]
    wanted, kinds = group.digests(jobs), group.workers[0].readiness.kinds
    pages = max(2 * pages_for(kinds, 64, 128, 64), pages_for(kinds, 64, 330, 64))
    driver = group.driver(64, pages=pages, speculation=DRAFTS)
    assert group.digests(jobs, driver=driver) == wanted
    assert sum(len(step.admitted) for step in group.steps) > len(jobs)


@each_family
def test_two_stages_with_drafts(family_model, family):
    whole_experts = "moe" in family
    folder = family_model(family)
    group = ThreadedRanks(folder, 2, arithmetic=2, stages=2, expert_parallel=whole_experts)
    assert group.digests(family_jobs(), budget=64, speculation=DRAFTS) == HASHES[family]
    if group.spec.delta:  # Right drafts are computed again, from tokens that no first stage drew.
        assert any(len(chunk.recurrence.tokens or ()) > 1 for chunk in chunks(group))


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4_moe", "gemma4_small"])
def test_gloo_with_the_narrow_wire_and_reduce_scatter(family_model, family):
    group = ThreadedRanks(family_model(family), 2, gloo=True, arithmetic=2)
    for rank in group.workers:
        rank.decoder.scatter_rows = 100
    assert group.digests(family_jobs()) == HASHES[family]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_disputed_chunk_is_computed_again_in_the_smallest_cache(family_model, family):
    group, (prompt, _) = ThreadedRanks(family_model(family), arithmetic=2), family_jobs()[0]
    [[update]] = group.updates([(prompt, sampling := Sampling(1, 1, VOCABULARY))])
    [rank], check = group.workers, Chunk(9, len(prompt) - 5, 5, 1, [])
    kinds = rank.readiness.kinds
    limits = Limits(pages_for(kinds, 64, len(prompt), 30), 64, 1, 30, kinds=kinds)
    outcome = recompute(Check(Admission(9, prompt, len(prompt), sampling), check), rank.run, limits)
    assert outcome.scores == update.scores


@pytest.mark.parametrize(
    ("kernel", "user", "other"),
    [("delta_rule", "qwen3_5", "gemma4"), ("gated", "qwen3_5", "qwen3")],
)
def test_a_wrong_kernel_stops_only_models_that_use_it(
    family_model, kernel, user, other, monkeypatch
):
    sound = getattr(CpuBackend, kernel)
    monkeypatch.setattr(CpuBackend, kernel, lambda *arguments: sound(*arguments) ^ 1)
    ThreadedRanks(family_model(other), arithmetic=2)
    with pytest.raises(UnfitError, match="failed their known-answer test"):
        ThreadedRanks(family_model(user), arithmetic=2)
