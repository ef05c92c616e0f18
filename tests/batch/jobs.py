"""Inputs for jobs, and ways to run them."""

import json
import random
import sys
from contextlib import nullcontext
from pathlib import Path

from lockstep.api.batch.job import Job, run_job

LOCKSTEP = [sys.executable, "-m", "lockstep"]
DATE = "2026-01-02"

BAD_ROWS = [
    (b'{"prompt": "never closed', "invalid_json", "ends before"),
    (b'{"prompt": "a", "prompt": "b"}', "invalid_json", "'prompt' is given twice"),
    (b'{"prompt": "caf\xe9"}', "invalid_encoding", "save the file as UTF-8"),
    (b'["not", "an", "object"]', "invalid_request", "must be a JSON object"),
    (b'{"prompt": "%b"}' % (b"long " * 250), "context_length_exceeded", "1251 tokens"),
    (b'{"prompt": "a", "temperature": -1}', "invalid_request", "temperature must be"),
    (b'{"custom_id": "row-0", "prompt": "a"}', "duplicate_custom_id", "used on line 1"),
    (b'{"url": "/v1/embeddings", "body": {"input": "a"}}', "invalid_url", "/v1/embeddings"),
    (b'{"question": "a"}', "invalid_request", "needs a prompt or messages"),
    (b'{"prompt": [1, 99999]}', "invalid_request", "token id 99999"),
    (b'{"prompt": "\\ud800"}', "invalid_request", "lone surrogate"),
    (b'{"messages": []}', "invalid_request", "messages"),
    (b'{"prompt": "a", "stream": true}', "invalid_request", "stream must be false"),
    (b'{"id": {"a": 1}, "prompt": "a"}', "invalid_request", "id must be"),
    (b'{"prompt": %b}' % (b"[" * 100_000), "invalid_json", "nested too deeply"),
    (
        b'{"prompt": "a", "allowed_token_ids": [5], "logit_bias": {"5": -Infinity}}',
        "generation_failed",
        "no token can follow",
    ),
]


def good_rows(count, longest=24):
    """Every form of row, most of them with no seed."""
    chance = random.Random(count)
    for number in range(count):
        text, name = f"Row {number}, 你好 " + "ab" * chance.randrange(20), f"row-{number}"
        messages = [{"role": "user", "content": text}]
        fields = {"max_tokens": chance.randint(1, longest)} | chance.choice(
            [{}, {}, {"temperature": 0}, {"seed": 5, "top_p": 0.9}, {"n": 2}, {"stop": ["e", "t"]}]
        )
        envelope = {"custom_id": name, "method": "POST"}
        yield [
            envelope | {"url": "/v1/chat/completions", "body": {"messages": messages} | fields},
            envelope | {"url": "/v1/completions", "body": {"prompt": text, "logprobs": 2} | fields},
            {"prompt": text} | fields,
            {"id": number, "messages": messages, "logprobs": True} | fields,
            {"prompt": [text, "another"]} | fields,
        ][number % 5]


def write_rows(path, rows):
    lines = [
        r if isinstance(r, bytes) else json.dumps(r, ensure_ascii=False).encode() for r in rows
    ]
    path.write_bytes(b"".join(line + b"\n" for line in lines))
    return path


def with_bad_rows(count, longest=24):
    """The rows, and the line of each bad one."""
    rows = list(good_rows(count - len(BAD_ROWS), longest))
    lines = sorted(random.Random(1).sample(range(2, count + 1), len(BAD_ROWS)))
    for line, (row, _, _) in zip(lines, BAD_ROWS, strict=True):
        rows.insert(line - 1, row)
    return rows, lines


def run(llm, input, output, **options):
    """In this process, on an engine that is running already."""
    job = Job(input=str(input), output=str(output), **{"date": DATE, "model_name": "m"} | options)
    return run_job(job, lambda: nullcontext(llm.llm_engine))


def results(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def state_folder(output):
    return Path(f"{output}.lockstep")


class Killed(BaseException):
    pass


def interrupt(llm, monkeypatch, input, output, steps=12, **options):
    """Runs a job for some steps, and leaves it unfinished."""
    poll, left = llm.llm_engine.poll, iter(range(steps))

    def failing(timeout):
        if next(left, None) is None:
            raise Killed
        return poll(timeout)

    with monkeypatch.context() as patch:
        patch.setattr(llm.llm_engine, "poll", failing)
        try:
            run(llm, input, output, **options)
        except Killed:
            return
    raise AssertionError("the job finished before it could be stopped")
