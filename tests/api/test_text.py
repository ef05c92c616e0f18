"""Text in and out."""

import random
import shutil
from datetime import datetime
from unittest import mock

import pytest
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, normalizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from lockstep import LLM, SamplingParams
from lockstep.api.reading import stops
from lockstep.api.reading.detokenizer import Detokenizer
from lockstep.api.text.tokenizer import Tokenizer
from tests import models

TEXT = "naïve 今天天气 👩‍👩‍👧 café  \n\tends � here"
HELLO = [{"role": "user", "content": "Hello"}]


def sentencepiece_style():
    """As Llama 2, Mistral and Gemma have it: a mark for spaces, and a token for each byte."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁acdefhnrsv今", "▁c"]
    raw = RawTokenizer(BPE({p: i for i, p in enumerate(pieces)}, [("▁", "c")], byte_fallback=True))
    raw.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    raw.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=raw))


def pieces_of(tokenizer, tokens, prompt=(), **fields):
    detokenizer, pieces = Detokenizer(tokenizer, SamplingParams(**fields), prompt), []
    for token in tokens:
        pieces.append(detokenizer.push(token, True))
        if detokenizer.stopped_by:
            break
    return [*pieces, detokenizer.finish()], detokenizer.stopped_by


def test_characters_split_over_tokens_come_out_whole(llm, smol):
    for tokenizer in (llm.llm_engine.text, smol.llm_engine.text, sentencepiece_style()):
        tokens = tokenizer.encode(TEXT)
        pieces, _ = pieces_of(tokenizer, tokens)
        assert "".join(pieces) == TEXT
        assert "" in pieces[:-1]
        for cut in range(len(tokens)):  # A prompt may end within a character.
            before, after = (
                pieces_of(tokenizer, tokens[:cut]),
                pieces_of(tokenizer, tokens[cut:], tokens[:cut]),
            )
            assert "".join(before[0] + after[0]) == TEXT


def test_every_token_spells_what_the_tokenizer_decodes(smol):
    tokenizer = smol.llm_engine.text
    expected = tokenizer.hf.backend_tokenizer.decode_batch([[t] for t in range(49152)], False)
    assert [tokenizer.token_text(token) for token in range(49152)] == expected


def test_stop_strings_against_a_plain_search(smol):
    tokenizer, rng = smol.llm_engine.text, random.Random(0)
    for _ in range(1500):
        text, keep = "".join(rng.choices("ab é", k=14)), rng.random() < 0.5
        stops = ["".join(rng.choices("ab é", k=rng.randint(2, 4))) for _ in range(6)]
        found = [(text.find(s) + len(s), at) for at, s in enumerate(stops) if s in text]
        end, stop = (min(found)[0], stops[min(found)[1]]) if found else (len(text), None)
        pieces, stopped_by = pieces_of(
            tokenizer, tokenizer.encode(text), stop=stops, include_stop_str_in_output=keep
        )
        assert ("".join(pieces), stopped_by) == (
            text[: end if keep or not stop else end - len(stop)],
            stop,
        )


def forced(llm, token, **fields):
    fields = {"allowed_token_ids": [token], "max_tokens": 4} | fields
    return llm.generate("a", SamplingParams(**fields), use_tqdm=False)[0].outputs[0]


def test_how_an_answer_ends(llm):
    x = llm.get_tokenizer().convert_tokens_to_ids("x")

    def ending(token, **fields):
        output = forced(llm, token, **fields)
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    assert ending(x) == ("xxxx", 4, "length", None)
    assert ending(x, detokenize=False) == ("", 4, "length", None)
    assert ending(x, stop="xx") == ("", 2, "stop", "xx")
    assert ending(x, stop="xy") == ("xxxx", 4, "length", None)
    assert ending(x, stop="xx", min_tokens=3) == ("xx", 4, "stop", "xx")
    assert ending(x, stop_token_ids=[x]) == ("", 1, "stop", x)
    assert ending(x, stop_token_ids=[x], include_stop_str_in_output=True) == ("x", 1, "stop", x)
    assert ending(models.EOS) == ("", 1, "stop", None)
    assert ending(models.EOS, ignore_eos=True) == ("", 4, "length", None)
    assert ending(models.EOS, ignore_eos=True, skip_special_tokens=False)[0] == "</s>" * 4
    eager = {"allowed_token_ids": [x, models.EOS], "logit_bias": {models.EOS: 99}}
    assert ending(x, **eager, min_tokens=2) == ("xx", 3, "stop", None)


def test_bad_words(smol):
    def answer(**fields):
        params = SamplingParams(temperature=0, max_tokens=4, **fields)
        return smol.generate("The capital of France is", params, use_tqdm=False)[0].outputs[0].text

    assert "Paris" in answer() and "Paris" not in answer(bad_words=["Paris"])


def test_chat_has_one_bos_and_a_text_prompt_is_tokenised_as_given(llm):
    [chat] = llm.chat(HELLO, SamplingParams(seed=1), use_tqdm=False)
    assert chat.prompt == "<s><|user|>Hello</s><|assistant|>"
    assert chat.prompt_token_ids.count(models.BOS) == 1
    assert llm.generate(chat.prompt, use_tqdm=False)[0].prompt_token_ids.count(models.BOS) == 2


def test_chat_options(llm):
    def prompt(messages=HELLO, **options):
        [result] = llm.chat(messages, use_tqdm=False, **options)
        return result.error or result.prompt

    assert prompt(add_generation_prompt=False) == "<s><|user|>Hello</s>"
    assert prompt(add_generation_prompt=False, continue_final_message=True) == "<s><|user|>Hello"
    assert prompt(chat_template="{{ mood }}", chat_template_kwargs={"mood": "calm"}) == "calm"
    assert prompt([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]) == prompt()
    assert "no thanks" in prompt(chat_template="{{ raise_exception('no thanks') }}")
    good, bad = llm.chat([HELLO, [{"content": "no role"}]], use_tqdm=False)
    assert (good.error, "role" in bad.error) == (None, True)


def test_a_templates_date_can_be_pinned(tiny):
    template = "{{ strftime_now('%d %b %Y') }}"
    with LLM(tiny, chat_template=template, chat_template_date="2024-07-26") as llm:
        assert llm.chat(HELLO, use_tqdm=False)[0].prompt == "26 Jul 2024"
    before = datetime.now().year
    with LLM(tiny, chat_template=template) as llm:
        assert int(llm.chat(HELLO, use_tqdm=False)[0].prompt[-4:]) >= before


def test_a_chinese_chat_with_a_qwen_folder(family_model):
    params = SamplingParams(temperature=0.7, top_p=0.8, repetition_penalty=1.05, min_tokens=16)
    with LLM(family_model("qwen2"), device="cpu") as llm:
        [result] = llm.chat([{"role": "user", "content": "给我介绍一下大型语言模型。"}], params)
        tokenizer = llm.get_tokenizer()
    [output] = result.outputs
    assert "<|user|>给我介绍一下大型语言模型。</s>" in tokenizer.decode(result.prompt_token_ids)
    assert len(output.token_ids) == 16
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)


def test_chinese_survives_tokens_that_split_its_characters(smol):
    params = SamplingParams(temperature=0, max_tokens=30)
    [result] = smol.generate("大型语言模型。" * 5, params, use_tqdm=False)
    [output], decode = result.outputs, smol.get_tokenizer().decode
    assert "大型语言模型" in output.text
    assert any("\ufffd" in decode([token]) for token in output.token_ids)


def test_padding_ids_are_never_drawn(llm):
    params = SamplingParams(seed=1, temperature=50, max_tokens=900, ignore_eos=True, logprobs=20)
    params.logit_bias = {271: 1e4}
    [output] = llm.generate("a", params, use_tqdm=False)[0].outputs
    assert 250 < max(token for entry in output.logprobs for token in entry) < models.VOCABULARY


def test_the_generation_config(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    defaults = {"top_k": 1, "temperature": 0.5, "max_new_tokens": 3}
    models.edit_json(folder / "generation_config.json", eos_token_id=[7, 8], **defaults)
    with LLM(folder, override_generation_config={"temperature": 0.25}) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(
            top_k=1, temperature=0.25, max_tokens=3
        )
        assert len(llm.generate("abc", use_tqdm=False)[0].outputs[0].token_ids) == 3
        assert len(forced(llm, 9, max_tokens=16).token_ids) == 16
    with LLM(folder, generation_config="vllm") as llm:
        assert llm.get_default_sampling_params() == SamplingParams()
        assert [forced(llm, end).finish_reason for end in (7, 8, models.EOS)] == ["stop"] * 3
    models.edit_json(folder / "generation_config.json", top_p=7)
    with pytest.raises(ValueError, match="in the generation config, top_p"):
        LLM(folder)


def test_a_bad_word_is_banned_after_a_space_however_it_is_spelt(smol):
    params = SamplingParams(temperature=0, max_tokens=4, bad_words=["Tokyo"])
    [result] = smol.generate("The capital of Japan is", params, use_tqdm=False)
    assert "Tokyo" not in result.outputs[0].text
    tokenizer, banned = smol.llm_engine.text, result.origin.sampling.bad_words
    assert {b"".join(map(tokenizer.token_bytes, word)) for word in banned} == {b"Tokyo", b" Tokyo"}
    for pieces in ([" Tokyo"], [" Tok", "yo"], [" ", "T", "o", "k", "y", "o"]):
        assert tuple(token for piece in pieces for token in tokenizer.encode(piece)) in banned


@pytest.mark.parametrize(
    ("fields", "text", "stopped_by"),
    [
        ({"stop": "<|user|>"}, "a", "<|user|>"),
        ({"stop": "<|user|>", "include_stop_str_in_output": True}, "a<|user|>", "<|user|>"),
        ({"stop": "b<|user|>c"}, "a", "b<|user|>c"),
        ({"stop": "<|user|>x"}, "abc", None),
        ({"stop": "user"}, "abc", None),
        ({"stop": "ab"}, "", "ab"),
    ],
)
def test_a_special_token_in_a_stop_string(llm, fields, text, stopped_by):
    tokenizer = llm.llm_engine.text
    pieces, stop = pieces_of(tokenizer, tokenizer.encode("a<|user|>b<|user|>c"), **fields)
    assert ("".join(pieces), stop) == (text, stopped_by)


def test_stop_strings_that_nearly_match_cost_a_few_comparisons_a_character(llm, monkeypatch):
    tokenizer, search = llm.llm_engine.text, mock.Mock(wraps=stops.bisect_left)
    monkeypatch.setattr(stops, "bisect_left", search)
    strings = ["a" * (1023 - i) + "b" + "a" * i for i in range(64)]
    text = ("a" * 1100 + "c") * 2 + "a" * 1100
    pieces, stopped_by = pieces_of(tokenizer, tokenizer.encode(text + "b"), stop=strings)
    assert ("".join(pieces), stopped_by) == (text[:-1023], strings[0])
    assert len(text) < search.call_count < 3 * len(text)
