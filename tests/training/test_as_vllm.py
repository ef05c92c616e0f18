"""A program that was written for vLLM."""

import subprocess
import sys

PROGRAM = """
import importlib.metadata, importlib.util, multiprocessing, subprocess, sys

def facts():
    import lockstep, vllm
    from vllm.engine.arg_utils import EngineArgs
    from vllm.sampling_params import SamplingParams

    assert (EngineArgs, SamplingParams) == (lockstep.EngineArgs, vllm.SamplingParams)
    assert vllm.LLM is lockstep.LLM and not importlib.util.find_spec("vllm.model_executor")
    return vllm.__version__ == importlib.metadata.version("vllm")

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(facts(), pool.apply(facts), sys.argv[1:], flush=True)
    subprocess.check_call(["vllm", "--version"])
    sys.exit(7)
"""


def as_vllm(*command):
    words = [sys.executable, "-m", "lockstep", "as-vllm", *command]
    return subprocess.run(words, capture_output=True, text=True)


def test_it_and_its_children_get_lockstep_and_its_own_arguments(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    arguments = ["--help", "--config", "a b;$c", "--", "--version", "--no_thing=1"]
    done = as_vllm(sys.executable, program, *arguments)
    assert done.returncode == 7, done.stderr
    assert done.stdout.startswith(f"True True {arguments}\n0.")


def test_a_command_that_is_missing_is_named():
    assert (done := as_vllm("no-such-command")).returncode == 127
    assert "cannot run 'no-such-command'" in done.stderr
    assert "give the command" in as_vllm().stderr
