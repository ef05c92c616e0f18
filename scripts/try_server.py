"""Starts the server on the small model, and uses each kind of route once."""

import json
import urllib.request
from typing import Any

from server.launch import serving

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
CHAT = {"messages": [{"role": "user", "content": "Is water wet?"}], "seed": 1, "max_tokens": 24}

with serving("HuggingFaceTB/SmolLM2-135M-Instruct", "--device=cpu") as (url, _):

    def ask(route: str, body: Any = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url + route, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return str(response.read().decode())

    def chat(**fields: Any) -> str:
        answer = json.loads(ask("/v1/chat/completions", CHAT | fields))
        return str(answer["choices"][0]["message"]["content"])

    for route in ("/health", "/v1/models", "/metrics", "/openapi.json"):
        ask(route)
    assert json.loads(ask("/tokenize", {"prompt": "a  1"}))["tokens"] == [81, 256, 33]
    completion = json.loads(ask("/v1/completions", {"prompt": "1, 2, 3,", "temperature": 0}))
    assert completion["choices"][0]["text"].startswith(" 4, 5"), completion

    *events, end = ask("/v1/chat/completions", CHAT | {"stream": True}).split("data: ")[1:]
    deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
    assert end.strip() == "[DONE]"
    assert "".join(delta.get("content", "") for delta in deltas) == chat()

    wanted = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}
    assert json.loads(chat(response_format=wanted, max_tokens=200)).keys() == {"ok"}
    print(f"The server answers. Identity: {completion['identity']}")
