"""What each kind of fault leads to, on the simulator. Its clients check every token as it comes."""

import pytest

from lockstep import NoCapacityError, RankLostError, RankMismatchError
from lockstep.cluster.fleet import events
from lockstep.scheduler.limits import Limits
from tests.cluster.simulator import model
from tests.cluster.simulator.cluster import Machine
from tests.cluster.simulator.engine import Engine


def started(machines, **options):
    engine = Engine(machines, **options)
    engine.run_until(lambda: all(r.state == "serving" for r in engine.status().replicas))
    return engine


def nodes(engine, replica=0):
    return sorted(rank.node for rank in engine.status().replicas[replica].ranks)


def restarts(engine):
    return sum(replica.restarts for replica in engine.status().replicas)


def load(engine, requests=5, tokens=10):
    for number in range(requests):
        engine.submit([number % model.TOKENS, 1, 2], tokens)


def crash_next_step(engine):
    before = restarts(engine)
    engine.run_until(lambda: engine.serving)
    engine.serving[0].next_fault = "raise"
    engine.run_until(lambda: restarts(engine) > before)


def test_a_drivers_exception_is_noticed_at_once():
    engine = started(1)
    load(engine)
    engine.serving[0].next_fault, when = "driver raises", engine.now
    engine.run_until(lambda: not engine.status().healthy)
    assert engine.now - when < 1 and "MemoryError: as ordered" in engine.log[0]
    engine.finish()
    assert engine.finished == 5


@pytest.mark.parametrize("fault", ["hang", "lose a report", "large step", "repeat a report"])
def test_a_driver_that_falls_silent_is_replaced_unless_it_said_why(fault):
    engine = started(1)
    load(engine, tokens=1)
    if fault == "hang":
        engine.serving[0].hang_driver()
    else:
        engine.serving[0].next_fault = fault
    engine.finish(30)
    assert (engine.finished, restarts(engine)) == (5, fault in ("hang", "lose a report"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rate", [1, 0.1], ids=["always", "now and then"])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_host_that_computes_wrongly_is_named_and_avoided(seed, rate, from_the_start):
    engine = Engine(2, seed, least_ranks=2, tensor_parallel_size=2)
    engine.run_until(lambda: from_the_start or engine.serving)
    bad = engine.machines[seed % 2]
    bad.error_rate, bad.errs_alike = rate, True
    engine.machines.append(Machine("2"))
    load(engine, tokens=200)
    engine.finish()
    assert (engine.finished, engine.avoided()) == (5, {bad.node: "wrong"})
    assert sum(f"the host {bad.host} is faulty" in line for line in engine.log) == 1

    starts = bad.starts
    for _ in range(5):
        load(engine)
        crash_next_step(engine)
        engine.finish()
    assert bad.starts == starts and bad.node not in nodes(engine)


def test_a_readmitted_host_is_used_again():
    engine = started(2, tensor_parallel_size=2)
    engine.machines[0].error_rate = 1
    load(engine)
    engine.finish()
    engine.run_for(100)
    assert (nodes(engine), engine.avoided()) == (["1"], {"0": "wrong"})
    engine.machines[0].error_rate = 0
    engine.handle(events.Readmitted("0"))
    engine.run_until(lambda: len(nodes(engine)) == 2, 20)
    assert engine.avoided() == {}


@pytest.mark.parametrize("seed", range(4))
def test_an_error_that_reaches_every_rank_never_convicts_the_sound_host(seed):
    engine = started(3, seed=seed, least_ranks=2, tensor_parallel_size=2)
    bad = engine.serving[0].machines[seed % 2]
    bad.error_rate, bad.errors_spread = 1, True
    load(engine)
    engine.finish()
    avoided = engine.avoided()
    assert engine.finished == 5 and bad.node not in nodes(engine)
    assert avoided == {bad.node: "wrong"} or (
        bad.node in avoided and list(avoided.values()) == ["suspected"] * 2
    )


@pytest.mark.parametrize("least_ranks", [1, 2])
def test_with_no_third_host_to_ask_the_engine_gives_up_and_blames_no_request(least_ranks):
    engine = Engine(2, least_ranks=least_ranks, tensor_parallel_size=2)
    engine.machines[1].error_rate, engine.machines[1].errs_alike = 1, True
    load(engine)
    engine.finish()
    assert isinstance(engine.error, RankMismatchError)
    assert (engine.finished, engine.failed) == (0, [])


@pytest.mark.parametrize("can_join", [False, True])
def test_the_only_host_serves_on_after_a_passing_error(can_join):
    engine = started([only := Machine("0", 4)], can_join=can_join, tensor_parallel_size=2)
    only.error_rate = 1
    load(engine)
    engine.run_until(lambda: only.errors)
    only.error_rate = 0
    engine.finish()
    assert (engine.finished, nodes(engine), engine.avoided()) == (5, ["0", "0"], {"0": "wrong"})


def test_a_host_that_is_wrong_by_itself_fails_the_check_that_others_agreed_on():
    engine = started(2, tensor_parallel_size=2)
    engine.machines.append(Machine("2", error_rate=1, errs_alike=True))
    for machine in engine.machines[:2]:
        engine.cut_off(machine)
    load(engine)
    engine.finish(1000)
    assert isinstance(engine.error, NoCapacityError) and engine.finished == 0
    assert "2 (10.0.0.2) is avoided: rank 0 computed the check at start" in str(engine.error)


def steps_for_200_requests(kills):
    engine = started(1, limits=Limits(9999, 4, 256, 2048))
    load(engine, 200, tokens=60)
    for _ in range(kills):
        crash_next_step(engine)
    engine.finish()
    assert engine.finished == 200
    return len(engine.batches)


def test_batching_resumes_after_two_kills_in_a_row():
    assert steps_for_200_requests(2) <= steps_for_200_requests(0) + 6


@pytest.mark.parametrize("poison", model.POISONS)
@pytest.mark.parametrize("place", [0, 77, 199])
def test_a_request_that_crashes_its_ranks_is_found_by_bisection(poison, place):
    engine = started(1, limits=Limits(9999, 4, 256, 2048), max_restarts=2)
    load(engine, place, tokens=3)
    name = engine.submit([1, poison], samples=4)
    load(engine, 199 - place, tokens=3)
    engine.finish()
    assert (engine.failed, engine.finished) == ([name] * 4, 199)
    assert restarts(engine) <= 2 + 8 + 2


@pytest.mark.parametrize("rank", [0, 1])
def test_a_host_that_crashes_in_every_step_gets_no_request_blamed(rank):
    engine = started(3, tensor_parallel_size=2)
    engine.serving[0].machines[rank].crashes = True
    load(engine, 20)
    engine.finish()
    assert engine.finished == 20


def test_many_requests_that_crash_their_ranks_do_not_use_up_max_restarts():
    engine = started(3, data_parallel_size=3, max_restarts=3, limits=Limits(99, 4, 1, 64))
    names = [engine.submit([model.CRASH]) for _ in range(20)]
    engine.finish()
    assert not engine.error and sorted(engine.failed) == sorted(names)


def test_the_other_replica_serves_while_suspects_are_tried():
    engine = started(2, data_parallel_size=2)
    load(engine, 16, tokens=400)
    engine.submit([model.CRASH])
    engine.run_until(lambda: restarts(engine) >= 2 and engine.status().healthy)
    before = [replica.restarts for replica in engine.status().replicas]
    engine.run_until(lambda: engine.failed)
    after = [replica.restarts for replica in engine.status().replicas]
    assert sum(now > then for now, then in zip(after, before, strict=True)) == 1


@pytest.mark.parametrize("allowed", [0, 1, 4])
def test_max_restarts_ends_faults_in_a_row(allowed):
    engine = started(1, max_restarts=allowed)
    load(engine)
    while not engine.error:
        engine.serving[0].lose_rank(died=False)
        before = restarts(engine)
        engine.run_until(lambda before=before: restarts(engine) > before and engine.serving)
    assert isinstance(engine.error, RankLostError) and restarts(engine) == allowed


@pytest.mark.parametrize(("code", "most_starts"), [("unfit", 1), ("refused", 7), ("lost", 8)])
def test_a_host_on_which_starts_fail_is_avoided(code, most_starts):
    engine = started(2, tensor_parallel_size=2)
    bad = engine.machines[0]
    bad.start_code, bad.starts = code, 0
    load(engine)
    crash_next_step(engine)
    engine.finish(30)
    assert engine.avoided() == {"0": "unfit" if code == "unfit" else "failing"}
    engine.run_for(1000)
    assert nodes(engine) == ["1"] and bad.starts <= most_starts


def test_an_unfit_host_ends_the_engine_at_once_if_no_other_can_come():
    engine = started(1, can_join=False)
    engine.machines[0].start_code = "unfit"
    load(engine)
    crash_next_step(engine)
    engine.finish(10)
    assert "unfit on 0 (10.0.0.0)" in str(engine.error)


def shrunk():
    engine = started(2, tensor_parallel_size=2)
    engine.cut_off(engine.machines[1])
    engine.run_until(lambda: nodes(engine) == ["0"])
    return engine


@pytest.mark.parametrize(
    "fault", [{"start_code": "lost"}, {"start_code": "no_model"}, {"error_rate": 1}]
)
def test_a_working_group_is_untouched_by_a_new_host_that_fails(fault):
    engine = shrunk()
    group = engine.serving[0]
    engine.machines.append(bad := Machine("2", **fault))
    load(engine, tokens=400)
    engine.finish()
    assert bad.starts and engine.serving[0] is group and engine.finished == 5


def test_a_regrowth_that_fails_only_at_full_size_falls_back_and_is_tried_ever_less():
    engine = shrunk()
    engine.machines.append(Machine("2", fails_in_company=True))
    load(engine, tokens=400)
    serving = 0
    for _ in range(1000):
        engine.run_for(1)
        serving += engine.status().healthy
    assert engine.finished == 5 and serving > 900
    assert 3 < sum("regrouping" in line for line in engine.log) <= 8  # in 1,000 s


def test_with_room_beside_it_a_group_serves_until_its_successor_has_started():
    engine = shrunk()
    engine.machines.append(Machine("2", slots=2))
    load(engine, tokens=100)
    when = engine.now
    engine.run_until(lambda: not engine.serving)
    stopped = engine.now
    engine.run_until(lambda: engine.serving)
    assert nodes(engine) == ["2", "2"] and engine.now - stopped < 1 < stopped - when
    engine.finish()
    assert engine.finished == 5


def mixed(machines, gpu=(), cpu=(), **options):
    """Replica 0 is on GPUs, and ten times as quick as replica 1."""
    replicas = [{"device": "cuda", "step_seconds": 0.05, **dict(gpu)}, dict(cpu)]
    return started(
        [Machine(str(n), devices=devices) for n, devices in enumerate(machines)],
        replicas=replicas,
        **options,
    )


def requests(engine):
    return [replica.requests for replica in engine.status().replicas]


def test_requests_fail_over_to_the_cpu_and_return_when_a_gpu_does():
    engine = mixed([["cuda"], ["cpu"], ["cpu"]])
    load(engine, tokens=300)
    assert requests(engine) == [5, 0]
    engine.cut_off(engine.machines[0])
    engine.run_for(30)
    assert requests(engine) == [0, 5] and nodes(engine) == []  # It takes no CPU host.
    engine.machines.append(Machine("3", devices=["cuda"]))
    engine.run_until(lambda: requests(engine) == [5, 0])
    engine.finish(20)
    assert (engine.finished, nodes(engine), restarts(engine)) == (5, ["3"], 1)


def test_a_large_step_keeps_its_allowance_though_its_requests_have_left():
    engine = started(1)
    engine.serving[0].next_fault = "large step"
    load(engine, 1)
    engine.run_for(1)
    engine.abort(*engine.clients)
    load(engine, 1)
    engine.finish()
    assert (engine.finished, restarts(engine)) == (1, 0)


def test_a_host_whose_gpu_is_unfit_goes_on_serving_on_its_cpus():
    engine = mixed([["cuda", "cpu"]], can_join=False)
    engine.machines[0].start_code, engine.machines[0].failing_devices = "unfit", ["cuda"]
    load(engine, tokens=100)
    crash_next_step(engine)
    engine.run_until(engine.avoided)
    engine.serving[1].lose_rank(died=False)
    engine.finish()
    assert (engine.finished, nodes(engine, 0), nodes(engine, 1)) == (5, [], ["0"])


def test_a_dispute_is_heard_on_its_own_device_and_a_wrong_host_is_avoided_on_all():
    hosts = [["cuda", "cpu"], ["cuda"], ["cuda"], ["cpu"]]
    engine = mixed(hosts, {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2}, seed=1)
    assert "0" in nodes(engine, 0)
    engine.machines[0].error_rate = 1
    load(engine, tokens=300)
    engine.finish()
    assert (engine.finished, engine.avoided()) == (5, {"0": "wrong"})
    assert (nodes(engine, 0), nodes(engine, 1)) == (["1", "2"], ["3"])


def test_a_disputed_chunk_is_not_given_to_a_replica_whose_steps_are_too_small_for_it():
    replicas = [{"tensor_parallel_size": 2, "least_ranks": 2}, {"limits": Limits(99, 4, 2, 6)}]
    engine = started(3, replicas=replicas)
    bad, lone = engine.serving[0].machines[0], engine.serving[1]
    engine.submit([1] * 20)
    bad.error_rate = 1
    engine.run_until(lambda: restarts(engine))
    for machine in engine.machines:  # So the dispute stays open.
        machine.fails_in_company = True
    lone.lose_rank(died=False)
    engine.finish()
    assert engine.finished == 1 and engine.serving[1] is not lone


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_replica_that_loads_an_update_wrongly_never_serves_it(replicas):
    engine = Engine(replicas, data_parallel_size=replicas)
    engine.run_until(lambda: len(engine.serving) == replicas)
    engine.serving[0].misloads = True
    engine.update_weights()
    engine.submit([1, 2, 3], samples=9)
    engine.finish()
    restarts = [replica.restarts for replica in engine.status().replicas]
    assert engine.finished == 9 and restarts == {2: [1, 1], 3: [1, 0, 0]}[replicas]
