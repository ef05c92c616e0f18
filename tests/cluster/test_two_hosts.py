"""A real Ray cluster: a head with no CPUs and two hosts, with Lockstep installed from its wheel.

The tests share the cluster, and the last ones take it apart.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster import hosts
from tests.cluster.hosts import REPOSITORY, eventually
from tests.cluster.workload import undisturbed
from tests.training.weights import nudged, saved

SUBMIT = ["ray", "job", "submit", "--address", "http://127.0.0.1:8265"]
EXAMPLE = ["python", "scripts/example_job.py", "--config", "configs/cpu-cluster.yaml"]
ONE_RANK_A_HOST = {"tensor_parallel_size": 2, "cpus_per_rank": 2, "heartbeat_timeout": 4}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(hosts.why_not()), reason=str(hosts.why_not())),
]


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for part in ("scripts", "configs"):
            shutil.copytree(REPOSITORY / part, folder / "job" / part)
        build = [
            "pip",
            "wheel",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            "-w",
            folder / "job/wheels",
        ]
        subprocess.check_call([sys.executable, "-m", *build, REPOSITORY])
        [wheel] = (folder / "job/wheels").iterdir()
        cluster = hosts.Cluster(folder, hosts.make_environment(folder / "venv", wheel))
        try:
            cluster.add("head", 0)
            cluster.add("b", resources={"large": 2})
            cluster.add("c")
            yield cluster
        finally:
            cluster.end()


@pytest.fixture(scope="module")
def program(cluster):
    program = hosts.RemoteWorkload(cluster)
    with program.process:
        yield program
        program.process.kill()


@pytest.fixture(scope="module")
def example_hash():
    output = subprocess.check_output(
        [sys.executable, *EXAMPLE[1:], "-tp", "1"], cwd=REPOSITORY, text=True
    )
    assert "(in process)" in output
    return re.search("fingerprint: .*\nhash: .*", output)[0]


def submit(cluster, *command, options=()):
    return cluster.run(*SUBMIT, "--working-dir", "job", *options, "--", *command)


def status(cluster):
    code, output = cluster.run("lockstep", "status", "--json")
    assert code == 0, output
    return list(json.loads(output.splitlines()[-1]).values())


def ranks_of(replica):
    return sorted(rank["name"] for rank in replica["ranks"])


def test_the_package_is_the_installed_one_and_a_token_is_needed(cluster):
    where = cluster.run("python", "-c", "import lockstep.workers.worker as w; print(w.__file__)")
    assert where[1].startswith(str(cluster.venv))
    code, output = cluster.run("env", "RAY_AUTH_TOKEN=wrong", *SUBMIT, "--", "true")
    assert code != 0 and "uthentication" in output


@pytest.mark.parametrize(("stages", "ranks"), [(2, 2), (1, 3)])
def test_a_job_gives_the_hash_of_one_rank_in_process(cluster, example_hash, stages, ranks):
    code, log = submit(cluster, *EXAMPLE, "-pp", stages, "-tp", ranks)
    assert code == 0, log
    assert example_hash in log
    placed = re.findall(r"(\w+) \(10\.77", re.search("ranks: .*", log)[0])
    assert len(placed) == stages * ranks and set(placed) == {"b", "c"}
    assert stages == 1 or placed[::2] == placed[1::2]  # Each stage has one host.


def test_a_placement_that_cannot_be_met_fails_the_job(cluster, tiny):
    command = ["lockstep", "generate", "hi", "--model", tiny, "-tp", 5, "--placement-timeout", 8]
    code, log = submit(cluster, *command)
    assert code == 1
    assert "waiting up to 8 s for room for 5 ranks of 1 CPU each" in log
    assert (
        "no room after 8 s for 5 ranks of 1 CPU each: the cluster has 3 usable hosts with 4 CPU"
        in log
    )
    assert "Traceback" not in log


def test_stopping_a_job_frees_every_actor(cluster, tiny):
    endless = ["lockstep", "generate", "hi", "--model", tiny, "--n", 9999, "--ignore-eos"]
    assert submit(cluster, *endless, options=["--no-wait", "--submission-id", "endless"])[0] == 0
    [replica] = eventually(lambda: status(cluster))[0]["replicas"]
    [rank] = replica["ranks"]
    table = cluster.run("lockstep", "status")[1]
    assert re.search(rf"0 +serving .*driver.*\n +rank 0 +{rank['name']} \S+ +{rank['pid']}", table)

    assert cluster.run("ray", "job", "stop", "--address", SUBMIT[-1], "endless")[0] == 0
    eventually(lambda: "Actor" not in cluster.run("ps", "-eo", "args", host=rank["name"])[1])
    assert status(cluster) == []


def test_replicas_that_differ_get_their_own_hosts_and_keep_their_kind(cluster, program, tiny):
    large = {"tensor_parallel_size": 2, "resources_per_rank": {"large": 1}}
    program.open(model=tiny, replicas=[{"kv_cache_memory_bytes": "64K"}, large])
    small, large = program.begin(tokens=150)["replicas"]
    assert (ranks_of(small), ranks_of(large)) == (["c"], ["b", "b"])
    cluster.run("kill", "-9", large["ranks"][1]["pid"], host="b")
    assert program.finish() == undisturbed(tiny, tokens=150)
    program.until(state="serving", replica=1, restarts=1)
    table = cluster.run("lockstep", "status")[1]
    assert re.search(
        r"\n0 +serving .* 0 +cpu +1 +1 +driver +c .*\n.*\n1 .* 1 +cpu +2 +1 +driver +b ", table
    )
    program.close()

    words = r"replicas\[1\] \(cuda H100\) cannot start: no room .* accelerator_type it has none"
    with pytest.raises(RuntimeError, match=words):
        gpus = {"device": "cuda", "accelerator_type": "H100", "placement_timeout": 1}
        program.open(model=tiny, replicas=[{}, gpus])


def test_hosts_that_differ_are_named(cluster, program, tiny, tmp_path):
    model, altered = (shutil.copytree(tiny, tmp_path / name) for name in ("model", "altered"))
    weights = bytearray((altered / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (altered / "model.safetensors").write_bytes(weights)

    cluster.hosts["c"].shell(f"mount --bind {altered} {model}")
    with pytest.raises(RuntimeError, match=r"other bits: its weights") as raised:
        program.open(model=model, **ONE_RANK_A_HOST)
    assert "b (10.77.0.2)" in str(raised.value) and "c (10.77.0.3)" in str(raised.value)

    cluster.hosts["c"].shell(f"mount -t tmpfs none {model}")
    with pytest.raises(
        RuntimeError, match=rf"on c \(10.77.0.3\): the model '{model}' has no model"
    ):
        program.open(model=model, **ONE_RANK_A_HOST)


def test_a_host_that_lacks_the_package_is_named_and_a_runtime_env_brings_it(
    cluster, program, tiny, example_hash
):
    cluster.add("f", 1, hosts.make_environment(cluster.folder / "bare"), {"bare": 1})
    try:
        with pytest.raises(RuntimeError, match=r"f \(10.77.0.6\) lacks the lockstep-serve package"):
            program.open(model=tiny, resources_per_rank={"bare": 1})
        environment = cluster.folder / "job/configs/ray/runtime-env.yaml"
        [wheel] = (cluster.folder / "job/wheels").iterdir()
        environment.write_text(re.sub(r"lockstep_serve\S*whl", wheel.name, environment.read_text()))
        there = ["-tp", 1, "--resources-per-rank", '{"bare": 1}']
        code, log = submit(cluster, *EXAMPLE, *there, options=["--runtime-env", environment])
        assert code == 0 and example_hash in log and "ranks: f (" in log, log
    finally:
        cluster.lose("f")


def test_a_host_that_flips_a_bit_in_every_step_is_named_avoided_and_readmitted(
    cluster, program, tiny
):
    sabotage = shutil.copytree(Path(__file__).with_name("sabotage"), cluster.folder / "sabotage")
    try:
        program.open(model=tiny, **ONE_RANK_A_HOST)
        cluster.add("e")
        sound, bad = program.begin(tokens=150)["replicas"][0]["ranks"]
        (sabotage / bad["name"]).touch()
        assert program.finish() == undisturbed(tiny, tokens=150)
        assert ranks_of(program.until(state="serving", ranks=2)) == sorted([sound["name"], "e"])
        named = f"{bad['name']} ({bad['address']})"
        assert f"the host {named} is faulty: rank" in program.log.read_text()
        eventually(lambda: f"avoids {named}, wrong: rank" in cluster.run("lockstep", "status")[1])

        code, output = cluster.run("lockstep", "readmit", sound["name"])
        assert code == 2 and f"the avoided hosts are: {named}" in output
        assert cluster.run("lockstep", "readmit", bad["address"])[0] == 0
        eventually(lambda: program.step() or not program.status()["avoided"])
        program.close()
    finally:
        shutil.rmtree(sabotage)
        cluster.lose("e")


def test_the_status_comes_back_when_its_actor_dies(cluster, program, tiny):
    program.open(model=tiny, **ONE_RANK_A_HOST)
    eventually(lambda: program.step() or status(cluster))
    kill = (
        "import ray; ray.init('auto', namespace='lockstep'); [name] = ray.util.list_named_actors();"
        "ray.wait([ray.get_actor(name).__ray_call__.remote(lambda _: __import__('os')._exit(1))])"
    )
    code, output = cluster.run("python", "-c", kill)
    assert code == 0, output
    assert not status(cluster)  # Nothing is published until the engine is polled.
    eventually(lambda: program.step() or status(cluster), 30)
    program.close()


def test_a_wrong_partial_sum_is_caught_by_an_audit_and_its_host_named(cluster, program, tiny):
    sabotage = shutil.copytree(Path(__file__).with_name("sabotage"), cluster.folder / "sabotage")
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2}
    try:
        program.open(model=tiny, audit_fraction=1, enforce_eager=True, **sizes)
        bad, sound = (replica["ranks"][1] for replica in program.status()["replicas"])
        (sabotage / f"{bad['name']}.{bad['pid']}").touch()
        program.begin(tokens=30)
        program.finish()
        named = f"{bad['name']} ({bad['address']})"
        finding = f"the host {named} is faulty: an audit differs"
        eventually(lambda: program.step() or finding in program.log.read_text())
        assert program.status()["audits"]["failed"]
        shown = f"avoids {named}, wrong: an audit"
        eventually(lambda: program.step() or shown in cluster.run("lockstep", "status")[1])
        assert f"avoids {sound['name']}" not in cluster.run("lockstep", "status")[1]
        program.begin(tokens=30)
        assert program.finish() == undisturbed(tiny, tokens=30)
    finally:
        program.close()
        shutil.rmtree(sabotage)


def test_links_and_hosts_are_lost_mid_generation(cluster, program, tiny, tmp_path):
    """The weights are those of an update, which only the engine's process still has."""
    trained = saved(nudged(tiny), tmp_path / "trained")
    expected = undisturbed(trained, tokens=150)
    program.open(model=tiny, network_interface="eth0", **ONE_RANK_A_HOST)
    program.update(path=trained)
    shutil.rmtree(trained)
    [replica] = program.begin(tokens=150)["replicas"]
    assert ranks_of(replica) == ["b", "c"]
    far, near = replica["ranks"][1]["name"], replica["ranks"][0]["name"]
    cluster.link(far, up=False)
    assert program.finish() == expected
    assert ranks_of(program.until(state="serving")) == [near]
    cluster.link(far, up=True)
    replica = program.until(state="serving", ranks=2)

    for rank in replica["ranks"]:
        listening = cluster.run("ss", "-ltnpH", host=rank["name"])[1].splitlines()
        own = [line.split()[3] for line in listening if f"pid={rank['pid']}," in line]
        # Ray's own server is the one that listens everywhere.
        assert sum(rank["address"] not in address for address in own) <= 1 < len(own), own
    logs = "".join(
        p.read_text(errors="replace") for p in cluster.folder.glob("ray-of-*/session_2*/logs/*.*")
    )
    assert "WorkerActor" in logs and "hf_secret" not in logs + program.log.read_text()

    program.begin(tokens=150)
    cluster.lose(replica["ranks"][0]["name"])  # With the driver on it.
    assert program.finish() == expected
    [last] = ranks_of(program.until(state="serving", ranks=1))

    program.begin(tokens=150)
    cluster.lose(last)
    program.until(state="recovering")
    cluster.add("d")
    assert program.finish() == expected
    assert (ranks_of(now := program.until(state="serving")), now["restarts"]) == (["d"], 3)
    program.close()


def test_with_no_host_left_it_gives_up_after_the_stated_wait(cluster, program, tiny):
    [host] = [name for name in cluster.hosts if name != "head"][:1]
    for other in set(cluster.hosts) - {"head", host}:
        cluster.lose(other)
    program.open(model=tiny, heartbeat_timeout=2, capacity_timeout=3)
    program.begin()
    cluster.lose(host)
    with pytest.raises(RuntimeError, match=r"NoCapacityError: .* capacity_timeout \(3 s\)"):
        program.finish()
