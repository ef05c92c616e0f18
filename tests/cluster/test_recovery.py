"""Faults on a private Ray. The caller sees a pause, and the same bits."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from lockstep import LLM, ClusterError, RankMismatchError, SamplingParams
from tests.cluster.workload import Workload, undisturbed, varied

pytestmark = pytest.mark.slow

POISON = 271


@pytest.fixture(scope="module")
def sabotage(tmp_path_factory):
    orders = tmp_path_factory.mktemp("sabotage")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("sabotage")), prepend=os.pathsep)
        patch.setenv("SABOTAGE", str(orders))
        yield lambda pid, how: (orders / str(pid)).write_text(how)


@contextmanager
def opened(model, **settings):
    workload = Workload()
    workload.open(model=model, **settings)
    try:
        yield workload
    finally:
        workload.close()


@pytest.fixture(scope="module")
def expected(tiny):
    return undisturbed(tiny)


@pytest.fixture(scope="module")
def pair(tiny, sabotage):
    with opened(tiny, tensor_parallel_size=2, heartbeat_timeout=3, step_timeout=6) as workload:
        yield workload


@pytest.mark.parametrize(
    ("victim", "how", "cause"),
    [
        (0, signal.SIGKILL, "rank 0 on"),
        ("driver", signal.SIGKILL, "the driver on"),
        (1, signal.SIGSTOP, "rank 1 on"),
        (1, "flip a bit", "the ranks disagree at step"),
        (0, "raise", "MemoryError: as ordered"),
        (1, "hang", "did not finish step"),
        ("driver", "raise", "failed: MemoryError: as ordered"),
    ],
)
def test_a_fault_mid_generation(pair, expected, sabotage, caplog, capfd, victim, how, cause):
    [before] = pair.begin()["replicas"]
    pid = (before["driver"] if victim == "driver" else before["ranks"][victim])["pid"]
    sabotage(pid, how) if isinstance(how, str) else os.kill(pid, how)
    assert pair.finish() == expected
    assert pair.status()["replicas"][0]["restarts"] == before["restarts"] + 1
    assert cause in caplog.messages[0]
    assert ("in misbehave" in caplog.messages[0]) == (how == "raise")  # its traceback
    assert "Traceback" not in capfd.readouterr().err  # The other actors end quietly.
    if how == "flip a bit":
        [host] = pair.status()["avoided"]
        assert host["code"] == "wrong" and host["reason"].startswith("rank 1 computed step")


def test_two_steps_in_flight_with_a_grammar_and_drafts(pair, llm):
    assert varied(pair.engine) == varied(llm.llm_engine)


def test_a_frozen_driver_is_noticed_while_idle(pair, expected):
    pair.streams = {}
    os.kill(pair.until("serving")["driver"]["pid"], signal.SIGSTOP)
    pair.until("recovering")
    assert not pair.engine.status().healthy
    pair.begin()
    assert pair.finish() == expected


def test_a_request_that_kills_groups_fails_alone(pair, llm):
    params, engine, results = SamplingParams(seed=1, max_tokens=30), pair.engine, {}
    for name, prompt in {"before": [5], "poison": [5, POISON], "after": [6]}.items():
        engine.add_request(name, prompt, params)
    while engine.has_unfinished_requests():
        results |= {result.request_id: result for result in engine.step()}
    assert results["poison"].error_code == "crashed_ranks"
    assert "while running alone" in results["poison"].error
    assert pair.until("serving")["driver"]["address"] not in results["poison"].error
    for name in ("before", "after"):
        assert (
            results[name].outputs == llm.generate(results[name].prompt_token_ids, params)[0].outputs
        )


def test_ray_is_started_again_when_its_raylet_dies_and_when_it_is_slow_to_start(
    pair, expected, sabotage, caplog
):
    rank = psutil.Process(pair.begin()["replicas"][0]["ranks"][0]["pid"])
    raylet = next(parent for parent in rank.parents() if parent.name() == "raylet")
    family = [raylet.parent(), *raylet.parent().children(recursive=True)]
    sabotage("ray", "time out")
    raylet.kill()
    with suppress(psutil.NoSuchProcess):
        rank.kill()
    assert pair.finish() == expected
    assert "timed out during startup" in caplog.text
    assert not [process for process in family if process.is_running()]


def test_another_replica_takes_over(tiny, expected):
    with opened(tiny, data_parallel_size=2) as workload:
        replicas = workload.begin()["replicas"]
        assert sorted(replica["requests"] for replica in replicas) == [2, 3]
        os.kill(replicas[0]["ranks"][0]["pid"], signal.SIGKILL)
        workload.until("recovering")
        assert workload.engine.status().healthy
        assert workload.finish() == expected
        assert workload.until("serving")["restarts"] == 1


def test_without_restarts_a_disagreement_raises(tiny, sabotage):
    with opened(tiny, tensor_parallel_size=4, max_restarts=0) as workload:
        params = SamplingParams(temperature=0.1, top_p=0.95, max_tokens=400, ignore_eos=True)
        engine, outputs = workload.engine, []
        engine.add_request("fine", "Hello", params)
        while engine.has_unfinished_requests():
            outputs += engine.step()
        assert len(outputs[-1].outputs[0].token_ids) == 400

        ranks = engine.status().replicas[0].ranks
        sabotage(ranks[2].pid, "flip a bit")
        engine.add_request("spoilt", "Hello", params)
        with pytest.raises(RankMismatchError) as raised:
            while True:
                assert engine.step() == []
    error = raised.value
    assert (error.request, error.step) == ("spoilt", len(outputs))
    assert [rank.digest == error.ranks[0].digest for rank in error.ranks] == [
        True,
        True,
        False,
        True,
    ]
    assert f"rank 2 on {ranks[2]} has token {error.ranks[2].token} and digest" in str(error)


def test_what_a_rank_prints_and_raises_at_start_reaches_the_user(
    tiny, sabotage, monkeypatch, capfd
):
    monkeypatch.setenv("SABOTAGE_START", "raise")
    with pytest.raises(ClusterError, match="KeyError: 'as ordered'") as raised:
        LLM(tiny, device="cpu", distributed_executor_backend="ray")
    assert "in bad_start" in raised.value.__notes__[0]
    printed = capfd.readouterr().err
    assert "from a native library\nfrom a logger\n" in printed
    assert ":actor_name:" not in printed and ":task_name:" not in printed


def test_ranks_that_never_connect_have_a_deadline(tiny, sabotage, monkeypatch):
    monkeypatch.setenv("SABOTAGE_START", "hang")
    words = r"ranks on .*127.0.0.1.* rendezvous_timeout \(1 s\).*network_interface.*NCCL_DEBUG"
    with pytest.raises(ClusterError, match=words):
        LLM(tiny, device="cpu", tensor_parallel_size=2, rendezvous_timeout=1)
