"""One conversation in three protocols, through their official clients."""

import json

import anthropic
import openai
import pytest

from lockstep.api.openai import ApiError, Options
from lockstep.api.protocols import PROTOCOLS
from tests.server.running import KEY, NAME
from tests.server.scripted import CITY, OSLO, THINKING, _joined, closed, run, written

SHOWN = {"return_token_ids": True, "receipt": True, "seed": 5}
WEATHER = {"name": "weather", "description": "Today's"}
HISTORY = {
    "chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Oslo?"},
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning": "hm",
                "tool_calls": [
                    {
                        "id": "c1",
                        "type": "function",
                        "function": {"name": "weather", "arguments": OSLO},
                    }
                ],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "rain"},
            {"role": "user", "content": "And now?"},
        ],
        "tools": [{"type": "function", "function": WEATHER | {"parameters": CITY}}],
        "max_tokens": 40,
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
            {
                "type": "reasoning",
                "id": "r",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "hm"}],
            },
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Wait."}],
            },
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": OSLO},
            {"type": "function_call_output", "call_id": "c1", "output": "rain"},
            {"role": "user", "content": "And now?"},
        ],
        "tools": [{"type": "function", **WEATHER, "parameters": CITY, "strict": False}],
        "max_output_tokens": 40,
        "store": False,
        "include": ["reasoning.encrypted_content"],
    },
    "messages": {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            {"role": "user", "content": "Oslo?"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "hm", "signature": "s"},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c1", "content": "rain"},
                    {"type": "text", "text": "And now?"},
                ],
            },
        ],
        "tools": [WEATHER | {"input_schema": CITY}],
        "max_tokens": 40,
    },
}
ANSWER = closed(sure={"type": "boolean"})
VARIANTS = {
    "free": ({}, {}, {}),
    "a required call": (
        {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99},
        {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 99},
        {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "max_tokens": 99},
    ),
    "a format": (
        {
            "tool_choice": "none",
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": ANSWER},
            },
        },
        {
            "tool_choice": "none",
            "text": {"format": {"type": "json_schema", "name": "a", "schema": ANSWER}},
        },
        {
            "tool_choice": {"type": "none"},
            "output_config": {"format": {"type": "json_schema", "schema": ANSWER}},
        },
    ),
    "reasoning": (
        {"reasoning_effort": "low"},
        {"reasoning": {"effort": "low", "summary": "auto"}},
        {
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "output_config": {"effort": "low"},
        },
    ),
}


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_conversation_gives_the_same_tokens(server, claude, reference, variant):
    chat, responses, messages = (
        body | more | {"model": NAME, "extra_body": SHOWN}
        for body, more in zip(HISTORY.values(), VARIANTS[variant], strict=True)
    )
    completion = server.client.chat.completions.create(**chat)
    [choice] = completion.choices
    said, wanted = choice.message, (completion.prompt_token_ids, choice.token_ids)
    calls = [(c.id, c.function.name, c.function.arguments) for c in said.tool_calls or ()]
    assert bool(calls) == (variant == "a required call")
    chunks = server.client.chat.completions.create(**chat, stream=True)
    assert [t for c in chunks for t in getattr(c.choices[0], "token_ids", ())] == wanted[1]

    whole = server.client.responses.create(**responses)
    with server.client.responses.stream(**responses) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    for response in (whole, events[-1].response):
        assert (response.prompt_token_ids, response.token_ids) == wanted
        assert response.output_text == deltas == (said.content or "")
        own = [item for item in response.output if item.type == "function_call"]
        assert [(c.call_id, c.name, c.arguments) for c in own] == calls
        assert response.usage.total_tokens == completion.usage.total_tokens
    openai.types.responses.Response.model_validate(whole.model_dump(by_alias=True))

    message = claude.messages.create(**messages)
    with claude.messages.stream(**messages) as stream:
        [end] = [event for event in stream if event.type == "message_delta"]
        streamed = stream.get_final_message()
    assert (message.prompt_token_ids, message.token_ids) == wanted
    assert (end.prompt_token_ids, end.token_ids) == wanted
    for own in (message, streamed):
        assert "".join(b.text for b in own.content if b.type == "text") == (said.content or "")
        used = [(b.id, b.name, b.input) for b in own.content if b.type == "tool_use"]
        assert used == [(id, name, json.loads(text)) for id, name, text in calls]
    del messages["max_tokens"]
    assert claude.messages.count_tokens(**messages).input_tokens == len(wanted[0])
    assert all(reference.verify([whole, events[-1].response, message, end.receipt]))


def answer(llm, route, script, body):
    """The whole response, and a stream's events."""
    options = Options(
        enable_auto_tool_choice=True, tool_call_parser="hermes", reasoning_parser="qwen3"
    )
    protocol, engine, body = PROTOCOLS[route], llm.llm_engine, SHOWN | THINKING | body
    call = protocol.prepare(body, engine, options)
    whole = protocol.whole(call, run(engine, call, script), "id", 0, cached=False)
    call = protocol.prepare(body | {"stream": True}, engine, options)
    stream, deltas = protocol.events(call, "id", 0), run(engine, call, script)
    events = [
        e for at in range(0, len(deltas), 3) for e in stream.chunks(0, _joined(deltas[at : at + 3]))
    ]
    return whole, [*events, *stream.last()]


SCRIPT = f"<think>hm</think>So.{written('hermes', ['weather', OSLO], ['weather', OSLO])} Done"


def test_items_keep_their_order_and_a_changed_one_does_not_verify(reference):
    whole, events = answer(
        reference, "/v1/responses", SCRIPT, HISTORY["responses"] | {"max_output_tokens": 300}
    )
    kinds = ["reasoning", "message", "function_call", "function_call", "message"]
    assert [item["type"] for item in whole["output"]] == kinds
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == whole[
        "output"
    ]
    assert events[-1]["response"]["output"] == whole["output"]
    assert whole["usage"]["output_tokens_details"] == {"reasoning_tokens": 2}
    assert whole["output"][2]["call_id"] != whole["output"][3]["call_id"]

    message, events = answer(
        reference, "/v1/messages", SCRIPT, HISTORY["messages"] | {"max_tokens": 300}
    )
    kinds = ["thinking", "text", "tool_use", "tool_use", "text"]
    assert [block["type"] for block in message["content"]] == kinds
    assert [e["content_block"]["type"] for e in events if "content_block" in e] == kinds
    assert message["stop_reason"] == "tool_use"

    drawn = HISTORY["messages"] | VARIANTS["a required call"][2] | {"chat_template_kwargs": {}}
    message, _ = answer(reference, "/v1/messages", None, drawn)
    response, _ = answer(reference, "/v1/responses", None, HISTORY["responses"])
    assert all(reference.verify([message, response]))
    message["content"][0]["input"]["city"] += "!"
    response["output"][0]["content"][0]["text"] += "!"
    assert [verdict.status for verdict in reference.verify([message, response])] == ["wrong"] * 2


def test_how_an_answer_ends(reference):
    cut = {"max_tokens": 60, "max_output_tokens": 60}
    response, events = answer(reference, "/v1/responses", SCRIPT, HISTORY["responses"] | cut)
    assert (response["status"], events[-1]["type"]) == ("incomplete", "response.incomplete")
    assert response["output"][-1]["status"] == "incomplete"
    message, _ = answer(reference, "/v1/messages", SCRIPT, HISTORY["messages"] | cut)
    assert (message["stop_reason"], message["content"][-1]["input"]) == ("max_tokens", {})
    message, _ = answer(
        reference, "/v1/messages", SCRIPT, HISTORY["messages"] | {"stop_sequences": ["o."]}
    )
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "o.")


def test_a_last_message_of_the_assistant_is_continued(reference):
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "On"}]
    message, _ = answer(reference, "/v1/messages", "ce", {"messages": turns, "max_tokens": 9})
    assert reference.get_tokenizer().decode(message["prompt_token_ids"]).endswith("<|assistant|>On")
    assert message["content"] == [{"type": "text", "text": "ce"}]


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    ("route", "changes", "param", "cause"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id", "stores no resp"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "stores no"),
        (
            "responses",
            {"input": user({"type": "input_image"})},
            "input[0].content[0].type",
            "only text",
        ),
        ("responses", {"input": [{"type": "function_call"}]}, "input[0].call_id", "field required"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0].type", "type function"),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ("responses", {"input": "long " * 9000}, "input", "32768"),
        ("responses", {"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ("responses", {"n": 2}, "n", "/v1/chat/completions"),
        ("messages", {"max_tokens": None}, "max_tokens", "valid integer"),
        (
            "messages",
            {"messages": user({"type": "image"})},
            "messages[0].content[0].type",
            "only text",
        ),
        (
            "messages",
            {"messages": user({"type": "thinking", "thinking": ""})},
            "messages[0].content[0]",
            "only the assistant",
        ),
        (
            "messages",
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            "tools[0].type",
            "input_schema",
        ),
        ("messages", {"tool_choice": {"type": "tool", "name": "x"}}, "tool_choice", "not a tool"),
        ("messages", {"stop_sequences": ["a"] * 65}, "stop_sequences", "max_stop_strings"),
    ],
)
def test_refusals_name_the_clients_field(reference, route, changes, param, cause):
    with pytest.raises(ApiError, match=cause) as raised:
        answer(reference, f"/v1/{route}", "", HISTORY[route] | changes)
    assert (raised.value.status, raised.value.param) == (400, param)


def test_each_protocol_has_its_own_errors_and_key(server, claude):
    with pytest.raises(anthropic.NotFoundError) as raised:
        claude.messages.create(model="other", **HISTORY["messages"])
    assert raised.value.body["error"]["type"] == "not_found_error" and raised.value.request_id
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.client.responses.retrieve("resp_1")
    for route in ("responses", "messages", "messages/count_tokens"):
        body = HISTORY[route.partition("/")[0]]
        for headers in ({}, {"x-api-key": "wrong"}, {"authorization": KEY}):
            refusal = server.stranger.post(f"/v1/{route}", json=body, headers=headers)
            assert (refusal.status_code, refusal.json()["error"]["type"]) == (
                401,
                "authentication_error",
            )
            assert ("type" in refusal.json()) == route.startswith("messages")
        assert (
            server.http.post(f"/v1/{route}", json=body | {"pad": "x" * (1 << 20)}).status_code
            == 413
        )
        deep = json.loads("[" * 70 + "]" * 70)
        assert "levels deep" in server.http.post(f"/v1/{route}", json=body | {"pad": deep}).text


def test_a_stream_that_fails_raises_in_each_client(server, claude):
    nothing = {
        "allowed_token_ids": [5],
        "bad_words": [server.http.post("/detokenize", json={"tokens": [5]}).json()["prompt"]],
    }
    with pytest.raises(openai.APIError, match="no token can follow"):
        list(server.client.responses.create(model=NAME, input="a", stream=True, extra_body=nothing))
    with pytest.raises(anthropic.APIStatusError, match="no token can follow"):
        list(
            claude.messages.create(
                model=NAME, stream=True, extra_body=nothing, **HISTORY["messages"]
            )
        )
