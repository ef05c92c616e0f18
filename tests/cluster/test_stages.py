"""Pipeline stages: their shapes and hosts, their faults on the simulator, and their bits on Ray."""

import os
import signal
from pathlib import Path

import pytest

from lockstep import LLM, EngineArgs, RankMismatchError
from lockstep.api.cli.main import main
from lockstep.cluster.kinds import one_stage, ranks_of, shapes
from lockstep.cluster.on_ray.placement import bundle_sizes, by_stage
from tests import models
from tests.cluster.simulator.cluster import Machine
from tests.cluster.test_kinds import cells
from tests.cluster.test_simulated_faults import load, nodes, restarts, started
from tests.cluster.workload import varied

TWO_BY_TWO = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return models.write_model(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=4)


def test_a_group_that_shrinks_keeps_its_stages_if_it_can():
    kind = EngineArgs(pipeline_parallel_size=2, tensor_parallel_size=3, data_parallel_size=2)
    assert [*shapes(kind).items()] == [(6, 2), (4, 2), (3, 1), (2, 2), (1, 1)]
    assert (ranks_of(kind), ranks_of(one_stage(kind))) == (12, 3)


@pytest.mark.parametrize(
    ("room", "bundles"),
    [([3, 3], [3, 3]), ([7], [3, 3]), ([4, 2], [3, 1, 1, 1]), ([2, 2, 2], [1] * 6), ([], [1] * 6)],
)
def test_a_stage_is_one_bundle_wherever_a_host_can_hold_it(room, bundles):
    assert bundle_sizes(6, 2, room) == bundles
    assert bundle_sizes(6, 1, room) == [1] * 6


def test_ranks_are_numbered_so_that_stages_have_one_host():
    places = "abacbb"
    assert "".join(places[at] for at in by_stage([*places], 2)) == "aabbbc"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipeline_parallel_size": 5}, "allows 1 to 4"),
        ({"pipeline_parallel_size": 2, "pipeline_layers": [1, 2]}, "add up to the model's 4"),
        ({"replicas": [{}, {"pipeline_layers": [2, 2]}]}, r"replicas\[1\], .* each of 1 stages"),
        ({"device": "cuda", **TWO_BY_TWO}, "4 ranks need a GPU each"),
    ],
)
def test_stages_that_cannot_be_are_refused_before_anything_starts(
    deep, settings, message, monkeypatch
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    with pytest.raises(ValueError, match=message):
        LLM(deep, **settings)


def test_plan_shows_the_fullest_stage(deep, capsys):
    assert main(["plan", str(deep), "--device=cpu", "-pp", "2", "--pipeline-layers", "[1,3]"]) == 0
    _, stages, _, one_rank, *_ = cells(capsys.readouterr().out)
    assert (stages, one_rank[4]) == (["2 stages, with 1, 3 layers"], "384 B")


def test_the_example_has_a_stage_for_each_host():
    args = EngineArgs.from_config(Path(__file__).parents[2] / "configs/llama-70b-two-stages.yaml")
    assert bundle_sizes(ranks_of(args), args.pipeline_parallel_size, [8, 8]) == [8, 8]


def hosts(*slots):
    return [Machine(str(number), each) for number, each in enumerate(slots)]


def test_a_pipeline_shrinks_as_hosts_are_lost_and_grows_again():
    engine = started(hosts(1, 1, 1, 1), **TWO_BY_TWO)
    load(engine, tokens=400)
    for lost, shape in ((3, (2, 1)), (2, (2, 1)), (1, (1, 1))):
        engine.cut_off(engine.machines[lost])
        engine.run_for(20)
        assert (engine.serving[0].limits.stages, engine.serving[0].width) == shape
    engine.machines.append(Machine("4", 3))
    engine.run_until(lambda: len(nodes(engine)) == 4)
    engine.finish()
    assert engine.finished == 5


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("rate", [1, 0.1], ids=["always", "now and then"])
def test_the_host_that_is_wrong_is_named_in_any_stage_and_no_other(seed, stage, rate):
    engine = started(hosts(2, 2, 2), seed=seed, least_ranks=4, **TWO_BY_TWO)
    bad = engine.serving[0].machines[2 * stage]
    bad.error_rate = rate
    load(engine, tokens=200)
    engine.finish()
    assert (engine.finished, engine.avoided()) == (5, {bad.node: "wrong"})


@pytest.mark.parametrize("seed", range(4))
def test_a_stage_is_not_blamed_for_what_it_is_given_by_one_that_nothing_checks(seed):
    engine = started(2, seed=seed, least_ranks=2, pipeline_parallel_size=2)
    engine.cut_off(engine.machines[0])
    engine.machines.append(Machine("2", error_rate=1, errs_alike=True))
    load(engine)
    engine.run_for(30)
    assert engine.finished == 0 and engine.avoided().get("1") != "wrong"
    assert engine.status().mismatches


def test_a_group_with_other_stages_must_give_the_same_result():
    engine = started(2, pipeline_parallel_size=2)
    for machine in engine.machines:
        engine.cut_off(machine)
    engine.machines.append(Machine("2", error_rate=1, errs_alike=True))
    load(engine)
    engine.finish()
    assert isinstance(engine.error, RankMismatchError) and engine.finished == 0


def test_a_link_that_changes_bits_implicates_both_ends_and_no_request():
    engine = started(2, pipeline_parallel_size=2)
    load(engine, 1, tokens=100)
    for faults, codes in enumerate((["suspected", "suspected"], ["failing", "suspected"]), 1):
        engine.run_until(lambda: engine.serving)
        engine.serving[0].next_fault = "garble a link"
        engine.run_until(lambda faults=faults: restarts(engine) == faults)
        assert sorted(engine.avoided().values()) == codes
    engine.run_until(lambda: engine.serving)
    assert len(nodes(engine)) == 1
    engine.finish()
    assert (engine.finished, engine.status().mismatches) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "killed"),
    [
        (TWO_BY_TWO | {"arithmetic": 2}, None),
        ({"pipeline_parallel_size": 3, "pipeline_layers": [1, 1, 2]}, 1),
        ({"tensor_parallel_size": 2, "async_scheduling": False}, None),
    ],
    ids=["PP 2 by TP 2", "PP 3 with a killed stage", "TP 2 with one step in flight"],
)
def test_the_bits_are_those_of_one_rank(deep, settings, killed):
    usual = {"device": "cpu", "cpus_per_rank": 1, "arithmetic": settings.get("arithmetic")}
    with LLM(deep, **usual) as alone:
        expected = varied(alone.llm_engine)
    tight = {"max_model_len": 128, "max_num_batched_tokens": 48, "kv_cache_memory_bytes": "96K"}
    with LLM(deep, **usual | tight | settings) as llm:
        engine = llm.llm_engine
        ranks = engine.status().replicas[0].ranks
        midway = (lambda: os.kill(ranks[killed].pid, signal.SIGKILL)) if killed else lambda: None
        assert varied(engine, midway) == expected
        status = engine.status()
    assert len(ranks) == ranks_of(EngineArgs(**settings)) and status.preemptions
    assert status.replicas[0].restarts == bool(killed)
