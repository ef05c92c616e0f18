"""Hosts made of namespaces, on a bridge that leads nowhere else, with a real Ray cluster."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil

from lockstep.cluster.on_ray.keeper import sealed_environment

REPOSITORY = Path(__file__).parents[2]
ADDRESSES = {name: f"10.77.0.{at}" for at, name in enumerate(["head", "b", "c", "d", "e", "f"], 1)}

# The setting that keeps Ray from looking up a public route also makes it refuse a second host.
RAY = """#!{python}
import copy, types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**copy.copy(vars(scripts.ray_constants)))
scripts.ray_constants.ENABLE_RAY_CLUSTER = True
scripts.main()
"""


def why_not():
    """The reason why hosts cannot be made here, if there is one."""
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        return "needs ip, unshare and nsenter"
    trial = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "ip",
        "link",
        "add",
        "type",
        "veth",
    ]
    done = subprocess.run(trial, capture_output=True, text=True)
    return f"cannot make network namespaces: {done.stderr.strip()}" if done.returncode else None


def make_environment(folder, wheel=None, as_here=False):
    """A venv with this one's packages, and with Lockstep only from a `wheel` or `as_here`."""
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", folder])
    [packages] = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if (as_here or "lockstep" not in entry.name) and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin/python"
    (folder / "bin/ray").write_text(RAY.format(python=python))
    (folder / "bin/ray").chmod(0o755)
    if wheel:
        subprocess.check_call(
            [python, "-m", "pip", "install", "-q", "--no-deps", "--no-index", wheel]
        )
    return folder


class Namespace:
    """Ending it ends every process in it."""

    def __init__(self):
        command = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(
            [*command, "sh", "-c", "echo; cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.enter = ["nsenter", "--target", str(self.pid), "--net", "--uts", "--pid", "--mount"]

    def shell(self, script):
        subprocess.check_call([*self.enter, "sh", "-ec", script])

    def end(self):
        self._holder.stdin.close()
        self._holder.stdout.close()
        self._holder.wait()


class Cluster:
    def __init__(self, folder, venv):
        self.folder, self.venv, self.hosts, self._venvs = folder, venv, {}, {}
        names = "".join(f"{ip} {name}\n::ffff:{ip} {name}\n" for name, ip in ADDRESSES.items())
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + names)
        (folder / "nsswitch.conf").write_text("hosts: files\n")  # No look-up waits for DNS.
        cache = os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface"
        self.environment = sealed_environment(folder) | {
            "HF_HOME": str(cache),
            "HF_HUB_OFFLINE": "1",
            "LOCKSTEP_CACHE": os.environ["LOCKSTEP_CACHE"],
            "PIP_NO_INDEX": "1",
            # Nothing is there until a test wants its ranks to misbehave.
            "PYTHONPATH": str(folder / "sabotage"),
            "SABOTAGE": str(folder / "sabotage"),
            # At Ray's own niceness of 15, the other tests would all but stop these actors.
            "RAY_worker_niceness": str(os.nice(0)),
            # Less of Ray's own bookkeeping, which four hosts would do on the same cores.
            "REPORTER_UPDATE_INTERVAL_MS": "600000",
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        self._switch, self._link = Namespace(), None
        self._switch.shell("ip link add switch type bridge; ip link set switch up")

    def add(self, name, cpus=2, venv=None, resources=None, core=None):
        """With a `core`, all of the host's processes run on that one."""
        host = self.hosts[name] = Namespace()
        self._venvs[name] = venv or self.venv
        switch = ["nsenter", "--target", str(self._switch.pid), "--net", "ip", "link"]
        port = f"to-{name}"
        subprocess.check_call(
            [*switch, "add", port, "type", "veth", "peer", "eth0", "netns", str(host.pid)]
        )
        self._switch.shell(f"ip link set {port} master switch up")
        host.shell(f"""
            hostname {name}
            ip link set lo up
            ip link set eth0 up
            ip address add {ADDRESSES[name]}/24 dev eth0
            cd {self.folder}
            mount --bind hosts /etc/hosts
            mount --bind nsswitch.conf /etc/nsswitch.conf
            mkdir -p ray ray-of-{name}
            mount --bind ray-of-{name} ray
        """)
        role = (
            ["--head", "--no-monitor"]
            if name == "head"
            else ["--address", f"{ADDRESSES['head']}:6379"]
        )
        options = ["--node-ip-address", ADDRESSES[name], "--num-cpus", str(cpus)]
        options += [
            "--include-log-monitor=false",
            "--object-store-memory",
            str(80 << 20),
            "--resources",
            json.dumps(resources or {}),
        ]
        with (self.folder / f"{name}.log").open("w") as log:
            pin = [] if core is None else ["taskset", "--cpu-list", core]
            command = [*pin, "ray", "start", *role, *options]
            started = self.start(command, name, stdout=log, stderr=log)
        assert started.wait() == 0, (self.folder / f"{name}.log").read_text()

    def start(self, command, host="head", **options):
        path = f"PATH={self._venvs[host]}/bin:{os.environ['PATH']}"
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        inside = ["env", "--ignore-environment", f"--chdir={self.folder}", path, *settings]
        return subprocess.Popen(
            [*self.hosts[host].enter, *inside, *map(str, command)], text=True, **options
        )

    def run(self, *command, host="head"):
        with self.start(command, host, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            output = process.stdout.read()
        return process.returncode, output

    def link(self, name, up):
        self._switch.shell(f"ip link set to-{name} {'up' if up else 'down'}")

    def shape(self, name, bits_per_second, seconds):
        """Put a slow link between that host and the others."""
        program = [
            sys.executable,
            Path(__file__).with_name("slow_link.py"),
            bits_per_second,
            seconds,
        ]
        self._link = link = subprocess.Popen(
            [*self._switch.enter, *map(str, program)], stdout=subprocess.PIPE, text=True
        )
        link.stdout.readline()
        ports = " ".join(["near", "far", *(f"to-{host}" for host in self.hosts)])
        self._switch.shell(f"""
            ip link add name beyond up type bridge
            ip link set dev to-{name} master beyond
            ip link set dev far master beyond
            ip link set dev near master switch
            for port in {ports}; do ip link set dev $port mtu 9000 up; done
        """)
        for host in self.hosts.values():
            host.shell("ip link set eth0 mtu 9000")

    def lose(self, name):
        self.link(name, False)  # First, so that its peers hear nothing, as in a power cut.
        self.hosts.pop(name).end()

    def end(self):
        for namespace in (*self.hosts.values(), self._switch):
            namespace.end()
        if self._link:  # It has ended with the switch.
            self._link.communicate()


def eventually(probe, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.5)
    return value


class RemoteWorkload:
    """A `Workload` in a program on the head."""

    def __init__(self, cluster):
        (tests := cluster.folder / "program/tests").mkdir(parents=True, exist_ok=True)
        for name in ("bits.py", "cluster/workload.py"):
            shutil.copy(REPOSITORY / "tests" / name, tests)
        settings = [
            "PYTHONPATH=program",
            "RAY_ADDRESS=auto",
            "HF_TOKEN=hf_secret",
            "NCCL_ALGO=Ring",
        ]
        command = ["env", *settings, "python", "-m", "tests.workload"]
        self.log = cluster.folder / "program.log"
        with self.log.open("w") as log:
            self.process = cluster.start(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )

    def __getattr__(self, method):
        def call(**arguments):
            print(json.dumps([method, arguments], default=str), file=self.process.stdin, flush=True)
            line = next(line for line in self.process.stdout if line.startswith("ANSWER "))
            answer = json.loads(line.removeprefix("ANSWER "))
            if "error" in answer:
                raise RuntimeError(answer["error"])
            return answer["value"]

        return call
