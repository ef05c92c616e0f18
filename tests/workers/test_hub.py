"""Downloads, against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import msgspec
import pytest
from huggingface_hub import constants

from lockstep import ModelError
from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.config.model_config import ModelConfig
from lockstep.api.text.tokenizer_files import load_tokenizer
from lockstep.cluster.model import ModelSource, find_model
from tests import models

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
VITAL = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"]


def write_repository(folder):
    """Nothing here reads the weights, so this needs no torch."""
    models.write_tokenizer(folder)
    for name, content in {
        "config.json": models.SHAPE | {"model_type": "llama"},
        "generation_config.json": {"temperature": 0.5, "eos_token_id": [2, 7]},
        "model.safetensors.index.json": {"weight_map": dict(zip("ab", SHARDS, strict=True))},
        **{name: name * 100 for name in SHARDS},
        **dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "model.onnx"], "unused"),
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


class Handler(BaseHTTPRequestHandler):
    """It has files and no API, as a mirror."""

    def do_GET(self):
        hub = self.server
        _, _, name, _, revision, file = [*self.path.split("/", 5), "", "", ""][:6]
        hub.asked.append(file)
        commit = revision if revision in COMMITS.values() else COMMITS.get(revision)
        status, code, body = 200, "", b""
        if fault := hub.faults.get(file, hub.faults.get("*")):
            if fault == "hang up":
                return
            status, code = fault, "GatedRepo" if fault == 401 else ""
        elif name != "model":
            status, code = (403, "GatedRepo") if name == "gated" else (404, "RepoNotFound")
        elif not commit or not (hub.folder / file).exists():
            status, code = 404, "EntryNotFound" if commit else "RevisionNotFound"
        else:
            body = (hub.folder / file).read_bytes()
        self.send_response(status)
        if status == 200 or (code and hub.explains):
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", commit or "")
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            hub.fetched.append(file)
            self.wfile.write(body[:50] if file == hub.cuts_off else body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `org/model` from a folder. Its `fetched` lists the files that were downloaded."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_repository(tmp_path / "repository")
        server.asked, server.fetched, server.faults = [], [], {}
        server.explains, server.cuts_off, server.waits = True, None, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        assert huggingface_hub.hf_hub_url("org/model", "config.json").startswith(endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", server.waits.append)  # between the library's retries
        server.cache = tmp_path / "cache"
        server.find = lambda name, **k: find_model(EngineArgs(name, download_dir=server.cache, **k))
        yield server
        server.shutdown()


def start(hub):
    """All that an engine reads of a model."""
    settings, model = EngineArgs("org/model"), hub.find("org/model")
    config, tokenizer = ModelConfig(settings, model), load_tokenizer(settings, model)
    # A rank gets the source over the wire, also when it replaces one that died.
    source = msgspec.msgpack.decode(msgspec.msgpack.encode(model.source), type=ModelSource)
    return {
        "defaults": config.get_diff_sampling_param(),
        "eos": sorted(set(config.eos_token_ids)),
        "bos": tokenizer.hf.bos_token,
        "template": tokenizer.hf.chat_template,
        "weights": [path.read_text() for path in source.weight_files()],
    }


WHOLE = {
    "defaults": {"temperature": 0.5},
    "eos": [2, 7],
    "bos": "<s>",
    "template": models.CHAT_TEMPLATE,
    "weights": [json.dumps(name * 100) for name in SHARDS],
}


def forget(hub, name):
    [path] = hub.cache.glob(f"*/snapshots/*/{name}")
    path.resolve().unlink()
    path.unlink()


@pytest.mark.parametrize("explains", [True, False], ids=["the Hub's 404", "a bare 404"])
def test_a_mirror_with_no_api_will_do(hub, explains):
    hub.explains = explains
    assert start(hub) == WHOLE
    assert set(hub.fetched) >= {*VITAL, *SHARDS} and "pytorch_model.bin" not in hub.fetched


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("name", [*VITAL, "tokenizer.json", "model.safetensors.index.json"])
def test_a_file_that_the_hub_fails_to_give_is_not_taken_for_absent(hub, name, status):
    hub.faults[name] = status
    with pytest.raises(ModelError, match=f"needs {name}, which could not be .*{status}"):
        start(hub)
    hub.faults.clear()
    assert start(hub) == WHOLE


@pytest.mark.parametrize("name", VITAL)
def test_a_cache_that_lacks_a_file_with_no_record_of_its_absence(hub, name, monkeypatch, caplog):
    start(hub)
    forget(hub, name)
    hub.faults["*"] = 503
    with pytest.raises(ModelError, match=f"needs {name}.*HF_HUB_OFFLINE=1"):
        start(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    start(hub)
    assert f"going on without {name}" in caplog.text


@pytest.mark.parametrize("explains", [True, False], ids=["the Hub's 404", "a bare 404"])
@pytest.mark.parametrize("fault", [503, 429, 401, "hang up", "offline"])
def test_a_cached_model_starts_at_once_without_the_hub(hub, fault, explains, monkeypatch, caplog):
    (hub.folder / "generation_config.json").unlink()
    hub.explains = explains
    first = start(hub)
    hub.faults["*"], hub.asked = fault, []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    assert start(hub) == first == WHOLE | {"defaults": {}, "eos": [2]}
    assert not hub.waits and set(hub.asked) <= {"config.json"}
    assert "going on without" not in caplog.text


def test_a_rank_asks_the_hub_nothing_about_weights_that_are_cached(hub):
    source = hub.find("org/model").source
    files = source.weight_files()
    hub.faults["*"], hub.asked = 503, []
    assert msgspec.structs.replace(source).weight_files() == files
    assert hub.asked == []


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", SHARDS[1]])
def test_a_download_that_is_cut_off_is_an_error_and_leaves_nothing_wrong(hub, name):
    hub.cuts_off = name
    with pytest.raises(ModelError, match=name) as raised:
        start(hub)
    assert "\n" not in str(raised.value)
    hub.cuts_off = None
    assert start(hub) == WHOLE


def test_only_what_is_needed_is_downloaded_and_then_works_offline(hub, monkeypatch):
    source = hub.find("org/model", revision="v2").source
    assert (source.revision, hub.fetched) == (COMMITS["v2"], ["config.json"])
    files = source.weight_files()
    assert sorted(hub.fetched) == sorted(["config.json", "model.safetensors.index.json", *SHARDS])

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.find("org/model", revision="v2").source.weight_files() == files
    with pytest.raises(ModelError, match="neither a folder nor in the cache"):
        hub.find("org/other")


def test_an_unsupported_model_is_refused_before_any_weight_is_downloaded(hub):
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"}))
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
