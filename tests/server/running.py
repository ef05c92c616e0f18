"""A real server process, and ways to read its answers."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

KEY, NAME = "sesame", "tiny"


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log

        def ready():
            assert process.poll() is None, self.log
            return re.search(r'serving .* at ([^\s"]+)["\n]', self.log)

        self.url = eventually(ready)[1]
        options = {"timeout": 120, "trust_env": False}
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, **options)
        self.stranger = httpx.Client(base_url=self.url, **options)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def complete(self, prompt, extra=None, **fields):
        return self.client.completions.create(model=NAME, prompt=prompt, extra_body=extra, **fields)

    def chat(self, messages, extra=None, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        create = self.client.chat.completions.create
        return create(model=NAME, messages=messages, extra_body=extra, **fields)

    def stream(self, **body):
        return self.http.stream("POST", "/v1/completions", json=body | {"stream": True})

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextmanager
def serve(folder, *arguments, env=None):
    command = [sys.executable, "-m", "lockstep", "serve", *map(str, arguments)]
    command += ["--port=0", "--device=cpu", "--cpus-per-rank=1", f"--served-model-name={NAME}"]
    environment = os.environ | {"LOCKSTEP_API_KEY": KEY} | (env or {})
    with (log := folder / "server.log").open("w") as file:
        process = subprocess.Popen(command, stderr=file, env=environment)
    try:
        server = Server(process, log)
        with server.http, server.stranger, server.client:
            yield server
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def events(lines):
    """A stream's chunks. It must end as a stream should."""
    *data, last = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert last == "[DONE]"
    return [json.loads(item) for item in data]


def _add(whole, part):
    for key, value in part.items():
        if isinstance(value, dict):
            _add(whole.setdefault(key, {}), value)
        elif key == "tool_calls":
            for call in value:
                calls, index = whole.setdefault(key, []), call.pop("index")
                calls += [{}] * (index == len(calls))
                _add(calls[index], call)
        elif isinstance(value, str | list) and key in whole:
            whole[key] = whole[key] + value
        elif value is not None:
            whole[key] = value
    return whole


def _plain(item):
    return item if isinstance(item, dict) else item.model_dump(exclude_unset=True)


def choices(response):
    """A response's choices, or a stream's joined as a client would, in one form."""
    joined = {}
    for part in response if isinstance(response, list | openai.Stream) else [response]:
        for choice in _plain(part)["choices"]:
            if message := choice.pop("message", None):
                for index, call in enumerate(message.get("tool_calls", ())):
                    call["index"] = index
                choice["message"] = {"content": ""} | {k: v for k, v in message.items() if v}
            elif "delta" in choice:
                choice["message"] = choice.pop("delta")
            _add(joined.setdefault(choice["index"], {}), choice)
    assert joined
    return [joined[index] for index in range(len(joined))]


def served(choice):
    """What the promise covers, of a completion with logprobs and return_token_ids."""
    scores = [score.hex() for score in choice["logprobs"]["token_logprobs"]]
    return choice["token_ids"], scores, choice["text"], choice["finish_reason"]


def offline(output):
    scores = [score.hex() for score in output.token_logprobs]
    return output.token_ids, scores, output.text, output.finish_reason
