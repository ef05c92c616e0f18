"""The cluster's side of GPUs, with fakes."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lockstep.workers.loading.identity import Identity

pytest.importorskip("ray")

from lockstep.cluster import devices
from lockstep.cluster.declaration import SettingError
from lockstep.cluster.errors import HostRefusedError
from lockstep.cluster.on_ray import joined
from lockstep.cluster.replica.blueprint import Blueprint, Host, profile_of
from lockstep.cluster.replica.rank_check import check_identities
from lockstep.cluster.settings import Settings
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.synthetic import SMALL
from lockstep.workers.worker import Readiness, WorkerSetup


@pytest.mark.slow
def test_ray_gives_each_rank_a_gpu_with_its_peers_visible(tiny, tmp_path, monkeypatch):
    from lockstep import LLM, SamplingParams

    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", f"{here / 'fake_host'}{os.pathsep}{here.parents[1]}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setenv("SEATS", str(tmp_path))
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    before, params = set(sys.modules), SamplingParams(temperature=0, max_tokens=2)
    options = {"max_model_len": 64, "max_cudagraph_capture_size": 1}
    with LLM(tiny, tensor_parallel_size=2, **options) as llm:
        [result] = llm.generate("Hi", params, use_tqdm=False)
    seats = sorted(json.loads(path.read_text()) for path in tmp_path.iterdir())
    assert seats == [[0, "5,3", "=lo"], [1, "5,3", "=lo"]]
    assert "lockstep.kernels.gpu" not in set(sys.modules) - before
    with LLM(tiny, device="cpu", arithmetic=2, **options) as llm:
        [on_cpu] = llm.generate("Hi", params, use_tqdm=False)
    assert result.receipt() == on_cpu.receipt()


@pytest.mark.parametrize(
    ("device", "gpus", "wanted"),
    [("auto", 0, "cpu"), ("auto", 2, "cuda"), ("cpu", 2, "cpu"), ("cuda", 4, "cuda")],
)
def test_a_host_uses_the_gpus_that_it_has(monkeypatch, device, gpus, wanted):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert devices.local_device(Settings(device=device, tensor_parallel_size=2)) == wanted


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 0), ("auto", 3)])
def test_too_few_gpus_on_a_host_is_an_error(monkeypatch, device, gpus):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    with pytest.raises(SettingError, match=f"4 ranks need a GPU each, and PyTorch sees {gpus}"):
        devices.local_device(Settings(device=device, tensor_parallel_size=2, data_parallel_size=2))


@pytest.mark.parametrize(
    ("device", "gpus", "wanted", "warns"),
    [("auto", 8, "cuda", False), ("auto", 0, "cpu", True), ("cuda", 0, "cuda", False)],
)
def test_a_cluster_is_asked_for_its_gpus(monkeypatch, caplog, device, gpus, wanted, warns):
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 4, "GPU": gpus})
    assert joined.cluster_device(Settings(device=device)) == wanted
    assert ("no GPUs" in caplog.text) == warns


@pytest.mark.parametrize(
    ("visible", "own", "index"), [(None, "3", 3), ("6, 2", "2", 1), ("GPU-a,GPU-b", "GPU-b", 1)]
)
def test_a_rank_finds_its_gpu_among_the_visible(monkeypatch, visible, own, index):
    context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": [own]})
    monkeypatch.setattr("ray.get_runtime_context", lambda: context)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert joined.assigned_gpu() == index


@pytest.mark.parametrize("other", ["cuda-sm80-t3.6.0-k1", "cuda-sm90-t3.9.0-k1", "cpu"])
def test_ranks_of_two_device_classes_are_refused(other):
    classes = ["cuda-sm90-t3.6.0-k1", other, "cuda-sm90-t3.6.0-k1"]
    hosts = [Host(f"node-{n}", f"host-{n}", "127.0.0.1", n, 1, "0") for n in range(3)]
    with pytest.raises(HostRefusedError, match=f"rank 1 on host-1.*device class is {other[:16]}"):
        check_identities([Identity(1, name, "c", "w") for name in classes], hosts, None)


def test_the_smallest_rank_decides_the_size_of_the_cache():
    plan = Blueprint([Settings()], 0, WorkerSetup(ModelSource("m"), SMALL, 4096, device="cuda"))
    ranks = [Readiness(Identity(1, "cuda-sm90", "c", "w"), n, 64, []) for n in (900, 700, 800)]
    assert profile_of(ranks, plan).limits.pages == 700


@pytest.mark.parametrize(
    ("device", "serving", "backend", "where"),
    [
        ("cuda", True, None, "actor"),
        ("cuda", True, "uni", "here"),
        ("cuda", False, None, "here"),
        ("cpu", True, None, "here"),
    ],
)
def test_a_serving_gpu_rank_has_its_own_process(tiny, monkeypatch, device, serving, backend, where):
    from lockstep import EngineArgs
    from lockstep.cluster import start
    from lockstep.cluster.model import find_model

    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr(start, "InProcess", lambda *_: "here")
    monkeypatch.setattr("lockstep.cluster.on_ray.private_ray.PrivateRay", lambda *_: None)
    monkeypatch.setattr("lockstep.cluster.on_ray.supervisor.OnRay", lambda *_: "actor")
    settings = EngineArgs(tiny, device=device, distributed_executor_backend=backend)
    assert start.deploy(settings, find_model(settings), serving) == where
