"""What the official client gets."""

import pytest

from lockstep import SamplingParams
from tests.models import BOS, EOS
from tests.server.running import NAME, choices, offline, served

IDS = {"return_token_ids": True}


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({"temperature": 0}, {}),
        ({"n": 3, "top_p": 0.9, "presence_penalty": 1, "logit_bias": {"70": 3}}, {}),
        ({"frequency_penalty": 0.5}, {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.2}),
        ({}, {"min_tokens": 9, "stop_token_ids": list(range(60, 90)), "bad_words": ["7"]}),
    ],
)
def test_streamed_unstreamed_and_offline_completions_are_the_same(server, reference, fields, extra):
    prompts, fields = ["你好, world", "b"], fields | {"seed": 5, "max_tokens": 40, "logprobs": 2}
    results = reference.generate(prompts, SamplingParams(**fields, **extra), use_tqdm=False)
    whole = server.complete(prompts, extra | IDS, **fields)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(server.complete(prompts, extra | IDS, **fields, **options))

    outputs = [output for result in results for output in result.outputs]
    assert list(map(served, choices(whole))) == list(map(offline, outputs))
    assert choices(chunks) == choices(whole)
    assert {(r.system_fingerprint, r.seed) for r in (whole, *chunks)} == {
        (reference.fingerprint, 5)
    }
    assert [chunk.usage for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    for usage in (whole.usage, chunks[-1].usage):
        assert usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
        assert usage.completion_tokens == sum(len(output.token_ids) for output in outputs)


def test_streamed_unstreamed_and_offline_chats_are_the_same(server, reference):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": parts}]
    params = SamplingParams(seed=3, n=2, max_tokens=30, logprobs=3)
    [result] = reference.chat(messages, params, use_tqdm=False)
    fields = {"seed": 3, "n": 2, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 3}
    whole = server.chat(messages, IDS, **fields)

    assert choices(server.chat(messages, IDS, stream=True, **fields)) == choices(whole)
    assert whole.prompt_token_ids == result.prompt_token_ids
    assert whole.prompt_token_ids.count(BOS) == 1
    for choice, output in zip(whole.choices, result.outputs, strict=True):
        assert (choice.message.content, choice.token_ids) == (output.text, output.token_ids)
        assert [entry.logprob for entry in choice.logprobs.content] == output.token_logprobs
        for entry, table in zip(choice.logprobs.content, output.logprobs, strict=True):
            best = sorted((each.logprob for each in table.values()), reverse=True)[:3]
            assert [top.logprob for top in entry.top_logprobs] == best


def test_an_unseeded_request_gets_a_fresh_seed_that_replays_it(server):
    first, second = (server.complete("a", IDS, n=2) for _ in range(2))
    assert first.seed != second.seed
    assert 0 <= first.seed < 2**53
    assert choices(server.complete("a", IDS, n=2, seed=first.seed)) == choices(first)
    lone = server.complete("a", IDS, seed=first.choices[1].seed)
    assert lone.choices[0].token_ids == first.choices[1].token_ids


def test_equal_unseeded_prompts_in_a_batch_get_different_samples(server):
    batch = server.complete(["a"] * 3, IDS | {"ignore_eos": True}, n=2)
    assert len({tuple(choice.token_ids) for choice in batch.choices}) == 6


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_lm_evaluation_harness_needs(
    server, reference, max_tokens, stream
):
    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    [decoded] = reference.generate([[BOS, 70]], greedy, use_tqdm=False)
    prompts = [[BOS, 70, *decoded.outputs[0].token_ids], [BOS, 80, 81]]
    fields = {"echo": True, "logprobs": 1, "temperature": 0, "logit_bias": {EOS: 100}}
    answers = choices(server.complete(prompts, max_tokens=max_tokens, stream=stream, **fields))

    for prompt, answer in zip(prompts, answers, strict=True):
        assert {len(column) for column in answer["logprobs"].values()} == {len(prompt) + max_tokens}
        assert answer["logprobs"]["token_logprobs"][0] is None
        assert answer["logprobs"]["top_logprobs"][0] is None
        assert answer["text"] == reference.get_tokenizer().decode(prompt)
        assert answer["logprobs"]["tokens"][len(prompt) :] == ["</s>"] * max_tokens
        assert answer["finish_reason"] == ("stop" if max_tokens else "length")
    scores = answers[0]["logprobs"]
    assert scores["token_logprobs"][2:14] == decoded.outputs[0].token_logprobs
    assert scores["token_logprobs"][2:14] == [max(t.values()) for t in scores["top_logprobs"][2:14]]


def test_each_streamed_sample_echoes_the_prompt_with_offsets_into_its_text(server):
    letters = {"structured_outputs": {"regex": "[a-z]{5}"}}
    fields = {"echo": True, "logprobs": 0, "n": 3, "seed": 1}
    answers = choices(server.complete("xy", letters, stream=True, **fields))
    assert answers == choices(server.complete("xy", letters, **fields))
    for answer in answers:
        assert answer["logprobs"]["tokens"] == ["<s>", *answer["text"], "</s>"]
        assert answer["logprobs"]["text_offset"] == [0, *range(8)]


def test_characters_that_span_tokens_are_streamed_whole(server):
    extra = {"structured_outputs": {"choice": ["你好 🙂"]}}
    chunks = list(server.complete("a", extra, stream=True, max_tokens=20, logprobs=0))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "你好 🙂"
    assert chunks[0].choices[0].logprobs.tokens[0] == "bytes:\\xe4"


@pytest.mark.parametrize("stream", [False, True])
def test_more_than_four_stop_strings_and_one_that_spans_tokens(server, stream):
    extra = {"structured_outputs": {"choice": ["one ", "one two three"]}, "min_tokens": 5}
    stops = ["A", "B", "C", "D", "E", "two th"]
    [answer] = choices(server.complete("a", extra, stop=stops, max_tokens=20, stream=stream))
    assert (answer["text"], answer["stop_reason"]) == ("one ", "two th")


def test_cached_tokens_are_counted_and_a_salt_keeps_caches_apart(server):
    def cached(**extra):
        return server.complete("cache me " * 20, extra).usage.prompt_tokens_details.cached_tokens

    hits = server.metric("vllm:prefix_cache_hits_total")
    assert cached() == 0
    assert 128 <= (again := cached()) <= 180
    assert cached(cache_salt="other") == 0
    assert server.metric("vllm:prefix_cache_hits_total") == hits + again


def test_a_streamed_receipt_is_the_whole_answers_and_verifies(server, reference):
    fields = {"n": 2, "seed": 8, "max_tokens": 24}
    whole = server.chat("hi", {"receipt": True}, **fields)
    receipts = [choice.receipt for choice in whole.choices]
    chunks = [c.choices[0] for c in server.chat("hi", {"receipt": True}, stream=True, **fields)]
    assert {c.index: c.receipt for c in chunks if c.finish_reason} == dict(enumerate(receipts))
    assert [verdict.status for verdict in reference.verify(whole.model_dump())] == ["verified"] * 2


def test_the_tokenizer_routes_show_what_a_request_would_get(server):
    def post(path, **body):
        return server.http.post(path, json=body).raise_for_status().json()

    tokens = post("/tokenize", prompt="héllo")["tokens"]
    assert tokens == server.complete("héllo", IDS).choices[0].prompt_token_ids
    assert post("/tokenize", prompt="héllo", add_special_tokens=False)["tokens"] == tokens[1:]
    bare = server.complete("héllo", IDS | {"add_special_tokens": False})
    assert bare.choices[0].prompt_token_ids == tokens[1:]
    assert post("/detokenize", tokens=tokens[1:]) == {"prompt": "héllo"}

    messages = [{"role": "developer", "content": "x"}]
    dated = {"chat_template_kwargs": {"dated": True}}
    tokens = post("/tokenize", messages=messages, **dated)["tokens"]
    assert tokens == server.chat(messages, IDS | dated, max_tokens=1).prompt_token_ids
    assert post("/detokenize", tokens=tokens)["prompt"].startswith("<s>03 Feb 2031<|system|>x")
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "</s>"


def test_the_server_describes_itself(server, reference):
    assert [(m.id, m.max_model_len) for m in server.client.models.list()] == [(NAME, 32768)]
    assert server.client.models.retrieve(NAME).id == NAME
    said = server.http.get("/version").json()
    assert (said["arithmetic"], said["system_fingerprint"]) == (1, reference.fingerprint)
    labels = f'arithmetic="1",fingerprint="{reference.fingerprint}",model_name="{NAME}"'
    assert f"lockstep:model_info{{{labels}}} 1.0" in server.http.get("/metrics").text
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert "top_logprobs" in schemas["ChatRequest"]["properties"]


def test_metrics_count_what_was_served(server):
    expected = {
        "vllm:prompt_tokens_total": 4,
        "vllm:generation_tokens_total": 14,
        "vllm:request_success_total": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:request_time_per_output_token_seconds_count": 2,
    }
    before = {name: server.metric(name) for name in expected}
    server.complete("abc", {"ignore_eos": True}, n=2, max_tokens=7)
    assert {name: server.metric(name) - before[name] for name in expected} == expected
