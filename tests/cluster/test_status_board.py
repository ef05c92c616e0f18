from unittest import mock

from ray.exceptions import GetTimeoutError, RayActorError

from lockstep.cluster.on_ray import status_board


def test_a_deployment_that_does_not_answer_is_named_and_one_that_ends_is_not(caplog):
    with mock.patch.object(status_board, "ray") as ray:
        ray.util.list_named_actors.return_value = [
            {"name": name, "namespace": "lockstep"} for name in ("busy", "ending")
        ]
        ray.get.side_effect = GetTimeoutError(), RayActorError()
        assert status_board.deployments() == {}
    assert caplog.messages == ["the deployment busy gave no status within 10 s"]
