import tempfile
from pathlib import Path
from unittest import mock

import pytest
from ray.exceptions import GetTimeoutError, RayActorError

from lockstep.cluster.on_ray import status_board
from tests.cluster import hosts

# Ray picks a host at random for each, so there are several.
BOARDS = """
import ray
from lockstep.cluster.on_ray.status_board import StatusBoard

ray.init("auto")
boards = [StatusBoard() for _ in range(5)]
ray.get([board._actor.get.remote() for board in boards], timeout=90)
assert [node["Alive"] for node in ray.nodes()] == [True, True]
"""


def test_a_deployment_that_does_not_answer_is_named_and_one_that_ends_is_not(caplog):
    with mock.patch.object(status_board, "ray") as ray:
        ray.util.list_named_actors.return_value = [
            {"name": name, "namespace": "lockstep"} for name in ("busy", "ending")
        ]
        ray.get.side_effect = GetTimeoutError(), RayActorError()
        assert status_board.deployments() == {}
    assert caplog.messages == ["the deployment busy gave no status within 10 s"]


@pytest.mark.slow
@pytest.mark.skipif(bool(hosts.why_not()), reason=str(hosts.why_not()))
def test_a_board_starts_before_ray_has_noticed_that_a_host_is_lost():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        cluster = hosts.Cluster(folder, hosts.make_environment(folder / "venv", as_here=True))
        cluster.environment["RAY_health_check_failure_threshold"] = "1000000"  # It never will.
        try:
            cluster.add("head", 0)
            cluster.add("b")
            cluster.lose("b")
            code, output = cluster.run("python", "-c", BOARDS)
        finally:
            cluster.end()
    assert code == 0, output
