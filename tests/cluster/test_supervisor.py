"""The edge around recovery, with no Ray running."""

import pickle
import select
import socket

import pytest
import zmq
from msgspec.structs import replace
from ray.exceptions import RayTaskError

from lockstep.cluster.errors import ClusterError, HostRefusedError, RankAnswer, RankLostError
from lockstep.cluster.model import find_model
from lockstep.cluster.on_ray.actor_group import ActorGroup
from lockstep.cluster.on_ray.first_groups import pin
from lockstep.cluster.on_ray.supervisor import OnRay
from lockstep.cluster.replica.blueprint import Blueprint, Endpoint, Host, Profile
from lockstep.cluster.replica.launch import Diagnosis, Launched, StartFailure
from lockstep.cluster.replica.sockets import Listener
from lockstep.cluster.settings import Settings
from lockstep.scheduler.limits import Limits
from lockstep.workers.loading.identity import Identity
from lockstep.workers.model.spec import ModelError, UnfitError
from lockstep.workers.startup.sizing import DoesNotFitError
from lockstep.workers.worker import WorkerSetup

HOST = Host("node", "here", "127.0.0.1", 1, 1, "0")
IDENTITY = Identity(1, "cpu", "c", "w")


class Launcher:
    """Each start gives the next endpoint."""

    hosts_can_join = False

    def __init__(self, *endpoints):
        self.endpoints = list(endpoints)

    def start(self, blueprint, order):
        if not self.endpoints:
            return StartFailure("no_room", "no room")
        profile = Profile(IDENTITY, Limits(99, 64, 8, 99), [])
        answers = [[RankAnswer(0, str(HOST), 1, "digest")]]
        return Launched(
            str(len(self.endpoints)), self.endpoints.pop(0), profile, HOST, [HOST], answers
        )

    def stop(self, group, diagnose):
        return Diagnosis()

    def publish(self, status):
        return []

    def close(self):
        pass


def test_polls_return_while_a_new_driver_does_not_answer(tiny):
    settings, driver = Settings(model=str(tiny)), Listener(zmq.ROUTER, None)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        silent = Endpoint(f"tcp://127.0.0.1:{mute.getsockname()[1]}")
        deployment = OnRay(settings, find_model(settings), "cpu", Launcher(driver.endpoint, silent))
        deployment.wait_until_ready()
        driver.remove_folder()
        driver.socket.close()
        while not select.select([mute], [], [], 0)[0]:
            deployment.poll(0.05)
        with mute.accept()[0] as caller:
            assert deployment.poll(0.05) == [] and not deployment.status().healthy
            caller.recv(4096)  # ZMQ's greeting
            assert not select.select([caller], [], [], 0)[0]  # The engine has not yet hung up.
    deployment.close()


def test_without_restarts_a_lost_driver_raises_and_goes_on_raising(tiny):
    settings, driver = Settings(model=str(tiny), max_restarts=0), Listener(zmq.ROUTER, None)
    deployment = OnRay(settings, find_model(settings), "cpu", Launcher(driver.endpoint))
    deployment.wait_until_ready()
    driver.remove_folder()
    driver.socket.close()
    for _ in range(2):
        with pytest.raises(RankLostError, match="the driver on here"):
            while True:
                deployment.poll(0.05)
    deployment.close()


def test_a_mixed_deployment_has_arithmetic_2_and_names_the_entry_that_cannot_start(tiny):
    settings = Settings(model=str(tiny), replicas=[{"device": "cpu", "count": 2}, {}])
    deployment = OnRay(settings, find_model(settings), "cuda", Launcher())
    setups = [(each.setup.device, each.setup.arithmetic) for each in deployment.blueprints]
    assert setups == [("cpu", 2), ("cpu", 2), ("cuda", 2)]
    with pytest.raises(ClusterError, match=r"replicas\[(0\] \(cpu|1\] \(cuda)\) cannot start: no"):
        deployment.wait_until_ready()
    deployment.close()


def pinned(blocks, identities=(IDENTITY, IDENTITY)):
    kinds = [Settings(device="cuda"), Settings(device="cpu")]
    blueprints = [Blueprint(kinds, at, WorkerSetup(None, None, 1000)) for at in range(2)]
    profiles = map(Profile, identities, [Limits(n, 64, 8, 99) for n in blocks], [[], []])
    return pin(blueprints, [Launched("", None, each, HOST, [HOST]) for each in profiles])


@pytest.mark.parametrize(("blocks", "least"), [((99, 5), 5), ((99, 20), 16)])
def test_the_smallest_cache_limits_requests_and_later_groups_must_hold_them(caplog, blocks, least):
    profile, blueprints = pinned(blocks)
    assert profile.limits.pages == blocks[1]
    assert [(-(-b.setup.least_room[0] // 64), b.pinned) for b in blueprints] == [
        (least, IDENTITY)
    ] * 2
    warning = "replica 1 (cpu) has the smallest KV cache, so it limits every request to 320 tokens"
    assert caplog.messages == [warning] * (least == 5)


@pytest.mark.parametrize("field", Identity.__struct_fields__)
def test_replicas_that_would_give_other_bits_are_refused(field):
    words = rf"replica 1 \(cpu\) on here .* its {field.replace('_', ' ')} is x, and replica 0"
    with pytest.raises(HostRefusedError, match=words):
        pinned((9, 9), [IDENTITY, replace(IDENTITY, **{field: "x"})])


def peers_failure():
    error = UnfitError("another rank failed")
    error.by_peer = True
    return error


@pytest.mark.parametrize(
    ("cause", "code"),
    [
        (UnfitError("its known answer is wrong"), "unfit"),
        (peers_failure(), "failed"),
        (DoesNotFitError("too large"), "too_small"),
        (ModelError("no such folder"), "no_model"),
        (RuntimeError("its known answer is wrong"), "failed"),
    ],
)
def test_a_failed_start_gets_its_code_from_the_exceptions_type(cause, code):
    error = RayTaskError("load", "a traceback", pickle.loads(pickle.dumps(cause)))
    failure = ActorGroup(None)._explain(error.as_instanceof_cause(), {"node": "here"}).failure
    assert (failure.code, failure.hosts) == (code, {"node": "here"})
    assert str(cause) in failure.message
