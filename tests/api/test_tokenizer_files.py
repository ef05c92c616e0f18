"""A tokenizer is what its files say. scripts/test-lowest runs these on the oldest libraries."""

import base64
import io
import json
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, normalizers, processors
from tokenizers.models import BPE

from lockstep import ModelError
from lockstep.api.text.tokenizer_files import read_tokenizer
from lockstep.cluster.model import ModelSource
from tests import models

TEXTS = [
    "a  1",
    "It's 3.14159, isn't it?  She said: \"No — café prices rose 1,250%.\"\n",
    "def f(x):\n    if x > 10:\n\t\treturn [1,  22,   333]\r\n    return {'a':  0}\n\n\n",
    "Steps:\n\n1. Mix\n  2. Bake\n   10. Eat\n\n11) Rest  12",
    "你好，世界！今天是 2026 年 1 月。天气很好😀",  # noqa: RUF001
    " leading and trailing ",
]


def load(folder):
    return read_tokenizer(ModelSource.find(str(folder), marks=["tokenizer_config.json"]))


def write_json(path, value):
    path.write_text(json.dumps(value))


@pytest.fixture
def folder(tmp_path):
    models.write_tokenizer(tmp_path)
    return tmp_path


def test_smollm_gives_the_ids_of_the_tokenizers_library():
    source = ModelSource.find(models.SMOL)
    ours, theirs = read_tokenizer(source), Tokenizer.from_file(str(source.file("tokenizer.json")))
    assert ours.encode("a  1") == [81, 256, 33]
    for text in [*TEXTS, "<|im_start|>user\n1.  2<|im_end|>\n"]:
        assert ours.encode(text, special_tokens=True) == theirs.encode(text).ids
    assert ours.digest[:16] == "22c65449d8255227"  # under every version of the libraries


@pytest.mark.parametrize("kind", ["Llama", "Gemma", "Qwen2", "GPT2", "PreTrained"])
def test_the_class_that_a_config_names_rebuilds_nothing(tmp_path, kind):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "1", "▁▁", "▁a"]
    ids = {piece: token for token, piece in enumerate(pieces)}
    theirs = Tokenizer(BPE(ids, [("▁", "▁"), ("▁", "a")], unk_token="<unk>", byte_fallback=True))
    theirs.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    theirs.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    theirs.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    theirs.add_special_tokens(pieces[:3])
    theirs.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": f"{kind}TokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(tmp_path / "tokenizer_config.json", settings | {"legacy": False})
    ours = load(tmp_path)
    assert ours.size == len(pieces)
    for text in [*TEXTS, "<s>a</s>a"]:
        for special in (True, False):
            assert ours.encode(text, special) == theirs.encode(text, None, False, special).ids


def test_padding_and_truncation_left_from_training_do_not_cut_a_prompt(folder):
    clean, trained = load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    trained.enable_truncation(8)
    trained.enable_padding(length=200)
    trained.save(str(folder / "tokenizer.json"))
    assert load(folder).encode(TEXTS[1]) == clean.encode(TEXTS[1])


def test_a_model_max_length_that_is_text_does_not_fail_every_prompt(folder):
    clean = load(folder)
    models.edit_json(folder / "tokenizer_config.json", model_max_length="2048")
    assert load(folder).encode("Hello") == clean.encode("Hello")


def test_tekken(tmp_path):
    joined = [b"ab", b"abc", b" a", "你".encode()[:2], "你".encode(), b"past the size"]
    pieces = [bytes([byte]) for byte in range(256)] + joined
    config = {"pattern": r" ?\p{L}+|\p{N}|\s|.", "default_num_special_tokens": 30}
    tekken = {
        "config": config | {"default_vocab_size": 30 + len(pieces) - 1},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
    }
    write_json(tmp_path / "tekken.json", tekken)
    ours = read_tokenizer(ModelSource.find(str(tmp_path), marks=["tekken.json"]))
    assert ours.encode("[INST]abc a你1", special_tokens=True) == [1, 3, 287, 288, 290, 30 + 0x31]
    assert (ours.size, ours.hf.eos_token_id) == (291, 2)
    for text in TEXTS:
        assert b"".join(map(ours.token_bytes, ours.encode(text))).decode() == text


def test_a_tokenizer_json_is_preferred_to_a_tekken_json_beside_it(folder):
    digest = load(folder).digest
    write_json(folder / "tekken.json", {})
    write_json(folder / "config.json", {"model_type": "mistral"})
    assert load(folder).digest == digest


def test_only_a_sentencepiece_model(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, *Path(__file__).read_text().splitlines()]),
        model_writer=(written := io.BytesIO()),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(written.getvalue())
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    ours = load(tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    assert ours.hf.eos_token_id == theirs.eos_id()
    for text in [*TEXTS, "ünseen ☃"]:
        assert ours.encode(text, special_tokens=True) == theirs.encode(text, add_bos=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(folder, encoding):
    (folder / "chat_template.jinja").write_text(template := "{{ 'é' }}\n{{ messages }}\n")
    clean = load(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    (folder / "chat_template.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    saved = load(folder)
    assert saved.encode(TEXTS[4], True) == clean.encode(TEXTS[4], True)
    assert (saved.hf.chat_template, saved.hf.eos_token_id) == (template, models.EOS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"version": "1.0", "mod', "tokenizer.json: .*EOF"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer_config.json", b"", "tokenizer_config.json cannot be read as JSON"),
        ("chat_template.jinja", "café".encode("cp1252"), "chat_template.jinja: .*utf-8"),
    ],
)
def test_a_damaged_file_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        load(folder)
