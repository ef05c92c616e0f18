"""Each launch file is valid, and agrees with the files that it points to."""

import json
import shlex
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config

from lockstep import EngineArgs
from lockstep.cluster.kinds import kinds_of

CONFIGS = Path(__file__).parents[2] / "configs"


def each(pattern):
    return pytest.mark.parametrize(
        "path", sorted(CONFIGS.glob(pattern)), ids=lambda path: path.name
    )


@each("*.yaml")
def test_deployments(path):
    args = EngineArgs.from_config(path)
    assert args.model and kinds_of(args)[0].device == ("cpu" if "SmolLM2" in args.model else "cuda")


@each("ray/[ao]*.yaml")
def test_cluster_launcher_files_meet_rays_schema(path):
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(config := prepare_config(yaml.safe_load(path.read_text())), schema)
    for role in ("head", "worker"):
        assert "RAY_AUTH_MODE=token" in config[f"{role}_start_ray_commands"][-1]
    if config["provider"]["type"] == "aws":
        assert all("ImageId" in t["node_config"] for t in config["available_node_types"].values())


@each("kuberay/*.yaml")
def test_kuberay_files_have_the_gpus_and_ports_that_their_commands_need(path):
    first, *services = yaml.safe_load_all(path.read_text())
    cluster = first["spec"].get("rayClusterSpec", first["spec"])
    assert (first["apiVersion"], cluster["authOptions"]) == ("ray.io/v1", {"mode": "token"})
    last = cluster["headGroupSpec"]["template"]["spec"]["containers"][-1]
    command = last.get("command") or shlex.split(first["spec"]["entrypoint"])
    args = EngineArgs.from_config(CONFIGS / Path(command[command.index("--config") + 1]).name)
    [group] = cluster["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert args.device == "cuda"
    assert gpus * group["replicas"] == args.tensor_parallel_size * args.data_parallel_size

    assert len(services) == (first["kind"] == "RayCluster")
    for service in services:
        assert service["spec"]["selector"]["ray.io/cluster"] == first["metadata"]["name"]
        assert service["spec"]["ports"][0]["targetPort"] == last["ports"][0]["name"]
        probes = [last[f"{kind}Probe"]["httpGet"]["path"] for kind in ("liveness", "readiness")]
        assert probes == ["/live", "/health"]
