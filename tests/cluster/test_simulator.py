"""Random storms of faults, and bugs that the simulator must find."""

import inspect
import sys
import textwrap
from collections import Counter

import pytest

from lockstep.cluster.fleet.disputes import Disputes
from lockstep.cluster.fleet.groups import Groups
from lockstep.cluster.fleet.recovery import Recovery
from lockstep.cluster.fleet.router import Router
from lockstep.cluster.fleet.suspects import Suspects
from tests.cluster.simulator.faults import CONSEQUENCES, FAULTS, simulate

SEEDS = range(50)


def test_a_sample_of_runs_meets_every_fault_and_keeps_every_promise():
    met, ended = Counter(), Counter()
    for seed in SEEDS:
        counts, endings = simulate(seed)
        met, ended = met + counts, ended + endings
    assert set(met) == {*FAULTS, *CONSEQUENCES}
    assert ended["blamed"] and ended["hosts_named"] and ended["gave_up"] < len(SEEDS) / 3
    assert ended["changed_device"] and ended["left_a_slow_replica"] and ended["behind_another_step"]


def test_a_run_replays_from_its_seed():
    assert simulate(3) == simulate(3) != simulate(4)


BUGS = {
    "a repeated update is delivered": (
        Router.deliver,
        "if repeated > 0 else",
        "if False else",
    ),
    "a lost replica's first request is forgotten": (
        Router.reclaim,
        "if not ticket.suspect:",
        "if not ticket.suspect and ticket is not tickets[0]:",
    ),
    "a request is blamed though it did not run alone": (
        Suspects.crashed,
        "len({ticket.name for ticket in step}) == 1",
        "True",
    ),
    "a freeze counts against requests": (
        Recovery._stopped,
        "crashed and not diagnosis.unreachable",
        "True",
    ),
    "a silent driver is waited for": (
        Recovery._check_deadlines,
        "now > replica.due",
        "False",
    ),
    "an error that reached every rank is laid on every host": (
        Disputes._judge,
        "self._source(votes)",
        "wrong",
    ),
    "a group that was only tried out is not stopped": (
        Groups.started,
        "if objection or rehearsal:",
        "if objection:",
    ),
    "a cleared suspect keeps its replica to itself": (
        Router.deliver,
        "elif ticket.strikes:",
        "elif False:",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug, monkeypatch):
    """The method is compiled again with one expression changed."""
    method, right, wrong = BUGS[bug]
    source, module, scope = inspect.getsource(method), sys.modules[method.__module__], {}
    assert source.count(right) == 1
    exec(textwrap.dedent(source.replace(right, wrong)), vars(module), scope)
    owner, name = method.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, owner), name, scope[name])
    with pytest.raises(AssertionError) as found:
        for seed in range(300):
            simulate(seed)
    assert found.value.__notes__[-1].endswith(f"--seed {seed}")
    monkeypatch.undo()
    simulate(seed)  # The bug is what failed it.
