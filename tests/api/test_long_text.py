"""A text that is read in windows has the ids that it has when read whole."""

import random

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lockstep import SamplingParams
from lockstep.api.text import long_text
from lockstep.api.text.tokenizer import Tokenizer

WORDS = [
    "the",
    "quick",
    "1234567",
    "語彙",
    "🙂",
    "é",
    "<s>",
    "don't",
    "\n\n",
    "    ",
    "=" * 9,
    "aaaa",
]
LLAMA_3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def prose(rng, words):
    return "".join(rng.choice(WORDS) + rng.choice(["", " ", " ", ". "]) for _ in range(words))


def trained(kind):
    raw = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = []
    if kind == "bytes":
        split = pre_tokenizers.Split(tokenizers.Regex(LLAMA_3), "isolated")
        bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        raw.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_])
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # As Llama 2's: a mark goes first, and nothing splits the text into words.
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        raw.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 120,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    raw.train_from_iterator([prose(random.Random(seed), 30) for seed in range(99)], trainer)
    raw.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", None, [("<s>", 0), ("</s>", 1)]
    )
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=raw))


@pytest.fixture
def small_windows(monkeypatch):
    sizes = {
        "_READ_WHOLE": 0,
        "_WINDOW": 512,
        "_WIDEST": 4096,
        "_MARGIN": 64,
        "_SETTLING": 16,
        "_STARTS_TRIED": 32,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(long_text, name, size)


@pytest.mark.parametrize("kind", ["bytes", "unsplit", "smol"])
def test_windows_give_the_whole_texts_ids(kind, small_windows, request):
    tokenizer = request.getfixturevalue("smol").llm_engine.text if kind == "smol" else trained(kind)
    for seed in range(12):
        rng = random.Random(seed)
        runs = [rng.choice(["a", "7", "123", "=", "🙂", " ", "\n "]) for _ in range(3)]
        text = "".join(prose(rng, 150) + run * rng.randrange(700) + "\n." for run in runs)
        found = list(long_text.token_runs(tokenizer, text, special := seed % 2 == 0))
        whole = tokenizer.encode(text, special)
        assert len(found) > 4
        assert [token for run in found for token in run] == whole, seed
        for keep in (1, 40):
            assert long_text.last_tokens(tokenizer, text, special, keep, 99) == whole[-keep:], seed


def test_a_run_that_cannot_be_read_in_parts_is_refused(small_windows):
    with pytest.raises(ValueError, match="cannot be read in parts"):
        list(long_text.token_runs(trained("bytes"), "a\n" + " " * 5000 + "\n", False))


@pytest.mark.parametrize("text", ["some words, " * 640_000, "x" * 140_000], ids=["words", "one"])
def test_a_long_prompt_is_truncated_without_being_read_whole(llm, monkeypatch, text):
    text, tokenizer, lengths = text + "the end", llm.get_tokenizer(), []
    call = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda s, t, **k: lengths.append(len(t)) or call(s, t, **k)
    )
    prepared = llm.llm_engine.prepare(text, SamplingParams(truncate_prompt_tokens=10))
    assert tokenizer.decode(prepared.prompt) == text[-10:]
    assert 0 < max(lengths) < 70_000 and sum(lengths) < 200_000
    with pytest.raises(ValueError, match="characters and more than 1024"):
        llm.llm_engine.prepare(text, SamplingParams(truncate_prompt_tokens=10**9))
