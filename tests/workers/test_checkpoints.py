"""Checkpoints as they really come, and as they come damaged."""

import logging
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep import LLM, ModelError
from lockstep.workers import worker
from tests import models
from tests.golden import GOLDEN, family_jobs
from tests.threaded import ThreadedRanks

NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def rewrite(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(change(tensors), folder / "model.safetensors")


def as_bin(folder, **extra):
    torch.save(load_file(folder / "model.safetensors") | extra, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def identity(folder):
    return ThreadedRanks(folder).workers[0].readiness.identity


def test_the_way_it_is_stored_changes_neither_bits_nor_fingerprint(tiny, folder, tmp_path):
    as_bin(folder, **{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    sharded = models.write_model(tmp_path / "sharded", save={"max_shard_size": "60KB"})
    assert len(list(sharded.glob("*.safetensors"))) > 3
    for other in (folder, sharded):
        assert ThreadedRanks(other, 2).digests(family_jobs()) == GOLDEN["families"]["llama"]
        assert identity(other) == identity(tiny)


@pytest.mark.parametrize("kind", ["float16", "float32"])
def test_wider_weights_are_rounded_with_one_log_line(folder, kind, caplog):
    # Off the bf16 values by less than half a step.
    rewrite(
        folder, lambda ts: {n: t.to(getattr(torch, kind)) * (1 + 2**-10) for n, t in ts.items()}
    )
    assert ThreadedRanks(folder, 2).digests(family_jobs()) == GOLDEN["families"]["llama"]
    with caplog.at_level(logging.INFO, "lockstep"):
        LLM(folder).shutdown()
    assert [m for m in caplog.messages if "bf16" in m] == [
        f"the {kind} weights are rounded to bf16"
    ]


def test_tied_embeddings_with_a_stored_head(family_model, tmp_path):
    folder = shutil.copytree(family_model("llama3"), tmp_path / "model")
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    rewrite(folder, lambda ts: ts | {"lm_head.weight": ts["model.embed_tokens.weight"].clone()})
    assert ThreadedRanks(folder).digests(family_jobs()) == GOLDEN["families"]["llama3"]
    assert identity(folder) == identity(family_model("llama3"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stored_head_that_differs_overrules_a_tied_config(tiny, folder, ranks, caplog):
    models.edit_json(folder / "config.json", tie_word_embeddings=True)
    loaded = ThreadedRanks(folder, ranks)
    assert loaded.digests(family_jobs()) == GOLDEN["families"]["llama"]
    assert loaded.workers[0].readiness.identity == identity(tiny)
    assert "the stored lm_head differs" in caplog.text


@pytest.mark.parametrize("form", ["the head alone", "the head in float32"])
def test_other_ways_to_store_tied_embeddings(family_model, tmp_path, form):
    def change(tensors):
        if form == "the head alone":
            return {n.replace("model.embed_tokens", "lm_head"): t for n, t in tensors.items()}
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].float()}

    folder = shutil.copytree(family_model("llama3"), tmp_path / "model")
    rewrite(folder, change)
    assert identity(folder) == identity(family_model("llama3"))


def while_loading(monkeypatch, action):
    load = worker.load_weights

    def interrupted(*arguments):
        monkeypatch.setattr(worker, "load_weights", load)
        action()
        return load(*arguments)

    monkeypatch.setattr(worker, "load_weights", interrupted)


@pytest.fixture
def newer(tiny, tmp_path, monkeypatch):
    """Other weights of the same size. Their digests are cached although the files are young."""
    monkeypatch.setattr("lockstep.workers.loading.identity._CLOCK_TICK", -1)
    other = shutil.copytree(tiny, tmp_path / "newer")
    content = bytearray((other / "model.safetensors").read_bytes())
    content[-1] ^= 0x80
    (other / "model.safetensors").write_bytes(content)
    return other


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_weights_renamed_into_place_while_a_rank_loads(tiny, folder, newer, monkeypatch, name):
    old, new = identity(tiny), identity(newer)
    if name.endswith(".bin"):
        as_bin(folder), as_bin(newer)
    while_loading(monkeypatch, lambda: (newer / name).replace(folder / name))
    loaded = ThreadedRanks(folder)
    assert loaded.digests(family_jobs()) == GOLDEN["families"]["llama"]
    assert loaded.workers[0].readiness.identity == old
    assert identity(folder) == new != old  # So a rank that replaces this one is refused.


@pytest.mark.parametrize("cached", [False, True])
def test_weights_overwritten_while_a_rank_loads_are_refused(folder, newer, monkeypatch, cached):
    path = folder / "model.safetensors"
    stat = path.stat()
    if cached:
        identity(folder)

    def overwrite():
        while path.stat().st_ctime_ns == stat.st_ctime_ns:
            with path.open("r+b") as file:
                file.write((newer / path.name).read_bytes())
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` does

    while_loading(monkeypatch, overwrite)
    with pytest.raises(ModelError, match="changed while it was being loaded"):
        identity(folder)
    assert identity(folder) == identity(newer)


def test_the_fingerprint_follows_one_weight_and_the_config_but_no_label(folder):
    before, path = identity(folder), folder / "model.safetensors"
    models.edit_json(folder / "config.json", _name_or_path="other", use_cache=False)
    assert identity(folder) == before
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    altered = identity(folder)
    models.edit_json(folder / "config.json", rms_norm_eps=1e-3)
    assert len({i.fingerprint(261) for i in (before, altered, identity(folder))}) == 3


def test_a_cache_that_cannot_be_written_costs_only_time(tiny, monkeypatch):
    expected = identity(tiny)
    monkeypatch.setenv("LOCKSTEP_CACHE", "/dev/null/cache")
    assert identity(tiny) == expected


def cut(folder, size):
    os.truncate(path := folder / "model.safetensors", size % path.stat().st_size)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("payload-ran",)


DAMAGE = {
    "missing": (
        lambda f: rewrite(f, lambda ts: {n: t for n, t in ts.items() if n != NAME}),
        f"{NAME} is missing from .*model.safetensors",
    ),
    "extra": (
        lambda f: rewrite(f, lambda ts: ts | {"model.extra": torch.ones(2)}),
        "model.safetensors has model.extra",
    ),
    "misshapen": (
        lambda f: rewrite(f, lambda ts: ts | {NAME: ts[NAME].T.contiguous()}),
        rf"model.safetensors: {NAME} has shape \[48, 300\].*\[300, 48\]",
    ),
    "integers": (
        lambda f: rewrite(f, lambda ts: ts | {NAME: ts[NAME].to(torch.int8)}),
        f"model.safetensors: {NAME} is I8",
    ),
    "truncated": (lambda f: cut(f, -1), "model.safetensors is truncated: model.norm.weight"),
    "half a header": (lambda f: cut(f, 100), "model.safetensors is not a safetensors file"),
    "empty": (lambda f: cut(f, 0), "model.safetensors is not a safetensors file"),
    "pointer": (
        lambda f: (f / "model.safetensors").write_text(
            "version https://git-lfs.github.com/spec/v1\n"
        ),
        "model.safetensors is a Git LFS pointer",
    ),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
    "code": (lambda f: as_bin(f, payload=Payload()), "pytorch_model.bin .* would run code"),
    "config": (lambda f: (f / "config.json").write_text("{"), "config.json cannot be read as JSON"),
    "no tokenizer": (lambda f: [p.unlink() for p in f.glob("tokenizer*")], "tokenizer"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named(folder, kind, monkeypatch):
    damage, message = DAMAGE[kind]
    monkeypatch.chdir(folder)
    damage(folder)
    with pytest.raises(ModelError, match=message):
        LLM(folder)
    assert not (folder / "payload-ran").exists()


def test_a_missing_shard_is_named(tmp_path):
    models.write_model(tmp_path, save={"max_shard_size": "60KB"})
    (lost := sorted(tmp_path.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(ModelError, match=f"lists {lost.name}, which is missing"):
        LLM(tmp_path)


def test_a_repositorys_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    models.edit_json(folder / "config.json", auto_map=classes)
    models.edit_json(
        folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]}
    )
    with LLM(folder, trust_remote_code=True) as llm:
        assert llm.generate("hello", use_tqdm=False)[0].outputs[0].token_ids
    assert not (folder / "ran").exists()
