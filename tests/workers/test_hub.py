"""Downloads, against a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from lockstep import ModelError
from lockstep.api.engine_args import EngineArgs
from lockstep.cluster.model import find_model
from tests import models

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `org/model` from a folder. Its `fetched` lists the files that were downloaded."""
    folder = models.write_model(tmp_path / "repository", save={"max_shard_size": "200KB"})
    for unneeded in ("consolidated.safetensors", "pytorch_model.bin", "model.onnx"):
        shutil.copy(folder / "config.json", folder / unneeded)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, _, name, _, revision, file = self.path.split("/", 5)
            commit = revision if revision in COMMITS.values() else COMMITS.get(revision)
            status, code, body = 200, "", b""
            if name != "model":
                status, code = (403, "GatedRepo") if name == "gated" else (404, "RepoNotFound")
            elif not commit or not (folder / file).exists():
                status, code = 404, "EntryNotFound" if commit else "RevisionNotFound"
            else:
                body = (folder / file).read_bytes()
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", commit or "")
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                server.fetched.append(file)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched, server.folder = [], folder
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        download, endpoint = (
            huggingface_hub.hf_hub_download,
            f"http://127.0.0.1:{server.server_port}",
        )
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda *a, **k: download(*a, **k, endpoint=endpoint, token=False),
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.find = lambda name, **k: find_model(
            EngineArgs(name, download_dir=tmp_path / "cache", **k)
        )
        yield server
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_then_works_offline(hub, monkeypatch):
    source = hub.find("org/model", revision="v2").source
    assert (source.revision, hub.fetched) == (COMMITS["v2"], ["config.json"])
    files = source.weight_files()
    shards = [path.name for path in hub.folder.glob("model-*.safetensors")]
    assert sorted(hub.fetched) == sorted(["config.json", "model.safetensors.index.json", *shards])

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.find("org/model", revision="v2").source.weight_files() == files
    with pytest.raises(ModelError, match="neither a folder nor in the cache"):
        hub.find("org/other")


def test_an_unsupported_model_is_refused_before_any_weight_is_downloaded(hub):
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "mixtral"}))
    with pytest.raises(ModelError, match="Lockstep runs"):
        hub.find("org/model")
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("org/gated", None, "is gated.*HF_TOKEN"),
        ("org/modle", None, "check the spelling"),
        ("org/not a name", None, "check the spelling"),
        ("org/model", "v9", "has no revision 'v9'"),
        ("./org/model", None, "there is no folder"),
    ],
)
def test_the_cause_is_one_line(hub, name, revision, cause):
    with pytest.raises(ModelError, match=cause) as raised:
        hub.find(name, revision=revision)
    assert "\n" not in str(raised.value)
