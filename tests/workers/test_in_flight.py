"""Steps in flight and pipeline stages change no bit, and hide nothing from the rank check."""

import pytest

from lockstep import ModelError
from lockstep.cluster.replica.wire import Command, Faulted
from lockstep.scheduler.cache.kinds import pages_of_block
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.messages import Request, Sampling
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.families import read_config
from lockstep.workers.model.sharding import Shard, stage_layers
from tests import models
from tests.cluster.test_rank_check import lowest_bit, mismatch_of, spoil
from tests.golden import family_jobs, golden, smol_jobs
from tests.threaded import ThreadedRanks

TIGHT = {"budget": 48, "prefix_caching": False, "speculation": Speculation(prompt_lookup_min=1)}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return models.write_model(tmp_path_factory.mktemp("deep"), "gemma2", num_hidden_layers=5)


@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.parametrize("arithmetic", [1, 2])
def test_every_family_with_two_steps_in_flight_and_in_two_stages(family_model, family, arithmetic):
    for stages in (1, 2):
        group = ThreadedRanks(family_model(family), 2, arithmetic=arithmetic, stages=stages)
        hashes = group.digests(family_jobs(), budget=64, ahead=True)
        assert hashes == golden("families", arithmetic)[family]
        assert group.most_in_flight == 2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stages", [1, 2, 3, 4, (1, 1, 3)], ids=str)
def test_with_preemption_and_drafts(deep, stages, ranks):
    jobs = family_jobs()[3:] * 10 + family_jobs()  # The first ones outgrow the cache together.
    group = ThreadedRanks(deep, ranks, arithmetic=2, stages=stages)
    alone = ThreadedRanks(deep, arithmetic=2)
    pages = 10 * pages_of_block(group.workers[0].readiness.kinds)
    assert group.digests(jobs, ahead=True, pages=pages, **TIGHT) == alone.digests(jobs)
    assert sum(len(step.admitted) for step in group.steps) > len(jobs)
    assert any(chunk.drafts for step in group.steps for chunk in step.chunks)
    assert group.most_in_flight == max(group.stages, 2)
    identities = {worker.readiness.identity for worker in group.workers}
    assert identities == {alone.workers[0].readiness.identity}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "ranks", "arithmetic"),
    [(1, 1, 1), (1, 2, 2), (2, 1, 2), (2, 2, 1), (3, 1, 1), (3, 2, 2), (4, 1, 2), (4, 2, 1)],
)
def test_a_real_models_golden_hashes(stages, ranks, arithmetic):
    group = ThreadedRanks(models.SMOL, ranks, arithmetic=arithmetic, stages=stages)
    assert group.digests(smol_jobs(), ahead=True) == golden("smol", arithmetic)


def test_the_reduce_scatter_form_hands_on_every_row(deep):
    group = ThreadedRanks(deep, 2, gloo=True, stages=2)
    for worker in group.workers:
        worker.decoder.scatter_rows = 1
    assert group.digests(family_jobs()) == ThreadedRanks(deep).digests(family_jobs())


@pytest.mark.parametrize("stages", [1, 3])
def test_a_request_that_fails_or_stops_in_flight_ends_alone(deep, stages, monkeypatch):
    embed = Decoder.embed

    def overflowing(self, inputs):
        stream = embed(self, inputs)
        if self.shard.first:
            stream.flags |= inputs.table_rows == 99
        return stream

    monkeypatch.setattr(Decoder, "embed", overflowing)
    greedy = {"vocabulary": models.VOCABULARY, "temperature": 0}
    jobs = [
        ([4, 5, 6], Sampling(0, 20, repetition_penalty=1.5, **greedy)),
        ([7, 8, 99, 10], Sampling(0, 9, **greedy)),
        ([7, 8], Sampling(0, 9, allowed_token_ids=(99,), **greedy)),
        ([7], Sampling(0, 9, allowed_token_ids=(6,), bad_words=((6, 6),), **greedy)),
        ([9], Sampling(0, 9, allowed_token_ids=(6,), stop_token_ids=(6,), **greedy)),
    ]
    updates = ThreadedRanks(deep, stages=stages).updates(jobs, ahead=True)
    assert updates == ThreadedRanks(deep).updates(jobs)
    assert [(own[-1].finish_reason, own[-1].code) for own in updates] == [
        ("length", None),
        ("error", "overflow"),
        ("error", "overflow"),
        ("error", "nothing_to_draw"),
        ("stop", None),
    ]


def test_no_token_leaves_before_the_ranks_agree(tiny):
    group, delivered = ThreadedRanks(tiny, 2), []
    spoil(group.workers[1].decoder, "logits", 4, lambda logits, _: lowest_bit(logits[0]))
    driver = group.driver(ahead=True)
    driver.apply(Command([Request(0, [5, 6, 7], Sampling(0, 9, 261, ignore_eos=True))]))
    with pytest.raises(Faulted) as raised:
        while True:
            delivered += driver.step().updates
    assert (raised.value.fault.mismatch.step, len(group.steps), len(delivered)) == (3, 5, 3)


@pytest.mark.parametrize("rank", [1, 2, 5])
def test_a_wrong_bit_in_any_stage_is_caught_there(deep, rank):
    group = ThreadedRanks(deep, 2, eager=True, stages=3)
    backend = group.workers[rank].decoder.backend
    spoil(backend, "add_norm", 2, lambda _, stream, *rest: lowest_bit(stream.residual[0]))
    mismatch = mismatch_of(group)
    assert mismatch.step == 0
    assert [answer.rank for answer in mismatch.answers] == [rank & ~1, rank | 1]


def test_a_wrong_bit_on_a_link_is_caught(deep):
    group = ThreadedRanks(deep, stages=3)
    spoil(group.workers[2].runner._links, "receive", 2, lambda rows, *_: lowest_bit(rows[0]))
    with pytest.raises(Faulted, match="in step 1, rank 2 on host-2 got other bits"):
        group.updates(family_jobs())


@pytest.mark.parametrize("tied", [False, True])
def test_stages_hold_each_tensor_once_but_for_a_tied_head(tied):
    spec, _ = read_config({"model_type": "llama", "tie_word_embeddings": tied})
    for stages in range(1, 33):
        layers = stage_layers(spec, stages)
        assert [at for own in layers for at in own] == list(range(32)) and all(layers)
        held = [name for own in layers for name in Shard(spec, layers=own).parts()]
        twice = ["model.embed_tokens.weight"] * (tied and stages > 1)
        assert sorted(held) == sorted([*Shard(spec).parts(), *twice])


@pytest.mark.parametrize(
    ("stages", "counts", "cause"),
    [(33, None, "allows 1 to 32"), *((2, c, "add up to") for c in ([32], [32, 0], [16, 15]))],
)
def test_stages_that_do_not_fit_the_model_are_refused(stages, counts, cause):
    with pytest.raises(ModelError, match=cause):
        stage_layers(read_config({"model_type": "llama"})[0], stages, counts)
