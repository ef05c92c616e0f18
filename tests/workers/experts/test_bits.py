"""Granite and each mixture of experts have one answer, however it is computed."""

import pytest

from lockstep import LLM, SamplingParams
from lockstep.kernels.cpu.backend import CpuBackend
from lockstep.scheduler.drafts import Speculation
from lockstep.workers.model.spec import UnfitError
from tests.bits import digest
from tests.golden import family_jobs, golden
from tests.models import EXPERT_FAMILIES, LATER_FAMILIES, VOCABULARY
from tests.threaded import ThreadedRanks

HASHES = golden("families", 2)
FINGERPRINTS = golden("later_fingerprints", 2)


@pytest.mark.parametrize(
    ("family", "ranks", "whole_experts"),
    [(family, ranks, False) for family in LATER_FAMILIES for ranks in (1, 2, 3)]
    + [(family, ranks, True) for family in EXPERT_FAMILIES for ranks in (2, 3)]
    + [("qwen2_moe", 5, True)],  # More ranks than an expert has slices.
)
def test_any_schedule(family_model, family, ranks, whole_experts):
    group = ThreadedRanks(family_model(family), ranks, arithmetic=2, expert_parallel=whole_experts)
    for rank in group.workers:
        assert rank.decoder.shard.expert_parallel == whole_experts
        assert rank.readiness.identity.fingerprint(VOCABULARY) == FINGERPRINTS[family]
    expected = HASHES[family]
    assert [group.digests([job])[0] for job in family_jobs()] == expected

    driver = group.driver(budget=23, speculation=Speculation(prompt_lookup_min=1))
    assert group.digests(family_jobs()[::-1], driver=driver) == expected[::-1]
    assert any(chunk.drafts for step in group.steps for chunk in step.chunks)
    group.steps.clear()
    assert group.digests(family_jobs(), driver=driver) == expected
    assert group.steps[0].chunks[0].start == 512  # A prefix hit.


@pytest.mark.parametrize(
    ("family", "whole_experts"),
    [(family, False) for family in LATER_FAMILIES] + [(family, True) for family in EXPERT_FAMILIES],
)
def test_two_stages(family_model, family, whole_experts):
    folder = family_model(family)
    group = ThreadedRanks(folder, 2, arithmetic=2, stages=2, expert_parallel=whole_experts)
    assert group.digests(family_jobs(), budget=64, ahead=True) == HASHES[family]


def test_gloo_with_the_narrow_wire_and_reduce_scatter(family_model):
    folder = family_model("glm4_moe")
    group = ThreadedRanks(folder, 2, gloo=True, arithmetic=2, expert_parallel=True)
    for rank in group.workers:
        rank.decoder.scatter_rows = 100
    assert group.digests(family_jobs()) == HASHES["glm4_moe"]


@pytest.mark.parametrize(
    ("kernel", "user", "other"),
    [("expert_sums", "mixtral", "granite"), ("norm_across_heads", "olmoe", "mixtral")],
)
def test_a_wrong_kernel_stops_only_models_that_use_it(
    family_model, kernel, user, other, monkeypatch
):
    sound = getattr(CpuBackend, kernel)
    monkeypatch.setattr(CpuBackend, kernel, lambda *arguments: sound(*arguments) * 2)
    ThreadedRanks(family_model(other), arithmetic=2)
    with pytest.raises(UnfitError, match="failed their known-answer test"):
        ThreadedRanks(family_model(user), arithmetic=2)


@pytest.mark.slow
def test_whole_experts_on_ray(family_model):
    def run(**settings):
        params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
        with LLM(family_model("qwen2_moe"), device="cpu", cpus_per_rank=1, **settings) as llm:
            results = llm.generate(["one", "and another"], params, use_tqdm=False)
            engine, outputs = llm.llm_engine, [result.outputs[0] for result in results]
            assert len(engine.status().replicas[0].ranks) == settings.get("tensor_parallel_size", 1)
            return engine.identity, [digest(o.token_ids, o.token_logprobs) for o in outputs]

    assert run(tensor_parallel_size=2, enable_expert_parallel=True) == run()
