"""The Triton backend gives the CPU's golden hashes, however its tensor cores add.

With LOCKSTEP_TEST_ADDERS=all, every family runs with every adder, and every format runs.
"""

import itertools
import os
from unittest import mock

import pytest

from lockstep.kernels.gpu.simulated.tensor_core import ADDERS
from lockstep.scheduler.drafts import Drafter, Speculation
from tests.golden import family_jobs, format_jobs, golden
from tests.gpu.apart import interpreted
from tests.gpu.ranks import gpu_ranks, quick_start
from tests.models import FAMILIES, HYBRID_FAMILIES, LATER_FAMILIES
from tests.threaded import ThreadedRanks
from tests.workers.formats.checkpoints import FAMILY_OF, options_of

# Between them: a bias, soft caps, windows, both activations, and every kind of norm.
CASES = [("qwen2", "A100"), ("gemma2", "H100"), ("qwen3", "shuffled")]
# And both routers, a shared expert, a dense layer, the clamp and sinks.
CASES += [("glm4_moe", "A100"), ("gpt_oss", "H100")]
# And a recurrent state, and all of Gemma 4's blocks.
CASES += [("qwen3_5", "H100"), ("gemma4_small", "A100")]
FORMATS = ["mxfp4", "awq", "fp8-tensor"]
if os.environ.get("LOCKSTEP_TEST_ADDERS") == "all":
    CASES = list(itertools.product(FAMILIES | LATER_FAMILIES | HYBRID_FAMILIES, ADDERS))
    FORMATS = list(FAMILY_OF)


@pytest.fixture
def model(family_model, family):
    return family_model(family)


def good_drafts(model):
    """Guesses from the CPU's answers, which save most steps. The GPU still draws every token."""
    jobs = family_jobs()
    answers = ThreadedRanks(model, arithmetic=2).updates(jobs)
    texts = [
        prompt + [score.token for update in updates for score in update.scores]
        for (prompt, _), updates in zip(jobs, answers, strict=True)
    ]

    def propose(_, tokens, most, __):
        own = (text for text in reversed(texts) if text[: len(tokens)] == tokens)
        return next(own, [])[len(tokens) :][:most]

    return mock.patch.object(Drafter, "propose", propose)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "adder"), CASES)
@interpreted
def test_a_family_has_its_golden_hashes(model, family, adder):
    from lockstep.kernels.gpu.simulated.interpreter import adding_with

    with quick_start(), good_drafts(model), adding_with(ADDERS[adder]):
        # Two stages cost no more to interpret than one.
        ranks = gpu_ranks(model, blocks=24, max_length=576, stages=1 + (adder == "H100"))
        # An A100 has other tiles, too.
        ranks.workers[0].decoder.backend.gpu.architecture = 80 if adder == "A100" else 90
        hashes = ranks.digests(family_jobs(), speculation=Speculation(), ahead=True)
    assert hashes == golden("families", 2)[family]


@pytest.fixture
def checkpoint(format_model, name):
    return format_model(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@interpreted
def test_a_format_has_its_golden_hashes(checkpoint, name):
    with quick_start():
        ranks = gpu_ranks(checkpoint, max_length=128, **options_of(name))
    assert ranks.digests(format_jobs()) == golden("formats", 2)[name]
