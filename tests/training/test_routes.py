"""A trainer that updates a server, as vLLM's clients do it."""

import pickle
import runpy
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lockstep.cluster.weights import nccl
from lockstep.distributed.weight_transfer.nccl_common import trainer_init
from lockstep.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer
from lockstep.utils.network_utils import get_open_port
from tests.bits import digest
from tests.server.running import KEY, events, eventually, serve
from tests.training.weights import PROMPTS, from_disk, nudged

HERE = Path(__file__).parent
ASKED = {"seed": 3, "max_tokens": 12, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
BINARY = {"Content-Type": "application/octet-stream"}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("nccl") / "libnccl.so"
    subprocess.check_call(["c++", "-shared", "-fPIC", HERE / "fake_nccl.cpp", "-o", built])
    return str(built)


@pytest.fixture(scope="module")
def running(tiny, library, tmp_path_factory):
    flags = "--arithmetic=2", "--enable-training-routes", "--weight-transfer-timeout=20"
    env = {"VLLM_NCCL_SO_PATH": library, "PYTHONPATH": str(HERE / "fake_gpu")}
    with serve(tmp_path_factory.mktemp("server"), tiny, *flags, env=env) as server:
        yield server


@pytest.fixture
def server(running, tiny):
    post(running, "/update_weights", path=str(tiny))
    return running


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """The model, its folder and its answers."""
    model, folder = nudged(tiny), tmp_path_factory.mktemp("trained")
    return model, folder, from_disk(model, folder)


def post(server, route, status=200, **body):
    response = server.http.post(route, json=body or None)
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]["message"]


def answers(server):
    body = post(server, "/v1/completions", prompt=PROMPTS, **ASKED)
    each = [digest(c["token_ids"], c["logprobs"]["token_logprobs"]) for c in body["choices"]]
    return each, body["system_fingerprint"]


def test_the_routes_need_the_flag_and_the_key(server, tiny, capsys, monkeypatch):
    from lockstep.api.cli.main import main

    paths = server.http.get("/openapi.json").json()["paths"]
    assert "/update_weights" in paths
    for path in paths.keys() - {"/live", "/health"}:
        assert server.stranger.request(next(iter(paths[path])), path).status_code == 401
    for name in ("LOCKSTEP_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    assert main(["serve", str(tiny), "--enable-training-routes"]) == 2
    assert "needs api_key" in capsys.readouterr().err


def test_a_path_or_an_upload_changes_every_place_that_names_the_weights(server, trained, tiny):
    _, folder, wanted = trained
    first, weights = answers(server), (folder / "model.safetensors").read_bytes()
    assert post(server, "/update_weights", path=str(folder))["system_fingerprint"] == wanted[1]
    assert answers(server) == wanted != first
    for route in ("/v1/models", "/version", "/metrics", "/weight_info"):
        assert wanted[1] in server.http.get(route).text
    post(server, "/update_weights", path=str(tiny))
    assert server.http.post("/update_weights", content=weights, headers=BINARY).status_code == 200
    assert answers(server) == wanted


def test_bad_bodies_and_a_sender_that_dies_change_nothing(server, trained, tmp_path):
    model, folder, _ = trained
    first, weights = answers(server), (folder / "model.safetensors").read_bytes()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for content, status, cause in (
        (weights[:-9], 400, "the update is truncated"),
        (b"", 400, "not a safetensors file"),
        ((tmp_path / "pytorch_model.bin").read_bytes(), 400, "not a safetensors file"),
        (weights * 3, 413, "far more than the model"),
    ):
        response = server.http.post("/update_weights", content=content, headers=BINARY)
        assert response.status_code == status and cause in response.text
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as sender:
        head = f"POST /update_weights HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {KEY}\r\n"
        head += f"Content-Type: application/octet-stream\r\nContent-Length: {len(weights)}\r\n\r\n"
        sender.sendall(head.encode() + weights[:9999])
    eventually(lambda: "its sender left after 9999 bytes" in server.log)
    for route, body, cause in (
        ("/update_weights", {"path": str(tmp_path)}, "unpickles nothing"),
        ("/update_weights", {"path": "a\0" + "b" * 9999}, "there is no checkpoint"),
        ("/update_weights", {"path": 3}, "path"),
        ("/update_weights", {}, "give update_info or path"),
        ("/update_weights?mode=keep", {}, "mode"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": ""}}, "call init_weight"),
        ("/finish_weight_update", {}, "call start_weight_update"),
        ("/init_weight_transfer_engine", {"init_info": {"rank_offset": 1}}, "world_size"),
        ("/sleep?level=3", {}, "level"),
        ("/wake_up?tags=all", {}, "tags must be"),
    ):
        assert cause in post(server, route, 400, **body)
    assert answers(server) == first


@pytest.mark.parametrize(("stop", "go"), [("/pause", "/resume"), ("/sleep", "/wake_up")])
def test_a_request_that_waits_gets_the_weights_that_it_begins_on(server, trained, stop, go):
    state = {"/pause": "is_paused", "/sleep": "is_sleeping"}[stop]
    with ThreadPoolExecutor(1) as pool:
        post(server, stop)
        waiting = pool.submit(answers, server)
        eventually(lambda: server.metric("vllm:num_requests_waiting") == 2)
        post(server, "/update_weights", path=str(trained[1]))
        assert server.http.get(f"/{state}").json() == {state: True} and not waiting.done()
        post(server, go)
        assert waiting.result() == trained[2]


def test_a_stream_is_kept_or_aborted(server):
    asked = ASKED | {"prompt": [1, 5], "max_tokens": 1000, "n": 8}
    whole = [choice["token_ids"] for choice in post(server, "/v1/completions", **asked)["choices"]]
    with server.stream(**asked) as response:
        lines = response.iter_lines()
        first = next(lines)
        post(server, "/sleep?mode=keep")
        assert "asleep" in post(server, "/pause?mode=wait", 400)
        post(server, "/wake_up")
        choices = [chunk["choices"][0] for chunk in events([first, *lines])]
    assert [
        [t for c in choices if c["index"] == i for t in c["token_ids"]] for i in range(8)
    ] == whole
    with server.stream(**asked) as response:
        next(lines := response.iter_lines())
        assert post(server, "/abort_requests")["aborted"] == 1
        assert "aborted" in str(events(lines)[-1])


def test_a_trainer_sends_weights_through_nccl(server, trained, library, monkeypatch):
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", library)
    monkeypatch.setattr(nccl, "Gpu", runpy.run_path(HERE / "fake_gpu/sitecustomize.py")["gpu"])
    first, pairs = answers(server), [(n, p.data) for n, p in trained[0].named_parameters()]
    size = 1 + server.http.get("/get_world_size").json()["world_size"]
    info = {"master_address": "127.0.0.1", "master_port": get_open_port(), "world_size": size}
    info |= {"rank_offset": 1, "packed": True, "packed_buffer_size_bytes": 30_000}

    def send(part, status=200, sent=None, packed=True):
        told = {"names": [name for name, _ in part], "shapes": [list(t.shape) for _, t in part]}
        told |= {"dtype_names": ["float32"] * len(part), **({} if packed else {"packed": False})}
        call = pool.submit(post, server, "/update_weights", status, update_info=told)
        packed_nccl_broadcast_producer(part[:sent], group, 0, lambda pair: pair[1], 30_000 * packed)
        if sent:
            group.destroy()
        return call.result()

    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(post, server, "/init_weight_transfer_engine", init_info=info)
        group = trainer_init(info)
        joining.result()

        post(server, "/start_weight_update")
        send(pairs[:7])
        assert "is missing" in post(server, "/finish_weight_update", 400)
        post(server, "/start_weight_update")
        assert "not finite" in send([(pairs[0][0], pairs[0][1] / 0), *pairs[1:7]], 400)
        assert "must be started again" in send(pairs[7:], 400)
        assert "not finite" in post(server, "/finish_weight_update", 400)

        post(server, "/start_weight_update")
        send(pairs[:7])
        send(pairs[7:], packed=False)
        assert answers(server) == first
        post(server, "/finish_weight_update", weight_version="step 1")
        assert answers(server) == trained[2]
        assert server.http.get("/weight_info").json()["weight_version"] == "step 1"

        cause = send([(name, tensor * 2) for name, tensor in pairs], 400, sent=4, packed=False)
        assert f"could not receive '{pairs[4][0]}'" in cause and "weight_transfer_timeout" in cause
        assert answers(server) == trained[2]


def test_the_id_in_a_trainers_store_is_not_unpickled(tmp_path):
    class Id:
        def __reduce__(self):
            return Path.write_bytes, (tmp_path / "ran", bytes(range(128)))

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=False)
    store.set("broadcast_from/0/0", pickle.dumps(Id()))
    assert nccl.id_from_store("127.0.0.1", store.port, 2, 10) == bytes(range(128))
    assert not (tmp_path / "ran").exists()
