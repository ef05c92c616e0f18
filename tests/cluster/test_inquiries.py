"""The search for the host behind an audit's mismatch, on the simulated cluster."""

import pytest

from lockstep.api.cli.status import print_status
from lockstep.cluster.fleet import events
from lockstep.cluster.replica.recompute import recompute
from lockstep.cluster.replica.wire import Check
from lockstep.scheduler.messages import AUDITS, Admission, Chunk, Request, Sampling
from tests.cluster.simulator import model
from tests.cluster.simulator.cluster import Group, Machine
from tests.cluster.simulator.engine import Engine

PROMPT = [1, 2, 3, 1, 2, 3, 1]
CHECK = Check(Admission(0, PROMPT, 7, Sampling(0, 1, model.TOKENS)), Chunk(0, 6, 1, 1, []), True)


def started(hosts, slots=2, **settings):
    machines = [Machine(str(number), slots) for number in range(hosts)]
    engine = Engine(machines, **{"data_parallel_size": 2, "tensor_parallel_size": 2} | settings)
    engine.run_until(lambda: len(engine.serving) == len(engine.kinds))
    return engine


def mismatch(engine, wrong, lasting=None, monkeypatch=None):
    """Replica 0 answered, and the last audited. A `lasting` fault is in this prompt alone."""
    groups = engine.serving[0], engine.serving[len(engine.serving) - 1]
    limits = groups[0].limits
    right = recompute(CHECK, model.Ranks(limits, "cpu").run, limits)
    scores = [(model.spoilt(right, 1) if nth == wrong else right).scores[0] for nth in range(2)]
    if lasting:
        sound = Group.replies

        def replies(group, reply):
            if lasting in group.machines and reply.outcomes == [right]:
                reply.outcomes = [model.Outcome([scores[wrong]])]
            return sound(group, reply)

        monkeypatch.setattr(Group, "replies", replies)
    witnesses = [(group.id, score) for group, score in zip(groups, scores, strict=True)]
    engine.handle(events.Audited(CHECK, "token 0", witnesses))
    engine.submit([1, 2, 3], 50)
    engine.run_for(120)
    assert not engine.clients and not engine.error


@pytest.mark.parametrize("wrong", [0, 1])
@pytest.mark.parametrize("hosts", [2, 3])
def test_a_passing_fault_is_laid_on_its_host(wrong, hosts, capsys):
    engine = started(hosts)
    culprit = engine.serving[wrong].machines[0].node
    mismatch(engine, wrong)
    assert engine.avoided() == {culprit: "wrong"}
    assert all(m.node != culprit for group in engine.serving.values() for m in group.machines)
    print_status("name", engine.status())
    shown = capsys.readouterr().out
    assert "wrong: an audit differs on token 0" in shown
    assert "replica 0 regrouped (" in shown and "an audit has found a mismatch" in shown


@pytest.mark.parametrize("wrong", [0, 1])
def test_a_third_host_settles_a_lasting_fault(wrong, monkeypatch):
    engine = started(3)
    mismatch(engine, wrong, culprit := engine.serving[wrong].machines[0], monkeypatch)
    assert engine.avoided() == {culprit.node: "wrong"}


def test_without_a_third_both_stay_suspected_and_serve(monkeypatch):
    engine = started(2)
    mismatch(engine, 0, engine.serving[0].machines[0], monkeypatch)
    assert engine.avoided() == {"0": "suspected", "1": "suspected"} and len(engine.serving) == 2
    regroupings = len(engine.status().recoveries)
    mismatch(engine, 0)
    assert len(engine.status().recoveries) == regroupings == 2
    engine.handle(events.Readmitted("0"))
    assert engine.avoided() == {}


def test_a_host_that_then_fails_the_tests_at_start_is_named():
    engine = started(2)
    (culprit := engine.serving[0].machines[0]).start_code = "refused"
    mismatch(engine, 0)
    assert engine.avoided() == {culprit.node: "wrong"}


def test_a_group_across_hosts_is_one_witness(monkeypatch):
    engine = started(6, slots=1)
    first, culprit = engine.serving[0].machines
    mismatch(engine, 0, culprit, monkeypatch)
    assert engine.avoided() == {first.node: "suspected", culprit.node: "suspected"}


def test_an_audit_goes_to_another_replica_however_slow():
    engine = started(
        2, data_parallel_size=1, replicas=[{"count": 1}, {"count": 1, "step_seconds": 2.0}]
    )
    for avoid in (0, 1):
        audit = Request(900 + avoid, PROMPT, CHECK.admission.sampling, claim=[1], group=AUDITS)
        engine.router.submit(audit, "audit", avoid)
        assert [index for index, _ in engine.router.commands()] == [1 - avoid]
