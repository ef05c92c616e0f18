"""On the stand-in GPU, ranks feed their own tokens forward and hand rows from stage to stage."""

from unittest import mock

import pytest
from msgspec.structs import replace

from lockstep import LLM, SamplingParams
from lockstep.cluster.replica.wire import Command
from lockstep.scheduler.constraint import StructuredOutputsParams
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.messages import Sampling
from tests import models
from tests.bits import digests
from tests.gpu.apart import interpreted
from tests.gpu.ranks import gpu_ranks, quick_start
from tests.threaded import ThreadedRanks

V = models.VOCABULARY
JOBS = [
    ([5, 6, 5, 6, 5], Sampling(1, 4, V, allowed_token_ids=(5, 6), prompt_logprobs=0)),
    ([9], Sampling(2, 4, V, ignore_eos=True, frequency_penalty=2.0, temperature=0)),
    ([7], Sampling(3, 4, V, allowed_token_ids=(200,), bad_words=((200, 200),))),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives a checkpoint with so many layers."""
    shape = {"intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("layers")
    for layers in range(1, 5):
        models.write_model(folder / str(layers), num_hidden_layers=layers, **shape)
    return folder


def results(ranks, jobs, **limits):
    return [
        ([score for update in own for score in update.prompt_scores + update.scores], own[-1].code)
        for own in ranks.updates(jobs, **limits)
    ]


@pytest.mark.parametrize(("ranks", "eager"), [(1, True), (2, False)])
@interpreted
def test_a_step_is_launched_before_the_last_ones_tokens_arrive(model, ranks, eager):
    from lockstep.workers.step.graphs import Feed

    with quick_start():
        group = gpu_ranks(model / "1", ranks, enforce_eager=eager, token_budget=4)
    for worker in group.workers:
        worker.runner.piece = 2
    with mock.patch.object(Feed, "into", autospec=True, side_effect=Feed.into) as fed:
        got = results(group, JOBS, ahead=True)
    assert got == results(ThreadedRanks(model / "1", arithmetic=2), JOBS)
    assert got[2][1] == "nothing_to_draw"
    assert fed.call_count == 3 * ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "ranks", "eager"),
    [(2, 1, False), (2, 2, False), (3, 1, True), (3, 2, True), (4, 1, True), (4, 2, True)],
)
@interpreted
def test_stages_give_the_cpus_bits(model, stages, ranks, eager):
    with quick_start():
        group = gpu_ranks(
            model / str(stages), ranks, stages=stages, enforce_eager=eager, token_budget=2
        )
    cpu, jobs = ThreadedRanks(model / str(stages), arithmetic=2), JOBS[: 2 if ranks == 1 else 1]
    got = results(group, jobs, budget=4 * stages, speculation=Speculation(prompt_lookup_min=1))
    assert got == results(cpu, jobs)
    assert any(chunk.drafts for step in group.steps for chunk in step.chunks)
    assert {worker.readiness.identity for worker in group.workers} == {
        cpu.workers[0].readiness.identity
    }


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
@interpreted
def test_a_grammar_and_preemption_beside_steps_in_flight(model, stages):
    folder, digits = model / str(stages), StructuredOutputsParams(regex="[0-9]{3}")
    params = [SamplingParams(seed=n, max_tokens=5, ignore_eos=True) for n in range(2)]
    params.append(SamplingParams(seed=2, max_tokens=5, structured_outputs=digits))
    prompts = [{"prompt_token_ids": [5 + n] * length} for n, length in enumerate((62, 62, 2))]
    with LLM(folder, device="cpu", arithmetic=2, cpus_per_rank=1) as llm, quick_start():
        wanted = llm.generate(prompts, params, use_tqdm=False)
        prepared = list(map(llm.llm_engine.prepare, prompts, params))
        group = gpu_ranks(folder, blocks=3, stages=stages, max_length=70)
        driver = group.driver(ahead=True)
        driver.apply(Command(lexicon=llm.llm_engine.preparer.grammars.lexicon))
        jobs = [(each.prompt, replace(each.sampling, seed=n)) for n, each in enumerate(prepared)]
        assert group.digests(jobs, driver=driver) == digests(wanted)
    assert wanted[2].outputs[0].text.isdigit() and group.most_in_flight == 2
    assert sum(len(step.admitted) for step in group.steps) > len(jobs)


@pytest.mark.slow
@interpreted
def test_each_stage_passes_its_check_at_start_alone(model):
    from lockstep.workers.startup import gpu_start

    with mock.patch.multiple(gpu_start, check_kernels=lambda *_: [], check_head=lambda *_: []):
        group = gpu_ranks(model / "2", stages=2, max_length=4, token_budget=2, enforce_eager=False)
    assert all(worker.decoder.backend.tensor_cores for worker in group.workers)
