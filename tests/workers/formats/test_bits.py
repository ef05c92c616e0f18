"""Each format has one answer, however it is computed."""

import pytest

from lockstep import LLM, SamplingParams
from lockstep.kernels.cpu.backend import CpuBackend, instruction_sets
from lockstep.kernels.quantised import Format
from lockstep.kernels.reference.backend import ReferenceBackend
from lockstep.workers import worker
from tests.bits import digest
from tests.golden import format_jobs, golden
from tests.models import VOCABULARY
from tests.threaded import ThreadedRanks
from tests.workers.formats.checkpoints import FAMILY_OF, options_of

HASHES = golden("formats", 2)
FINGERPRINTS = golden("format_fingerprints", 2)


@pytest.fixture
def without_start_checks(monkeypatch):
    """They take longer than these models do."""

    def unchecked(seat, arithmetic, extras):
        return CpuBackend(seat.threads, ranks_on_host=seat.ranks_on_host, arithmetic=arithmetic)

    monkeypatch.setattr(worker, "open_backend", unchecked)


def test_no_two_are_alike():
    assert len({hashes[0] for hashes in HASHES.values()}) == len(FAMILY_OF)
    assert len(set(FINGERPRINTS.values())) == len(FAMILY_OF)


@pytest.mark.parametrize("name", FAMILY_OF)
def test_the_reference_gives_the_hashes(format_model, name, monkeypatch):
    monkeypatch.setattr(worker, "open_backend", lambda *_: ReferenceBackend())
    group = ThreadedRanks(format_model(name), eager=True, **options_of(name))
    assert group.digests(format_jobs()) == HASHES[name]


@pytest.mark.parametrize("isa", instruction_sets(2))
def test_instruction_sets(format_model, isa, monkeypatch, without_start_checks):
    monkeypatch.setenv("LOCKSTEP_ISA", isa)
    # Whatever the measurement would say, prefill takes the multiplier and decode the tiles.
    monkeypatch.setattr("lockstep.kernels.cpu.backend.crossover", lambda *_: 8)
    for name in FAMILY_OF:
        group = ThreadedRanks(format_model(name), **options_of(name))
        assert group.workers[0].decoder.backend.isa == isa
        assert group.digests(format_jobs()) == HASHES[name], name


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", FAMILY_OF)
def test_any_ranks_and_batch(format_model, name, ranks, without_start_checks):
    group = ThreadedRanks(format_model(name), ranks, **options_of(name))
    for rank in group.workers:
        assert rank.readiness.identity.fingerprint(VOCABULARY) == FINGERPRINTS[name]
    assert [group.digests([job])[0] for job in format_jobs()] == HASHES[name]
    assert group.digests(format_jobs()[::-1], budget=23) == HASHES[name][::-1]


def test_a_rank_checks_the_kernels_of_the_formats_that_are_stored(format_model, monkeypatch):
    asked, open_backend = [], worker.open_backend
    monkeypatch.setattr(worker, "open_backend", lambda *a: asked.extend(a[2]) or open_backend(*a))
    ThreadedRanks(format_model("compressed-words"), arithmetic=2)
    assert Format("int4", 32, "bfloat16", ordered=True) in asked and len(asked) == 5


@pytest.mark.slow
@pytest.mark.parametrize(("name", "quantization"), [("awq", None), ("int4", "int4")])
def test_on_ray(format_model, name, quantization):
    def run(ranks):
        params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
        settings = {"device": "cpu", "cpus_per_rank": 1, "tensor_parallel_size": ranks}
        with LLM(format_model(name), quantization=quantization, **settings) as llm:
            results = llm.generate([{"prompt_token_ids": [5, 6, 7]}], params, use_tqdm=False)
            engine, output = llm.llm_engine, results[0].outputs[0]
            assert len(engine.status().replicas[0].ranks) == ranks
            assert engine.identity.fingerprint(VOCABULARY) == FINGERPRINTS[name]
            return digest(output.token_ids, output.token_logprobs)

    assert run(2) == run(1)
