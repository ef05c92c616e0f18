"""Hosts whose /tmp is read-only, and whose TMPDIR is too long for a socket's path."""

import os
import subprocess
import sys
import tempfile

import pytest
import zmq

from lockstep import SamplingParams
from lockstep.cluster.replica.sockets import Connection, Listener

LONG = "a-scheduler's-scratch-folder-" * 5

PROGRAM = """
import os, sys
from lockstep import LLM, SamplingParams

assert not os.access("/tmp", os.W_OK)
with LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, cpus_per_rank=1) as llm:
    print(llm.generate("Hello", SamplingParams(seed=1), use_tqdm=False)[0].outputs[0].token_ids)
"""
# TMPDIR may lie within /tmp, so it becomes a mount of its own, which stays writable.
READ_ONLY = """
mount --rbind /tmp /tmp && mount --bind "$TMPDIR" "$TMPDIR" && mount -o remount,bind,ro /tmp &&
exec "$@"
"""


def test_a_socket_in_a_long_tmpdir(tmp_path, monkeypatch):
    (folder := tmp_path / LONG).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    listener = Listener(zmq.PULL, None)
    assert len(list(folder.glob("*/socket"))) == 1
    peer = Connection(zmq.PUSH, listener.endpoint, 5)
    listener.remove_folder()
    peer.socket.send(b"step")
    assert listener.socket.recv() == b"step"
    assert not any(folder.iterdir())
    peer.close()
    listener.socket.close()


@pytest.mark.slow
def test_a_private_ray_starts_with_a_read_only_tmp(llm, tiny, tmp_path):
    (folder := tmp_path / LONG).mkdir()
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    start, environment = [*unshare, "sh", "-c", READ_ONLY, "sh"], os.environ | {"TMPDIR": folder}
    if subprocess.run([*start, "true"], env=environment).returncode:
        pytest.skip("mount namespaces are not allowed here")
    command = [*start, sys.executable, "-c", PROGRAM, tiny]
    printed = subprocess.check_output(command, env=environment)
    [result] = llm.generate("Hello", SamplingParams(seed=1), use_tqdm=False)
    assert printed.decode().strip() == str(result.outputs[0].token_ids)
    assert not list(folder.glob("ls-*"))
