"""What a router's odd cases do to a whole model."""

import shutil

import pytest
import torch

from lockstep.scheduler.messages import Sampling
from tests import models
from tests.golden import family_jobs
from tests.threaded import ThreadedRanks
from tests.workers.test_checkpoints import rewrite

each_sharding = pytest.mark.parametrize(("ranks", "whole"), [(1, False), (3, False), (3, True)])


@pytest.fixture
def mixtral(family_model, tmp_path):
    return shutil.copytree(family_model("mixtral"), tmp_path / "model")


def is_unchosen(name):
    return any(f".experts.{number}." in name for number in (2, 3, 4))


@each_sharding
def test_with_tied_scores_the_first_experts_get_every_token_and_the_rest_none(
    mixtral, ranks, whole
):
    def tied(tensors):
        for name, tensor in tensors.items():
            if name.endswith("gate.weight"):
                tensor[1:] = tensor[0]
            if is_unchosen(name):
                tensor[:] = torch.nan
        return tensors

    def first_two(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if not is_unchosen(name)}
        return {name: t[:2] if name.endswith("gate.weight") else t for name, t in kept.items()}

    rewrite(mixtral, tied)
    group = ThreadedRanks(mixtral, ranks, arithmetic=2, expert_parallel=whole)
    rewrite(mixtral, first_two)
    models.edit_json(mixtral / "config.json", num_local_experts=2)
    alone = ThreadedRanks(mixtral, arithmetic=2)
    assert group.digests(family_jobs()) == alone.digests(family_jobs())


@each_sharding
def test_logits_of_nan_fail_only_their_request(mixtral, ranks, whole):
    poison, channel = 265, 7  # No request can draw this token.

    def poisoned(tensors):
        """The first router's input is too large in one channel, which is 0 for other tokens."""
        tensors["model.embed_tokens.weight"][:, channel] = 0
        tensors["model.embed_tokens.weight"][poison, channel] = 1
        tensors["model.layers.0.self_attn.o_proj.weight"][channel] = 0
        tensors["model.layers.0.post_attention_layernorm.weight"][channel] = 2.0**50
        return tensors

    rewrite(mixtral, poisoned)
    group = ThreadedRanks(mixtral, ranks, arithmetic=2, expert_parallel=whole)
    good = [([5, 6, 7 + seed], Sampling(seed, 9, models.VOCABULARY)) for seed in range(2)]
    bad = [5, 6, poison, 8], Sampling(0, 9, models.VOCABULARY)

    def scores(updates):
        return [score for update in updates for score in update.scores]

    first, failed, last = group.updates([good[0], bad, good[1]])
    assert failed[-1].code == "overflow" and "at position 2" in failed[-1].error
    assert [scores(first), scores(last)] == [*map(scores, group.updates(good))]
    assert scores(first) and first[-1].error is last[-1].error is None


def test_one_recording_replays_other_routes(family_model):
    folder, job = family_model("glm4_moe"), ([5], Sampling(0, 40, 261, ignore_eos=True))
    eager, taken = ThreadedRanks(folder, eager=True, arithmetic=2), set()
    backend = eager.workers[0].decoder.backend
    expert_sums = backend.expert_sums

    def noting(x, held, routes, stream):
        taken.add(routes.experts.tobytes())
        return expert_sums(x, held, routes, stream)

    backend.expert_sums = noting
    group, recorded = ThreadedRanks(folder, arithmetic=2), []
    decoder = group.workers[0].decoder
    layers = decoder.layers
    decoder.layers = lambda *arguments: recorded.append(1) or layers(*arguments)
    assert group.digests([job]) == eager.digests([job])
    assert len(recorded) == 1 and len(taken) > 10
