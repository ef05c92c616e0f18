"""The edge around recovery, with no Ray running."""

import pickle
import select
import socket

import pytest
import zmq
from ray.exceptions import RayTaskError

from lockstep.cluster.errors import RankAnswer
from lockstep.cluster.model import find_model
from lockstep.cluster.on_ray.actor_group import ActorGroup
from lockstep.cluster.on_ray.supervisor import OnRay
from lockstep.cluster.replica.blueprint import Endpoint, Host, Profile
from lockstep.cluster.replica.launch import Diagnosis, Launched, StartFailure
from lockstep.cluster.replica.sockets import Listener
from lockstep.cluster.settings import Settings
from lockstep.scheduler.scheduler import Limits
from lockstep.workers.loading.identity import Identity
from lockstep.workers.model.spec import ModelError, UnfitError
from lockstep.workers.startup.sizing import DoesNotFitError

HOST = Host("node", "here", "127.0.0.1", 1, 1, "0")


class Launcher:
    """Each start gives the next endpoint."""

    hosts_can_join = False

    def __init__(self, *endpoints):
        self.endpoints = list(endpoints)

    def start(self, blueprint, order):
        if not self.endpoints:
            return StartFailure("no_room", "no room")
        profile = Profile(Identity(1, "cpu", "c", "w"), Limits(99, 64, 8, 99), [])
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
