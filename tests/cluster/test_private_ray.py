"""Programs that start a Ray of their own: what they answer, and what they leave behind."""

import ipaddress
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lockstep import LLM, SamplingParams
from tests.bits import digests
from tests.golden import GOLDEN
from tests.models import SMOL

PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
from lockstep import LLM, SamplingParams
llm = LLM(sys.argv[1], tensor_parallel_size=2, device="cpu")
llm.generate("a")
print("ray" in sys.modules, flush=True)
if input() == "go on":
    llm.generate(["a"] * 9999, SamplingParams(max_tokens=900, ignore_eos=True))
"""


def test_the_golden_hashes_on_three_ranks():
    texts = [prompt["text"] for prompt in GOLDEN["prompts"]]
    sampled = {"temperature": 0.8, "top_p": 0.9, "top_k": 200, "repetition_penalty": 1.1}
    each = [{"temperature": 0}] * 16 + [sampled | {"seed": seed} for seed in range(16)]
    with LLM(SMOL, tensor_parallel_size=3, device="cpu") as llm:
        params = [SamplingParams(max_tokens=6, ignore_eos=True, **fields) for fields in each]
        assert digests(llm.generate(texts * 2, params)) == GOLDEN["smol"]
        assert llm.fingerprint == GOLDEN["smol_fingerprint"]
        family = psutil.Process().children(recursive=True)
        assert {p.nice() for p in family if "WorkerActor" in p.name()} == {os.nice(0)}


@pytest.mark.slow
def test_equal_requests_that_arrive_at_random_on_four_ranks(tiny, tmp_path):
    script = Path(__file__).parents[2] / "scripts/faults/random_arrivals.py"
    output = subprocess.check_output(
        [sys.executable, script, "--model", tiny, "--max-tokens", "150"], cwd=tmp_path, text=True
    )
    assert output == "all twenty answers are the same\n"


@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "kill -9"])
@pytest.mark.slow
def test_nothing_is_left_behind(tiny, ending):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Short, so that it is used for sockets.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        program = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, tiny],
            env=environment | {"HOME": home, "TMPDIR": home},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            start_new_session=True,
        )
        with program:
            assert program.stdout.readline() == "False\n"
            family = psutil.Process(program.pid).children(recursive=True)
            sockets, shared = [], []
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    sockets += process.net_connections()
                    shared += [m.path for m in process.memory_maps() if "/dev/shm" in m.path]
            assert len(family) > 5 and sockets
            for address in {a.ip for s in sockets for a in (s.laddr, s.raddr) if a}:
                assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback

            print("stop" if ending == "exit" else "go on", file=program.stdin, flush=True)
            if ending != "exit":
                os.killpg(program.pid, signal.SIGINT if ending == "ctrl-c" else signal.SIGKILL)
            try:
                program.wait(60)
            finally:
                program.kill()
        assert program.returncode == {"exit": 0, "ctrl-c": -2, "kill -9": -9}[ending]

        psutil.wait_procs(family, 10)
        assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
        assert [path for path in shared if Path(path).exists()] == []
        assert [
            path.name for path in Path(home).iterdir() if "torchinductor" not in path.name
        ] == []
